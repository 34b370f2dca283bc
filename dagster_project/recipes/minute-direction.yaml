# Is the direction of the next 15 minutes predictable, by how much, and does that survive costs?
study:
  models: [majority, reversal, logistic, lightgbm, mlp-cqr]
  baseline: majority
  rivals: [reversal]
  ranking: {by: accuracy, beside: [accuracy_all_rows, balanced_accuracy, auc, brier]}
  labels:
    sign: {band_bps: 10}
  target: sign
  horizons: [15m]
  stride: 15m
  levels: [0.1, 0.25, 0.5, 0.75, 0.9]
  features: [microstructure]
  split: {scheme: static, stop: 0.15, validation: 0.15, holdout: 0}
  seed: 42

# The published protocol runs in minutes, so both sizes are the same.
sizes:
  quick: {}
  full: {}

presets:
  lightgbm:
    type: lightgbm-direction
  mlp-cqr:
    target: return
    params: {direction: sign, epochs: 8, patience: 3}
