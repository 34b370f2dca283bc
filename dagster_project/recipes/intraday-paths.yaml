# Does a transformer forecast the distribution of the next 60 one-minute returns better than a seasonal HAR model?
study:
  models: [random-walk, seasonal, har, seasonal-har, garch, lightgbm, mrpt, mrpt-copula]
  baseline: random-walk
  rivals: [seasonal-har]
  ranking: {by: crps_skill, beside: [energy_skill, coverage_80, coverage_95]}
  labels:
    step_return: {}
    realized_variance: {}
    high_excursion: {closes: true}
    low_excursion: {closes: true}
  target: step_return
  horizons: [5m, 15m, 30m, 60m]
  stride: 15m
  levels: [0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975]
  features: [path-origin]
  subgroups: [volatility, traded_value, time_of_day, year, stress]
  costs_bps: []
  control_rows: 2000
  split: {scheme: static}

sizes:
  quick: {}
  full:
    stride: 5m
    models:
      - random-walk
      - seasonal
      - ewma-t
      - har
      - seasonal-har
      - garch
      - egarch
      - ridge
      - elastic-net
      - lightgbm
      - chronos
      - mlp
      - tcn
      - itransformer
      - mrpt
      - mrpt-copula
      - mrpt-plain
      - mrpt-1m
      - mrpt-identity
      - mrpt-cross
      - mrpt-codebook
      - mrpt-no-regime
      - mrpt-gaussian
      - mrpt-quantile
    presets:
      chronos: {params: {backbone: amazon/chronos-2}}
      mlp: &whole {params: &schedule {most_rows: null, epochs: 10, batch_size: 128, averaging: 0.1}}
      tcn: *whole
      itransformer: *whole
      mrpt: &base {params: {<<: *schedule, preset: base, learning_rate: 0.0003}}
      mrpt-plain: *base
      mrpt-1m: *base
      mrpt-identity: *base
      mrpt-cross: *base
      mrpt-codebook: *base
      mrpt-no-regime: *base
      mrpt-gaussian: *base
      mrpt-quantile: *base

presets:
  ridge: {type: path-ridge, params: &corrects {parent: seasonal-har}}
  elastic-net: {type: path-elastic-net, params: *corrects}
  lightgbm: {type: path-lightgbm, params: *corrects}
  chronos: {type: path-zero-shot, params: {backbone: amazon/chronos-bolt-tiny}}
  timesfm: {type: path-zero-shot, params: {backbone: google/timesfm-2.5-200m-transformers}}
  mlp:
    type: path-mlp
    params: &network
      {<<: *corrects, half_life: 270, most_rows: 9000, epochs: 3, batch_size: 32, learning_rate: 0.002, averaging: 0.25}
  tcn: {params: *network}
  itransformer: {params: *network}

  mrpt:
    params: &mrpt {<<: *network, preset: tiny}
  mrpt-copula:
    fit_stride: 120m
  mrpt-plain:
    type: mrpt
    description: MRPT on the trailing scale and its patches alone, with no parent and no averages.
    params: {<<: *mrpt, parent: null, summaries: false}
  mrpt-1m:
    type: mrpt
    description: MRPT on the finest branch alone, widened to the same parameter count.
    params: {<<: *mrpt, minute_only: true}
  mrpt-identity:
    type: mrpt
    description: MRPT with a learned symbol embedding.
    params: {<<: *mrpt, identity: true}
  mrpt-cross:
    type: mrpt
    description: MRPT with an encoder for each branch, fused by cross-attention.
    params: {<<: *mrpt, fusion: cross}
  mrpt-codebook:
    type: mrpt
    description: MRPT whose regime is drawn from a learned codebook.
    params: {<<: *mrpt, regime: codebook}
  mrpt-no-regime:
    type: mrpt
    description: MRPT with no regime embedding.
    params: {<<: *mrpt, regime: none}
  mrpt-gaussian:
    type: mrpt
    description: MRPT with a normal distribution for each step.
    params: {<<: *mrpt, head: gaussian}
  mrpt-quantile:
    type: mrpt
    description: MRPT with quantiles for each step.
    params: {<<: *mrpt, head: quantile}
