"""The rows next to a block of bars, which the price rules need for the block's first and last row."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats

# The smallest close-to-close log move that can be a bad price.
MIN_OUTLIER_MOVE = math.log(1.25)
_MAX_REVERSION_RESIDUAL = 0.25


class PreviousRow(NamedTuple):
    """A symbol's last source row before a block.

    `log_range` is the log of its high over its low, and `adjustment_ratio` its adjusted close over its close.
    `is_session` is true if it is a daily bar.
    """

    ts: int
    close: float
    log_range: float | None = None
    volume: float | None = None
    adjustment_ratio: float | None = None
    contract: str | None = None
    is_session: bool = False


def describe_row(rows: pl.DataFrame, index: int, timestamp: int) -> PreviousRow:
    """Return the row of `rows` at `index`, which opens at `timestamp`."""
    row = rows.row(index, named=True)
    adjusted_close = row.get("adj_close")
    contract = row.get("contract")
    return PreviousRow(
        timestamp,
        row["close"],
        math.log(row["high"] / row["low"]),
        row["volume"],
        adjusted_close / row["close"] if adjusted_close and 0 < adjusted_close < math.inf else None,
        None if contract is None else str(contract),
    )


def is_large_move(previous_close: float, close: float) -> bool:
    """Return whether the move from `previous_close` to `close` is large enough to be a bad price."""
    return abs(math.log(close / previous_close)) >= MIN_OUTLIER_MOVE


def is_reverted(previous_close: float, close: float, next_close: float) -> bool:
    """Return whether `next_close` undoes at least three quarters of the log move from `previous_close` to `close`."""
    residual = abs(math.log(next_close / previous_close))
    return residual <= _MAX_REVERSION_RESIDUAL * abs(math.log(close / previous_close))


def shift_by_symbol(values: Floats, runs: dict[str, range], first_values: dict[str, float | None]) -> Floats:
    """Return the value before each of `values`. The first of a symbol's run gets its `first_values` entry, or NaN."""
    shifted = np.roll(values, 1).astype(np.float64, copy=False)
    for symbol, run in runs.items():
        shifted[run.start] = np.nan if (value := first_values.get(symbol)) is None else value
    return shifted
