# Can a model beat the unconditional distribution of the next returns, and that distribution by volatility decile?
study:
  models: [marginal, vol-table, lightgbm, location-scale, location-scale-tokens, best]
  baseline: marginal
  rivals: [vol-table]
  ranking: {by: pinball_skill, beside: [pinball, coverage_90, coverage_50, r2]}
  labels:
    log_realized_volatility: {}
  target: return
  horizons: [1, 4, 16]
  levels: [0.05, 0.25, 0.5, 0.75, 0.95]
  features: [scale]
  regimes: [volatility_96, trend_16, volume_4_96, funding]
  controls: [time_shift, independent, decodable, volatility, shuffled_embeddings, scaled_target]
  split: {scheme: static}

sizes:
  quick: {backbone: amazon/chronos-bolt-tiny}
  full:
    backbone: amazon/chronos-2
    models:
      - marginal
      - vol-table
      - funding-table
      - clock-table
      - trend-table
      - volume-table
      - ridge
      - zero-shot
      - plain-head
      - token-heads
      - table-head
      - scaled-head
      - statistics-head
      - loss-heads
      - lightgbm
      - location-scale
      - location-scale-distilled
      - location-scale-tokens
      - best

presets:
  vol-table:
    type: regime-table
    params: {feature: volatility_96}
  funding-table:
    type: regime-table
    description: Quantiles conditional on the last funding rate, or unconditional if no rate is known.
    params: {feature: funding, buckets: 5}
  clock-table:
    type: regime-table
    params: {feature: session_gone, buckets: 24}
  trend-table:
    type: regime-table
    params: {feature: trend_16}
  volume-table:
    type: regime-table
    params: {feature: volume_4_96}
  ridge:
    type: ridge-probe
    description: Ridge regression on each scale's mean token.
    params: {features: false, tokens: true, readouts: [mean]}
  lightgbm:
    type: lightgbm-quantile
    extra_features: [funding]

  plain-head:
    type: quantile-head
    description: A monotone quantile head on tokens, with no base distribution.
    params: {family: plain, features: false, tokens: true}
  token-heads:
    type: quantile-head
    description: Adjusts the unconditional quantiles, from tokens and funding alone.
    params: &tokens {features: false, tokens: true, funding: true}
    sweep:
      family: [residual, location-scale, gaps, mixture]
      readout: [mean, recency, attention]
  table-head:
    type: quantile-head
    description: Adjusts the volatility table's quantiles, from tokens and funding alone.
    params: {<<: *tokens, base: vol-table}
  scaled-head:
    type: quantile-head
    description: Learns the return divided by trailing volatility, from tokens and funding alone.
    params: {<<: *tokens, scaling: volatility}
  statistics-head:
    type: quantile-head
    description: Reads tokens, funding, and the mean and spread that the backbone removed.
    params: {<<: *tokens, statistics: true}
  loss-heads:
    type: quantile-head
    description: The location-scale head on features, with auxiliary loss terms.
    sweep: {shrinkage: [0, 0.1], calibration: [0, 1], direction: [0, 0.1]}
  location-scale:
    type: quantile-head
    description: Shifts and scales the unconditional quantiles, from features.
  location-scale-distilled:
    type: quantile-head
    description: Shifts and scales the unconditional quantiles, from features, with realized volatility distillation.
    params: {distillation: 0.3}
  location-scale-tokens:
    type: quantile-head
    description: Shifts and scales the unconditional quantiles, from features, mean tokens and window statistics.
    params: {tokens: true, statistics: true}

  best:
    type: adaptive-head
    features: [multiscale, seasonal]
    params: {family: gaps, members: 3, distillation: 1, half_life: 730, epochs: 8, weight_decay: 0.3}
