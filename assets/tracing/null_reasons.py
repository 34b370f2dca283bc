"""Explanations of why a feature or a label is null."""

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.timestamps import format_timestamp


def explain_null_feature(extract: DatasetExtract, feature: ColumnMetadata, slots: range) -> str:
    """Return the reason why `feature`, which reads `slots` of `extract`, is null."""
    for table, rows in extract.as_of_tables.items():
        if table in feature.reads and rows.is_empty():
            return f"no {table} row became available in its window"
    if reason := _describe_bar_defect(extract, slots):
        return reason
    if "market" in feature.reads:
        return "too few other symbols have bars in its window"
    return "its formula is undefined on these bars, as in a division by zero volume or zero range"


def explain_null_label(extract: DatasetExtract, label: ColumnMetadata, horizon: int) -> str:
    """Return the reason why `label` is null at `horizon` bars from the origin of `extract`."""
    calendar = extract.snapshot.dataset.trading_calendar
    slot = extract.slot
    if calendar.crosses_session_close(np.array([slot]), horizon)[0]:
        return "the horizon passes the session's close"
    horizon_slots = range(slot + 1, slot + 1 + horizon)
    if extract.snapshot.has_ended_before(extract.symbol, extract.get_time_span(horizon_slots)[1] - calendar.interval):
        return "the bars end before the horizon does, so it is not known yet"
    return (
        _describe_bar_defect(extract, horizon_slots)
        or _describe_bar_defect(extract, range(slot + 1 - label.lookback, slot + 1))
        or "its formula is undefined on these bars, as when the price never moved or one bar touched both barriers"
    )


def _describe_bar_defect(extract: DatasetExtract, slots: range) -> str | None:
    """Describe a suspected split or missing bars in `slots`, or return None if there are neither."""
    bars = extract.get_symbol_bars(slots)
    calendar = extract.snapshot.dataset.trading_calendar
    if "suspect" in bars.columns and (jumps := bars.filter(pl.col("suspect") == 1)).height:
        return f"it spans the jump at {format_timestamp(jumps[0, 'ts'])}, which may be an undeclared split"
    present = calendar.get_slots(to_epoch_microseconds(bars["ts"])) if bars.height else np.zeros(0, np.int64)
    if not len(missing := np.setdiff1d(np.arange(slots.start, slots.stop), present)):
        return None
    first, last = (format_timestamp(time) for time in calendar.get_open_times(missing[[0, -1]]))
    if len(missing) == 1:
        return f"the bar at {first} is missing"
    return f"{len(missing):,} of its {len(slots):,} bars are missing, from {first} to {last}"
