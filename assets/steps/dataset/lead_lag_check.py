"""The asset check that compares the timestamps of a dataset's symbols with each other."""

from functools import partial

import polars as pl

from purgeline.assets.engine.step import AssetCheck, UnpublishedVersion
from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.quality.lead_lag import detect_symbol_shift, select_comparison_windows
from purgeline.warehouse.store.records import CheckResult
from purgeline.warehouse.timestamps import to_datetime


def build_lead_lag_checks(dataset: Dataset) -> list[AssetCheck]:
    """Return the blocking `lead_lag` check, unless `dataset` sets `check_stamps: false`."""
    description = "No symbol's returns match the other symbols' only at a lag."
    return [AssetCheck("lead_lag", description, partial(_check_lead_lag, dataset))] if dataset.check_stamps else []


def _check_lead_lag(dataset: Dataset, candidate: UnpublishedVersion) -> CheckResult:
    calendar = dataset.trading_calendar
    manifest = candidate.manifest
    if len(manifest.symbols) < 2:
        return CheckResult(passed=True, message="There is no other symbol to compare with.")
    for span in sorted({(block.start, block.end) for block in candidate.unchecked_blocks if block.rows}):
        blocks = [block for block in manifest.find_overlapping_blocks(manifest.symbols, *span) if block.rows]
        first = min(block.first for block in blocks if block.first is not None)
        last = max(block.last for block in blocks if block.last is not None)
        bars = candidate.context.scan_table(blocks, "bars").select("symbol", "ts", "close")
        windows = select_comparison_windows(calendar.get_slot_range(first, last + 1), calendar.slots_per_day)
        spans = [calendar.get_time_span(window) for window in windows]
        sample = bars.filter(pl.any_horizontal(is_in_time_range("ts", *window) for window in spans)).collect()
        for start, end in spans:
            if shift := detect_symbol_shift(sample.filter(is_in_time_range("ts", start, end)), calendar):
                period = f"from {to_datetime(start):%Y-%m-%d} to {to_datetime(end - 1):%Y-%m-%d}"
                return CheckResult(passed=False, message=shift.format_message(period, calendar.interval, dataset.stamp))
    return CheckResult(passed=True, message="No symbol is shifted against the others.")
