"""Bar coverage: the expected and actual bar counts per symbol and day."""

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Ints, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.quality.rows import OUTSIDE_HOURS, REMEDY_BY_ERROR_REASON
from purgeline.warehouse.store.layout import compute_symbol_indices

_DAY_KEYS = ("symbol", "day")


def count_daily_bars(bars: pl.DataFrame, calendar: Calendar) -> pl.DataFrame:
    """Return counts for each symbol and day in `bars`, which must be non-empty and sorted by symbol and time."""
    slots = calendar.get_slots(to_epoch_microseconds(bars["ts"]))
    days = calendar.get_session_dates(slots)
    is_day_start = np.r_[True, (np.diff(days) != 0) | (np.diff(compute_symbol_indices(bars)) != 0)]
    starts = np.flatnonzero(is_day_start)
    is_halted = (bars["volume"].to_numpy() == 0) & (bars["high"].to_numpy() == bars["low"].to_numpy())
    return pl.DataFrame(
        {
            "symbol": bars["symbol"].gather(starts),
            "day": days[starts],
            "bars": np.diff(starts, append=len(slots)),
            "halted": np.add.reduceat(is_halted.astype(np.int64), starts),
            "longest_gap": np.maximum.reduceat(np.where(is_day_start, 0, np.diff(slots, prepend=0) - 1), starts),
            "first": slots[starts],
            "last": np.maximum.reduceat(slots, starts),
        }
    )


def build_coverage_table(daily_counts: pl.DataFrame, rejects: pl.DataFrame, calendar: Calendar) -> pl.DataFrame:
    """Return a row for every session from each symbol's first bar to its last, including sessions without bars.

    `daily_counts` is the concatenated output of `count_daily_bars`, and `rejects` holds the rejected rows.
    """
    daily_counts = daily_counts.group_by(_DAY_KEYS).agg(
        pl.col("bars", "halted").sum(), pl.col("longest_gap", "last").max(), pl.col("first").min()
    )
    spans = daily_counts.group_by("symbol").agg(pl.col("first").min(), pl.col("last").max()).sort("symbol")
    expected = pl.concat(
        _build_expected_sessions(symbol, range(first, last + 1), calendar) for symbol, first, last in spans.rows()
    )
    rejects = rejects.drop_nulls(["symbol", "ts"])
    reject_counts = rejects.group_by(
        "symbol", day=pl.lit(_find_nearest_session_dates(to_epoch_microseconds(rejects["ts"]), calendar))
    ).agg(
        rejected=pl.col("reason").is_in(list(REMEDY_BY_ERROR_REASON)).sum().cast(pl.Int64),
        outside_hours=(pl.col("reason") == OUTSIDE_HOURS).sum().cast(pl.Int64),
    )
    rows = (
        expected.join(daily_counts, _DAY_KEYS, "left")
        .join(reject_counts, _DAY_KEYS, "left")
        .fill_null(0)
        .sort(_DAY_KEYS)
    )
    edge_gap = pl.max_horizontal(
        pl.col("first") - pl.col("start"), pl.col("start") + pl.col("expected") - 1 - pl.col("last")
    )
    return rows.select(
        "symbol",
        pl.col("day").cast(pl.Date),
        "expected",
        "bars",
        (pl.col("bars") / pl.col("expected")).alias("coverage"),
        pl.when(pl.col("bars") > 0).then(pl.max_horizontal("longest_gap", edge_gap)).otherwise("expected"),
        "halted",
        "rejected",
        "outside_hours",
    )


def summarize_coverage_by_symbol(coverage: pl.DataFrame) -> pl.DataFrame:
    """Return the totals of `coverage` per symbol, lowest coverage first."""
    totals = coverage.group_by("symbol").agg(
        (pl.col("bars").sum() / pl.col("expected").sum()).alias("coverage"),
        (pl.col("expected") - pl.col("bars")).sum().alias("missing_bars"),
        (pl.col("bars") == 0).sum().alias("missing_days"),
        pl.col("halted", "rejected", "outside_hours").sum(),
    )
    return totals.sort("coverage", "symbol")


def _build_expected_sessions(symbol: str, slots: range, calendar: Calendar) -> pl.DataFrame:
    starts = np.maximum(calendar.get_session_starts(slots), slots.start)
    counts = np.diff(starts, append=slots.stop)
    return pl.DataFrame(
        {"symbol": symbol, "day": calendar.get_session_dates(starts), "start": starts, "expected": counts}
    )


def _find_nearest_session_dates(opens: Ints, calendar: Calendar) -> Ints:
    slots = calendar.get_slots(opens)
    return calendar.get_session_dates(
        slots + (calendar.get_open_times(slots + 1) - opens < opens - calendar.get_close_times(slots))
    )
