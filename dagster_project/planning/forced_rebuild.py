"""Forced rebuilds of a date range whose blocks are up to date."""

from collections.abc import Sequence
from datetime import date

from purgeline.assets.engine.step import Step
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import Instant, Settings, validate_settings
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import format_timestamp, to_microseconds

RebuildDates = tuple[date | str, date | str]


class _RebuildRange(Settings):
    start: Instant
    end: Instant


def force_rebuild(store: BlockStore, steps: Sequence[Step], start: date | str, end: date | str) -> dict[str, int]:
    """Mark the blocks of `steps` that overlap [`start`, `end`) for rebuilding, and return their count by asset key.

    The next run builds each block alongside the published one. Downstream blocks are rebuilt only if a value differs.
    """
    date_range = validate_settings(_RebuildRange, {"start": start, "end": end}, "rebuild")
    start_time = to_microseconds(date_range.start)
    end_time = to_microseconds(date_range.end)
    if start_time >= end_time:
        raise DataError(
            f"The range to rebuild is empty: {format_timestamp(start_time)} is not before {format_timestamp(end_time)}."
        )
    block_counts = {}
    for step in steps:
        if step.time_column_name and (manifest := store.read_manifest(step.key)):
            blocks = [block for block in manifest.blocks if block.start < end_time and start_time < block.end]
            for block in blocks:
                store.force_rebuild(block.fingerprint)
            block_counts[step.key] = len(blocks)
    return {key: count for key, count in block_counts.items() if count}
