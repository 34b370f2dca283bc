datasets:
  sim:
    calendar: 24/7
    files: data/*.parquet
    interval: 15m
    simulated: true
studies:
  lab:
    controls: []
    costs_bps: []
    dataset: sim
    horizons:
    - 4
    models:
    - vol-table
    recipe: quantile-lab
    serve: vol-table
    stride: 4
