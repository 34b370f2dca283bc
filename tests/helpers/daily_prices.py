"""Seeded daily bars across a year end, which is a block boundary, and the returns that a dataset of them gives."""

from datetime import date

import numpy as np
import polars as pl

from helpers.builders import make_bar_series
from helpers.vendor_files import build_dataset
from purgeline.warehouse.ingest.settings import Dataset

PRICES = ("open", "high", "low", "close")
SESSION_COUNT = 40
# The index of 2024-01-02, the first session of the second block.
NEW_YEAR_INDEX = 20
_WEEKDAYS = pl.date_range(date(2023, 12, 1), date(2024, 2, 15), eager=True)
_HOLIDAYS = [date(2023, 12, 25), date(2024, 1, 1), date(2024, 1, 15)]
SESSIONS = _WEEKDAYS.filter((_WEEKDAYS.dt.weekday() < 6) & ~_WEEKDAYS.is_in(_HOLIDAYS))[:SESSION_COUNT]


def make_daily_rows():
    """Return bars with 0.2% gaps and 1% open-to-close returns."""
    rng = np.random.default_rng(0)
    opens, closes = 100 * np.exp(rng.normal(0, [0.002, 0.01], (SESSION_COUNT, 2)).ravel().cumsum()).reshape(-1, 2).T
    highs, lows = np.maximum(opens, closes) * 1.004, np.minimum(opens, closes) / 1.004
    volumes = rng.uniform(900, 1100, SESSION_COUNT)
    return pl.DataFrame(
        {"date": SESSIONS, "open": opens, "high": highs, "low": lows, "close": closes, "volume": volumes}
    )


def scale_rows(rows, start, stop=SESSION_COUNT, **factors):
    """Multiply the columns in `factors` in the rows from `start` to `stop`. `prices` stands for all four prices."""
    factors |= dict.fromkeys(PRICES, factors.pop("prices")) if "prices" in factors else {}
    is_selected = pl.int_range(pl.len()).is_between(start, stop, closed="left")
    return rows.with_columns(
        pl.col(name) * pl.when(is_selected).then(factor).otherwise(1) for name, factor in factors.items()
    )


def compute_returns(rows):
    return np.diff(np.log(rows["close"].to_numpy()), prepend=np.nan)


def load_daily_rows(root, rows, name="A.csv", **settings):
    """Write `rows` to `data/<name>`, and return the built workspace and its `BarSeries`."""
    (root / "data").mkdir(exist_ok=True)
    rows.write_csv(root / "data" / name)
    settings = {"calendar": "XNYS", "interval": "1d", "symbol": "A"} | settings
    workspace = build_dataset(root, **settings)
    return workspace, make_bar_series(workspace.table("d.bars"), Dataset(files=(), **settings).trading_calendar)
