"""The demo workspace, with simulated market data."""

from datetime import timedelta
from pathlib import Path

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, simulate_funding, write_market
from purgeline.workspace.config import CONFIG_FILENAME

_HEADER = "# The Purgeline demo. Every bar here is simulated.\n"
_CONFIG_TEMPLATE = """\
datasets:
  simulated:
    files: data/15m/*.parquet
    funding: data/funding.parquet
    interval: 15m
    simulated: true
  minutes:  # with a planted reversal of the last 30 minutes
    files: data/1m/*.parquet
    interval: 1m
    simulated: true
  hours:  # with no predictable direction
    files: data/1h/*.parquet
    interval: 1h
    simulated: true
  sessions:  # in New York's hours, with a planted trend of the last hour
    files: data/sessions/*.parquet
    interval: 1m
    calendar: XNYS
    simulated: true

studies:
  lab:
    recipe: quantile-lab
    dataset: simulated
    stride: 4
    models:
      - vol-table
      - lightgbm
      - location-scale
      {tokens}- location-scale-tokens  # downloads amazon/chronos-bolt-tiny, and builds the embedding store
  minute:
    recipe: minute-direction
    dataset: minutes
  hourly:
    recipe: hourly-direction
    dataset: hours
    models:
      - reversal
      - lightgbm
      - {{name: ft-transformer-cqr, params: {{layers: 1, epochs: 2}}}}
  paths:
    recipe: intraday-paths
    dataset: sessions
    split: {{validation: 0.2}}
    models:
      - seasonal-har
      - ridge
      - name: mrpt  # shrunk to train in seconds
        fit_stride: 30m
        params: {{width: 16, layers: 1, heads: 1, hidden: 16, epochs: 1, learning_rate: 0.01}}
      - {{name: mrpt-copula, params: {{epochs: 3, learning_rate: 0.05}}}}
"""
# Studies that share a symbol share its holdout, so each market uses different symbols.
_MINUTE_MARKET = Market(first_symbol=3, interval=timedelta(minutes=1), days=90, signal=-0.04, memory=30)
_HOURLY_MARKET = Market(first_symbol=5, interval=timedelta(hours=1), days=365)
_SESSION_MARKET = Market(
    symbols=1, first_symbol=7, interval=timedelta(minutes=1), calendar="XNYS", days=220, signal=0.2, memory=60
)


def write_demo(root: Path, tokens: bool = False) -> None:
    """Write the demo workspace into the empty directory `root`. An existing demo is left unmodified.

    With `tokens`, the model that needs a pretrained backbone is enabled.
    """
    if (root / CONFIG_FILENAME).is_file() and (root / CONFIG_FILENAME).read_bytes().startswith(_HEADER.encode()):
        return
    if root.exists() and (root.is_file() or any(root.iterdir())):
        raise DataError(f"{root} is not empty. Pass a new directory: `purgeline demo DIR`.")
    market = Market(days=365)
    write_market(market, root / "data" / "15m")
    simulate_funding(market).write_parquet(root / "data" / "funding.parquet")
    write_market(_MINUTE_MARKET, root / "data" / "1m")
    write_market(_HOURLY_MARKET, root / "data" / "1h")
    write_market(_SESSION_MARKET, root / "data" / "sessions")
    (root / CONFIG_FILENAME).write_text(
        _HEADER + _CONFIG_TEMPLATE.format(tokens="" if tokens else "# "), encoding="utf-8"
    )
