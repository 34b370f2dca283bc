"""Detection of single bad prices among source rows.

Whether a row is doubtful depends only on it and on earlier rows. The next row decides only whether a doubtful close is
kept, unchanged, or rejected. Until then it is withheld, so no feature or forecast is computed from it. Highs and lows
are not screened: real trades have reached a ten-thousandth of the price.
"""

import math
from collections.abc import Mapping

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.prices.jumps import HISTORY_LENGTH, compute_activity
from purgeline.warehouse.prices.neighbors import (
    MIN_OUTLIER_MOVE,
    PreviousRow,
    is_large_move,
    is_reverted,
    shift_by_symbol,
)
from purgeline.warehouse.quality.rows import BAD_PRICE, UNCONFIRMED_PRICE
from purgeline.warehouse.store.layout import get_symbol_row_ranges

# A price this many times another is a unit or decimal point error, unless it persists.
_GROSS_ERROR_RATIO = 8
# A doubtful move is this many times the largest range or move in the history.
_MIN_VOLATILITY_MULTIPLE = 4
_MIN_HISTORY_LENGTH = 5
_MIN_ACTIVITY_SURGE = 4


def find_bad_prices(
    rows: pl.DataFrame, previous_rows: Mapping[str, PreviousRow], next_closes: Mapping[str, float]
) -> dict[int, str]:
    """Return BAD_PRICE or UNCONFIRMED_PRICE by index, for those of `rows` that must enter no return.

    `rows` are unique and sorted by symbol and time. `previous_rows` and `next_closes` lie before and after them.
    """
    runs = get_symbol_row_ranges(rows)
    opens, closes = (rows[name].to_numpy() for name in ("open", "close"))
    previous_closes = shift_by_symbol(closes, runs, {symbol: row.close for symbol, row in previous_rows.items()})
    max_ratio = math.exp(MIN_OUTLIER_MOVE)
    is_candidate = np.zeros(rows.height, np.bool_)
    for ratios in (opens / previous_closes, closes / previous_closes):
        is_candidate |= (ratios >= max_ratio) | (ratios <= 1 / max_ratio)
    reasons: dict[int, str] = {}
    for index in np.flatnonzero(is_candidate).tolist():
        symbol = rows[index, "symbol"]
        run = runs[symbol]
        history_indices = [
            earlier for earlier in range(max(run.start, index - HISTORY_LENGTH), index) if earlier not in reasons
        ]
        history = _get_history(rows[history_indices], previous_rows.get(symbol))
        next_close = closes[index + 1] if index + 1 in run else next_closes.get(symbol)
        has_history = len(history) >= _MIN_HISTORY_LENGTH or symbol in previous_rows
        if len(history) and (
            reason := _classify_row(rows.row(index, named=True), history, next_close, has_history, index - 1 in reasons)
        ):
            reasons[index] = reason
    return reasons


def _get_history(rows: pl.DataFrame, previous_row: PreviousRow | None) -> Floats:
    """Return the (close, log range, volume) of `rows`, after those of `previous_row` if `rows` are too few."""
    history = rows.select("close", (pl.col("high") / pl.col("low")).log(), "volume").to_numpy()
    if previous_row and rows.height < _MIN_HISTORY_LENGTH:
        return np.vstack([[previous_row.close, previous_row.log_range or 0, previous_row.volume or 0], history])
    return history


def _classify_row(
    row: Mapping[str, float], history: Floats, next_close: float | None, has_history: bool, follows_bad_price: bool
) -> str | None:
    closes, log_ranges, volumes = history.T
    previous_close = closes[-1]
    close = row["close"]
    has_surge = compute_activity(row["volume"], row["open"], volumes, closes) >= _MIN_ACTIVITY_SURGE
    reference_prices = (previous_close, close)
    open_ratio = max(row["open"] / max(reference_prices), min(reference_prices) / row["open"])
    # Some vendors copy each close to the next open, and a bad close with it.
    if (open_ratio >= _GROSS_ERROR_RATIO and not has_surge) or (
        follows_bad_price and is_large_move(previous_close, row["open"]) and not is_large_move(previous_close, close)
    ):
        return BAD_PRICE
    move = abs(math.log(close / previous_close))
    volatility = max(log_ranges.max(), np.abs(np.diff(np.log(closes))).max(initial=0))
    is_gross = move >= math.log(_GROSS_ERROR_RATIO)
    is_unusual = has_history and not has_surge and move >= max(MIN_OUTLIER_MOVE, _MIN_VOLATILITY_MULTIPLE * volatility)
    if not (is_gross or is_unusual):
        return None
    if next_close is not None:
        return BAD_PRICE if is_reverted(previous_close, close, next_close) else None
    is_unexplained = is_large_move(previous_close, close * row.get("price_factor", 1))
    return UNCONFIRMED_PRICE if has_history and is_unexplained else None
