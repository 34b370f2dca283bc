"""Detection of bars that came after a split was pinned, and that it leaves out."""

from collections.abc import Iterator, Sequence

import numpy as np

from purgeline.assets.engine.step import Context
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.lock import LOCK_FILE_NAME
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, SplitPlan
from purgeline.warehouse.splits.universe import compute_symbol_extents, compute_training_coverage, get_history_starts
from purgeline.warehouse.timestamps import NEVER, format_timestamp

_MAX_LISTED_SYMBOLS = 10


def describe_unused_data(context: Context, bars: BarsStep, calendar: Calendar, split_plan: SplitPlan) -> Iterator[str]:
    """Yield a phrase for each kind of data in `bars` that `split_plan` leaves out, and that a repin would add."""
    known_symbols = {*split_plan.universe, *split_plan.excluded}
    suffix = f"after {LOCK_FILE_NAME} was pinned"
    if symbols := sorted(set(context.get_current_manifest(bars).symbols) - known_symbols):
        yield f"{_format_symbols(symbols)}, which came {suffix}"
    if first_bars := _find_prepended_history(context, bars, calendar, split_plan):
        start = format_timestamp(min(first_bars.values()))
        yield f"the earlier bars of {_format_symbols(list(first_bars))}, from {start}, which came {suffix}"
    if symbols := _find_backfilled_symbols(context, bars, calendar, split_plan):
        yield f"{_format_symbols(symbols)}, which reached `min_coverage` {suffix}"


def _find_prepended_history(
    context: Context, bars: BarsStep, calendar: Calendar, split_plan: SplitPlan
) -> dict[str, int]:
    """Return the open time of the first bar of each symbol whose first origin is before the pinned history."""
    starts = get_history_starts(split_plan)
    manifest = context.get_current_manifest(bars)
    if not starts or not (blocks := manifest.find_overlapping_blocks(tuple(starts), -NEVER, max(starts.values()))):
        return {}
    return {
        symbol: first
        for symbol, (first, _) in compute_symbol_extents(context.scan_table(blocks, bars.table)).items()
        if symbol in starts and calendar.get_close_times(calendar.get_slots(np.array([first])))[0] < starts[symbol]
    }


def _find_backfilled_symbols(context: Context, bars: BarsStep, calendar: Calendar, split_plan: SplitPlan) -> list[str]:
    """Return the symbols that `min_coverage` excluded and that now meet it."""
    span = split_plan.folds[0].get_span(*TRAINING_ROLES)
    manifest = context.get_current_manifest(bars)
    if not (blocks := manifest.find_overlapping_blocks(tuple(split_plan.excluded), -NEVER, span[1])):
        return []
    coverage = compute_training_coverage(context.scan_table(blocks, bars.table), calendar, span)
    return [symbol for symbol in split_plan.excluded if coverage.get(symbol, 0.0) >= split_plan.min_coverage]


def _format_symbols(symbols: Sequence[str]) -> str:
    omitted_count = len(symbols) - _MAX_LISTED_SYMBOLS
    return ", ".join(symbols[:_MAX_LISTED_SYMBOLS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
