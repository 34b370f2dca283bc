# Does an input carry any information about a target? A separate study, because multi-day horizons purge more rows.
study:
  models:
    - marginal
    - features-ridge
    - features-mlp
    - tokens-ridge
    - tokens-mlp
    - both-ridge
    - both-mlp
  baseline: marginal
  ranking: {by: r2, beside: [accuracy]}
  labels:
    scaled_return: {}
    triple_barrier: {}
    log_realized_volatility: {}
  target: return
  horizons: [1, 4, 16, 48, 96, 288]
  features: [exogenous, funding]
  split: {scheme: static}

sizes:
  quick: {backbone: amazon/chronos-bolt-tiny, stride: 16}
  full: {backbone: amazon/chronos-2}

presets:
  features-ridge:
    type: ridge-probe
    sweep: &targets
      target: [return, scaled_return, triple_barrier, log_realized_volatility]
  features-mlp: {type: mlp-probe, sweep: *targets}
  tokens-ridge: {type: ridge-probe, params: {features: false, tokens: true}, sweep: *targets}
  tokens-mlp: {type: mlp-probe, params: {features: false, tokens: true}, sweep: *targets}
  both-ridge: {type: ridge-probe, params: {tokens: true}, sweep: *targets}
  both-mlp: {type: mlp-probe, params: {tokens: true}, sweep: *targets}
