"""Hourly CSV files with realistic irregularities: an overlap, an invalid row, a split, a dividend and unusual names."""

import shutil
from datetime import timedelta

import polars as pl

import purgeline
from helpers.builders import START, configure_workspace
from purgeline.warehouse.simulation.market import Market, simulate

SYMBOL = "<b>A/B'; [red]\x1b[2J"
OLD_FILE = "data/a [bold] 'old' <i>.csv"
NEW_FILE = "data/b\x1b[31mnew.csv"
HOUR = timedelta(hours=1)
# These constants are in hours from START.
OVERLAP_HOURS = range(790, 800)
CONFLICT_HOUR = 795
INVALID_OHLC_HOUR = 805
DIVIDEND_HOUR = 10 * 24
SPLIT_HOUR = 33 * 24
HOUR_COUNT = 40 * 24
PLUGIN = '''
import polars as pl
import purgeline

@purgeline.feature(lookback=23, unit="price")
def level(bars):
    """The mean close of the last day."""
    return bars["close"].rolling_mean(24, min_samples=12)

@purgeline.feature(lookback=0)
def interest(bars):
    return bars["interest"]

@purgeline.feature(lookback=1)
def change(bars):
    return bars["close"].log().diff()
'''


def get_hour_timestamp(hour_index):
    return START + hour_index * HOUR


def create_irregular_workspace(root):
    bars, illiquid_bars = simulate(Market(symbols=2, days=40, interval=HOUR, outages=0))
    prices = pl.col("open", "high", "low", "close")
    row_index = pl.int_range(pl.len())
    bars = bars.with_columns(
        prices / pl.when(row_index >= SPLIT_HOUR).then(4).otherwise(1), symbol=pl.lit(SYMBOL), interest=row_index * 1.0
    )
    revised_bars = bars.with_columns(
        high=pl.when(row_index == INVALID_OHLC_HOUR).then(1e-3).otherwise("high"),
        volume=pl.when(row_index == CONFLICT_HOUR).then(pl.col("volume") / 2).otherwise("volume"),
    )
    (root / "data").mkdir(parents=True)
    bars[: OVERLAP_HOURS.stop].write_csv(root / OLD_FILE)
    revised_bars[OVERLAP_HOURS.start :].reverse().write_csv(root / NEW_FILE)
    illiquid_bars.filter(row_index % 12 < 4).with_columns(symbol=pl.lit("THIN"), interest=0.0).write_csv(
        root / "data/thin.csv"
    )
    actions = {
        "symbol": SYMBOL,
        "date": [get_hour_timestamp(DIVIDEND_HOUR).date(), get_hour_timestamp(SPLIT_HOUR).date()],
        "split": [0, 4],
    }
    pl.DataFrame(actions | {"dividend": [2, 0]}).write_csv(root / "actions.csv")
    (root / "mine.py").write_text(PLUGIN)
    dataset = {"files": "data/*.csv", "interval": "1h", "actions": "actions.csv", "keep_columns": {"interest": "30h"}}
    dataset["on_conflict"] = "more-volume"
    ridge = {"name": "ridge", "type": "ridge-probe", "features": ["level", "interest", "change"], "fit_stride": 2}
    study = {
        "recipe": "quantile-lab",
        "dataset": "raw",
        "models": [ridge | {"params": {"features": True, "tokens": False}}],
    }
    study |= {"features": [], "regimes": [], "controls": [], "costs_bps": [], "horizons": [1, 4], "min_coverage": 0.5}
    study["split"] = {"validation": "2024-01-31", "holdout": "2024-02-06", "embargo": "6h"}
    return configure_workspace(root, plugins=["mine.py"], datasets={"raw": dataset}, studies={"lab": study})


def copy_workspace(workspace, parent_directory):
    shutil.copytree(workspace.root, parent_directory / "copy")
    return purgeline.open(parent_directory / "copy")
