"""Cross-symbol returns and breadth for each slot, as columns that any symbol's features can read."""

from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import to_time_column, to_value_column
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar

MARKET_COLUMNS = ("leader_return", "market_return", "market_breadth")
_DEFAULT_LEADER_PREFIXES = ("BTC", "XBT", "SPY")


def select_default_leader(symbols: Sequence[str]) -> str:
    """Select the leader from `symbols` by name only, because selecting by volume or size would use future data."""
    return min(symbols, key=lambda symbol: (not symbol.upper().startswith(_DEFAULT_LEADER_PREFIXES), symbol))


def build_market_table(
    all_series: Iterable[BarSeries], calendar: Calendar, block_slots: range, leader: str
) -> pl.DataFrame:
    """Return for each of `block_slots` the one-bar return of `leader`, and the mean and mean sign of all returns.

    All three are known at the slot's close. The two means are null unless at least two symbols have a return.
    """
    return_sum, sign_sum, symbol_count = np.zeros((3, len(block_slots)))
    leader_returns = np.full(len(block_slots), np.nan)
    for bar_series in all_series:
        returns = bar_series.returns[
            block_slots.start - bar_series.slots.start : block_slots.stop - bar_series.slots.start
        ]
        filled_returns = np.nan_to_num(returns)
        return_sum += filled_returns
        sign_sum += np.sign(filled_returns)
        symbol_count += ~np.isnan(returns)
        if bar_series.symbol == leader:
            leader_returns[:] = returns
    divisor = np.where(symbol_count > 1, symbol_count, np.nan)
    columns = dict(
        zip(
            MARKET_COLUMNS,
            map(to_value_column, (leader_returns, return_sum / divisor, sign_sum / divisor)),
            strict=True,
        )
    )
    return pl.DataFrame(
        {"ts": to_time_column(calendar.get_open_times(np.arange(block_slots.start, block_slots.stop)))} | columns
    ).filter(symbol_count > 0)
