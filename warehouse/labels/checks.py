"""Verification of a label table against the bars that it was computed from."""

import math

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.labels.reference_implementation import AmbiguousOutcomeError, recompute_label
from purgeline.warehouse.timestamps import format_timestamp, to_datetime, to_microseconds

_NON_NULL_SAMPLE_SIZE = 6
_NULL_SAMPLE_SIZE = 2


def sample_label_rows(rows: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Return a few of the non-null label `rows`, then a few of the null ones, drawn with `seed`."""
    subsets = (rows.filter(pl.col("value").is_null() == is_null) for is_null in (False, True))
    sizes = (_NON_NULL_SAMPLE_SIZE, _NULL_SAMPLE_SIZE)
    return pl.concat(
        subset.sample(min(size, subset.height), seed=seed) for subset, size in zip(subsets, sizes, strict=True)
    )


def find_first_label_mismatch(
    label: Label, rows: pl.DataFrame, bars: pl.DataFrame, calendar: Calendar, seed: int
) -> str | None:
    """Recompute a sample of `rows` from `bars`, and describe the first mismatch, or return None.

    `rows` are those of one `label`, which must have a reference implementation. The sample is drawn with `seed`.
    """
    for row in sample_label_rows(rows, seed).to_dicts():
        origin_slot = int(calendar.get_slots(np.array([to_microseconds(row["origin"]) - 1]))[0])
        slots = range(origin_slot + 1 - label.lookback, origin_slot + 1 + row["horizon"])
        window_bars = bars.filter(
            pl.col("symbol") == row["symbol"], is_in_time_range("ts", *calendar.get_time_span(slots))
        )
        bars_by_open_time = dict(
            zip(
                to_epoch_microseconds(window_bars["ts"]).tolist(),
                window_bars.drop("symbol", "ts").to_dicts(),
                strict=True,
            )
        )
        slot_bars = [bars_by_open_time.get(time) for time in calendar.get_open_times(np.array(slots)).tolist()]
        try:
            value, steps = recompute_label(label, slot_bars[: label.lookback], slot_bars[label.lookback :])
        except AmbiguousOutcomeError:
            continue
        if calendar.crosses_session_close(np.array([origin_slot]), row["horizon"])[0]:
            value = None
            steps = row["horizon"]
        ends_at = to_datetime(calendar.get_close_times(np.array([origin_slot + steps]))[0])
        if ends_at != row["ends_at"] or not _is_label_close(value, row["value"], label):
            return (
                f"{label.name} for {row['symbol']} at {format_timestamp(row['origin'])}, "
                f"horizon {row['horizon']}, is "
                f"{row['value']} ending {format_timestamp(row['ends_at'])}. "
                f"The bars give {value} ending {format_timestamp(ends_at)}."
            )
    return None


def _is_label_close(expected: float | None, actual: float | None, label: Label) -> bool:
    if expected is None or actual is None:
        return expected is actual
    if label.unit == "log of log return":
        # Cumulative sums give a tiny variance few significant digits, and the log would magnify that error.
        return math.isclose(math.exp(2 * expected), math.exp(2 * actual), rel_tol=1e-6, abs_tol=1e-12)
    return math.isclose(expected, actual, rel_tol=1e-5, abs_tol=1e-14 if label.unit == "squared log return" else 1e-10)
