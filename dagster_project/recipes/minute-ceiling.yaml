# Does anything improve minute accuracy: more features, less overlap, another loss, another kind of model, other data?
# Each numbered model is an ablation of an earlier one, and all are scored on the same validation rows.
study:
  models:
    - majority
    - reversal
    - 1-returns
    - 2-price-action
    - 3-wide
    - 4-de-overlapped
    - 5-cross-entropy
    - 6-compact-neural
    - 7-compact-lightgbm
    - 8-order-flow
    - 9-cross-asset
  baseline: majority
  rivals: [reversal]
  ranking: {by: accuracy, beside: [accuracy_all_rows, balanced_accuracy, auc]}
  labels:
    sign: {band_bps: 10}
    any_sign: {kind: sign}
  target: sign
  horizons: [15m]
  levels: [0.1, 0.25, 0.5, 0.75, 0.9]
  features: [microstructure]
  split: {scheme: static, stop: 0.15, validation: 0.15, holdout: 0}
  seed: 42

sizes:
  quick: {stride: 5m}
  full: {stride: 1}

presets:
  1-returns:
    type: mlp-cqr
    description: The neural model on trailing returns alone, fitted on every origin.
    target: return
    features: [trailing-returns]
    params: &overlapping {epochs: 3, batch_size: 2048}
  2-price-action:
    type: mlp-cqr
    description: The same, with volatility and candle shape.
    target: return
    features: [price-action]
    params: *overlapping
  3-wide:
    type: mlp-cqr
    description: The same, with every microstructure formula at more windows.
    target: return
    features: [microstructure-wide]
    params: *overlapping
  4-de-overlapped:
    type: mlp-cqr
    description: The same, fitted on one origin every 15 minutes.
    target: return
    features: [microstructure-wide]
    fit_stride: 15m
    params: &apart {epochs: 8, patience: 3}
  5-cross-entropy:
    type: mlp-cqr
    description: The same, with the cross-entropy of the sign added to the pinball loss.
    target: return
    features: [microstructure-wide]
    fit_stride: 15m
    params: {<<: *apart, direction: any_sign}
  6-compact-neural:
    type: mlp-cqr
    description: The same, on the 46 features, learning the sign from moves beyond the band only.
    target: return
    fit_stride: 15m
    params: {<<: *apart, direction: sign}
  7-compact-lightgbm:
    type: lightgbm-direction
    description: LightGBM on the 46 features, as in the minute study.
    fit_stride: 15m
  8-order-flow:
    type: lightgbm-direction
    description: The same, with order flow. It repeats model 7 if the bars carry no taker volume or trade counts.
    extra_features: [order-flow]
    fit_stride: 15m
  9-cross-asset:
    type: lightgbm-direction
    description: Model 7, with the leader symbol's returns and the market's.
    extra_features: [cross-asset]
    fit_stride: 15m
