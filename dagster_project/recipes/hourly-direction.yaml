# The control for the minute study: is the next hour's direction easier to predict, and do 80% intervals cover 80%?
study:
  models: [majority, reversal, logistic, lightgbm, ft-transformer-cqr]
  baseline: majority
  rivals: [reversal]
  ranking: {by: accuracy, beside: [accuracy_all_rows, balanced_accuracy, auc, brier, coverage_80]}
  labels:
    sign: {band_bps: 10}
  target: sign
  horizons: [1h]
  stride: 1h
  levels: [0.1, 0.25, 0.5, 0.75, 0.9]
  features: [microstructure]
  split: {scheme: walk-forward, folds: 5, stop: 0.15, validation: 0.5, holdout: 0}
  seed: 42

sizes:
  quick: {}
  full:
    presets:
      ft-transformer-cqr:
        params:
          most_rows: null
          width: 64
          heads: 8
          layers: 3
          dropout: 0.1
          epochs: 20
          patience: 4
          learning_rate: 0.001

presets:
  lightgbm:
    type: lightgbm-direction
  ft-transformer-cqr:
    target: return
    params: {direction: sign, most_rows: 80000, width: 16, heads: 2, layers: 2, epochs: 3, batch_size: 256}
