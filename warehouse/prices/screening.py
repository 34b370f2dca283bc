"""Removal of the source rows whose prices must enter no bar: bad prices, and an expiring contract's last rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.prices.actions import CorporateAction
from purgeline.warehouse.prices.bad_prices import find_bad_prices
from purgeline.warehouse.prices.jumps import UnexplainedJump
from purgeline.warehouse.prices.neighbors import PreviousRow
from purgeline.warehouse.prices.row_factors import drop_rows, flag_rows_before_roll
from purgeline.warehouse.quality.rows import BAD_PRICE, PREVIOUS_CONTRACT, UNCONFIRMED_PRICE

PRICE_REJECT_REASONS = (BAD_PRICE, UNCONFIRMED_PRICE, PREVIOUS_CONTRACT)


@dataclass(frozen=True)
class ScreenedRows:
    """The retained `rows`, the `rejected` ones with a `reason`, and a jump for each that awaits confirmation."""

    rows: pl.DataFrame
    rejected: pl.DataFrame
    jumps: list[UnexplainedJump]


def screen_rows(
    rows: pl.DataFrame,
    calendar: Calendar,
    actions: Sequence[CorporateAction],
    previous_rows: Mapping[str, PreviousRow],
    next_closes: Mapping[str, float],
) -> ScreenedRows:
    """Screen `rows`, which are unique and sorted by symbol and time, and have a `bar`.

    A split of 1 among `actions` confirms every price of its date, and any action confirms a last row on its date.
    """
    reasons = pl.repeat(None, rows.height, dtype=pl.String, eager=True)
    jumps = []
    for index, day, reason in _iter_undeclared(
        rows, find_bad_prices(rows, previous_rows, next_closes), calendar, actions
    ):
        reasons = reasons.scatter(index, reason)
        if reason == UNCONFIRMED_PRICE:
            symbol = rows[index, "symbol"]
            is_first_row = index == 0 or rows[index - 1, "symbol"] != symbol
            previous_close = previous_rows[symbol].close if is_first_row else rows[index - 1, "close"]
            move = math.log(rows[index, "close"] / previous_close)
            timestamp = rows["ts"].to_physical()[index]
            jumps.append(UnexplainedJump(symbol=symbol, ts=timestamp, day=day, move=move, split=None))
    if "contract" in rows.columns:
        reasons = reasons.scatter(flag_rows_before_roll(rows).arg_true(), PREVIOUS_CONTRACT)
    return _split_rows(rows, reasons, jumps)


def replay_screening(rows: pl.DataFrame, rejects: pl.DataFrame) -> ScreenedRows:
    """Screen `rows` as the stored `rejects` record it, since a part of a block lacks the history that decided."""
    keys = ["symbol", "ts"]
    recorded = rejects.filter(pl.col("reason").is_in(PRICE_REJECT_REASONS)).select(*keys, "reason")
    return _split_rows(rows, rows.select(keys).join(recorded, keys, "left", maintain_order="left")["reason"], [])


def _iter_undeclared(
    rows: pl.DataFrame, reasons: Mapping[int, str], calendar: Calendar, actions: Sequence[CorporateAction]
) -> Iterator[tuple[int, int, str]]:
    """Yield the index, session date and reason of each entry of `reasons` that none of `actions` confirms."""
    for index, reason in reasons.items():
        day = int(calendar.get_session_dates(calendar.get_slots(to_epoch_microseconds(rows["ts"][[index]])))[0])
        splits = [action.split for action in actions if (action.symbol, action.day) == (rows[index, "symbol"], day)]
        if not (1 in splits or (splits and reason == UNCONFIRMED_PRICE)):
            yield index, day, reason


def _split_rows(rows: pl.DataFrame, reasons: pl.Series, jumps: list[UnexplainedJump]) -> ScreenedRows:
    is_rejected = reasons.is_not_null()
    rejected = rows.filter(is_rejected).with_columns(reason=reasons.drop_nulls())
    return ScreenedRows(drop_rows(rows, is_rejected) if rejected.height else rows, rejected, jumps)
