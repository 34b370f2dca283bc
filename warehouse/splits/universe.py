"""Inputs to the selection of a study's symbol universe, which uses only the training span."""

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, SplitPlan
from purgeline.warehouse.timestamps import to_microseconds


def compute_symbol_extents(bars: pl.LazyFrame) -> dict[str, tuple[int, int]]:
    """Return the open times of each symbol's first and last bar in `bars`, in microseconds."""
    open_times = pl.col("ts").to_physical()
    rows = bars.group_by("symbol").agg(first=open_times.min(), last=open_times.max()).sort("symbol").collect()
    return {symbol: (first, last) for symbol, first, last in rows.rows()}


def compute_training_coverage(
    bars: pl.LazyFrame, calendar: Calendar, training_span: tuple[int, int]
) -> dict[str, float]:
    """Return the fraction of slots that have a bar, from each symbol's first to last bar in `training_span`."""
    training_bars = bars.filter(is_in_time_range("ts", *calendar.get_origin_bar_span(*training_span)))
    rows = training_bars.group_by("symbol").agg(pl.len(), first=pl.col("ts").min(), last=pl.col("ts").max()).collect()
    slot_counts = (
        calendar.get_slots(to_epoch_microseconds(rows["last"]))
        - calendar.get_slots(to_epoch_microseconds(rows["first"]))
        + 1
    )
    return dict(zip(rows["symbol"], np.round(rows["len"].to_numpy() / slot_counts, 4).tolist(), strict=True))


def get_history_starts(split_plan: SplitPlan) -> dict[str, int]:
    """Return the first origin that `split_plan` gives a role, by symbol.

    It is empty if `split.window` sets that origin, since earlier bars are then left out by choice.
    """
    first_fold = split_plan.folds[0]
    start, end = first_fold.get_span(*TRAINING_ROLES)
    if split_plan.split.window and end - start >= to_microseconds(split_plan.split.window):
        return {}
    starts = {
        period.symbol: period.span[0] for period in sorted(first_fold.periods, key=lambda period: -period.span[0])
    }
    return {symbol: starts.get(symbol, starts.get(None, start)) for symbol in split_plan.universe}
