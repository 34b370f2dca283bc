"""Planning which source segments form each block of bars, and assembling the bars from their rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from pydantic import Field

from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.ingest.block_neighbors import find_block_neighbors
from purgeline.warehouse.ingest.duplicates import FileSpan, FileSpanIndex, resolve_duplicates
from purgeline.warehouse.ingest.merge import (
    add_bar_column,
    delay_column,
    resample_bars,
    sort_by_symbol_and_time,
)
from purgeline.warehouse.ingest.segments import StoredSegment
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.vendors import OHLCV_COLUMNS, OPTIONAL_BAR_COLUMNS
from purgeline.warehouse.prices.actions import BarAdjuster, CorporateAction
from purgeline.warehouse.prices.jumps import UnexplainedJump
from purgeline.warehouse.prices.neighbors import PreviousRow
from purgeline.warehouse.prices.row_factors import (
    EVIDENCE_SCHEMA,
    ROW_FACTOR_COLUMNS,
    add_row_factors,
    share_vendor_factors,
)
from purgeline.warehouse.prices.screening import replay_screening, screen_rows
from purgeline.warehouse.quality.rows import CONFLICTING_DUPLICATE, REJECTS_SCHEMA, UNFINISHED
from purgeline.warehouse.store.records import FrozenRecord
from purgeline.warehouse.timestamps import DAY, to_microseconds


@dataclass(frozen=True)
class SourceSegment:
    """A stored segment with its file's metadata: the bar `interval`, and the open from which rows were unfinished."""

    file: str
    interval: int
    unfinished_from: int | None
    stored: StoredSegment

    @property
    def cutoff(self) -> int | None:
        """The open timestamp from which rows were unfinished, or None if the segment ends before it."""
        last_open = max(symbol_range.last for symbol_range in self.stored.symbols.values())
        return self.unfinished_from if self.unfinished_from is not None and self.unfinished_from <= last_open else None


class BarBlockSettings(FrozenRecord):
    """Everything that determines a block of bars, other than its source rows.

    `tangled` is true if the rows may repeat a timestamp. `unfinished` has the open of each symbol's resampled bar that
    its rows do not complete. `before` and `after` are those of `BlockNeighbors`. `evidence_columns` are the source
    columns that imply adjustment factors.
    """

    start: int
    end: int
    columns: list[str]
    tangled: bool
    unfinished: dict[str, int]
    before: dict[str, PreviousRow]
    actions: list[CorporateAction]
    after: dict[str, float] = Field(default_factory=dict)
    evidence_columns: list[str] = Field(default_factory=list)
    # The span of each file and symbol, if the block is `tangled`.
    file_spans: tuple[FileSpan, ...] = ()


@dataclass(frozen=True)
class BarBlockSpec:
    """The specification of one block of bars. `segments` starts with any earlier ones that delayed columns need."""

    group: str
    symbols: list[str]
    segments: list[SourceSegment]
    settings: BarBlockSettings

    @property
    def fingerprint_inputs(self) -> object:
        """The values that determine the block's content.

        File names and row numbers are included only if they may appear in `rejects` or break a tie between two rows.
        """
        needs_row_identity = (
            self.settings.tangled or self.settings.unfinished or any(segment.cutoff for segment in self.segments)
        )
        segment_keys = [
            [
                segment.stored.digest,
                segment.interval,
                segment.cutoff,
                *([segment.file, segment.stored.numbering] if needs_row_identity else []),
            ]
            for segment in self.segments
        ]
        return [sorted(segment_keys, key=str), self.settings]


@dataclass(frozen=True)
class AssembledBars:
    """The result of `assemble_bars`. `rows` are the source rows of the bars, each with its `bar`, `file` and `row`."""

    bars: pl.DataFrame
    rows: pl.DataFrame
    rejects: pl.DataFrame
    duplicate_count: int
    jumps: list[UnexplainedJump]


def plan_bar_blocks(
    segments: Sequence[SourceSegment], source_columns: set[str], actions: Sequence[CorporateAction], dataset: Dataset
) -> Iterator[BarBlockSpec]:
    """Yield the specification of each block of bars that `segments` cover, with the `actions` that affect it.

    `source_columns` is the union of the files' columns. Every block gets all of them.
    """
    columns = [
        name for name in (*OHLCV_COLUMNS, *OPTIONAL_BAR_COLUMNS) if name in source_columns or name in OHLCV_COLUMNS
    ] + list(dataset.keep_columns)
    vendor_columns = source_columns | ({"adj_factor"} if "adj_close" in source_columns else set())
    evidence_columns = [name for name in EVIDENCE_SCHEMA if name in vendor_columns]
    blocks: dict[str, dict[tuple[int, int], list[SourceSegment]]] = defaultdict(lambda: defaultdict(list))
    for segment in segments:
        blocks[segment.stored.group][segment.stored.start, segment.stored.end].append(segment)
    file_spans = FileSpanIndex((segment.file, segment.stored) for segment in segments)
    unfinished_bars = _find_unfinished_bars(segments, dataset)
    calendar = dataset.trading_calendar
    max_delay = max(map(to_microseconds, dataset.keep_columns.values()), default=0)
    for group, spans in sorted(blocks.items()):
        all_neighbors = find_block_neighbors(
            [[(segment.stored, segment.interval) for segment in spans[span]] for span in sorted(spans)]
        )
        for (start, end), neighbors in zip(sorted(spans), all_neighbors, strict=True):
            block_segments = spans[start, end]
            symbols = sorted({symbol for segment in block_segments for symbol in segment.stored.symbols})
            lookback_start = (
                int(calendar.get_open_times(calendar.get_slots(np.array([start - max_delay])) - 1)[0])
                if max_delay
                else start
            )
            earlier_segments = [
                segment
                for span, span_segments in spans.items()
                if lookback_start < span[1] <= start
                for segment in span_segments
            ]
            # Allow one day of margin on each side, because a session's date can differ from its UTC date.
            first_action_day = {
                symbol: neighbors.previous_rows.get(symbol, (start,))[0] // DAY - 1 for symbol in symbols
            }
            can_have_duplicates = _can_have_duplicates(earlier_segments + block_segments)
            files = {segment.file for segment in earlier_segments + block_segments if can_have_duplicates}
            settings = BarBlockSettings(
                start=start,
                end=end,
                columns=columns,
                tangled=can_have_duplicates,
                file_spans=file_spans.select_spans(files, symbols, end),
                unfinished={
                    name: time
                    for name, time in unfinished_bars.items()
                    if name in first_action_day and start <= time < end
                },
                before=neighbors.previous_rows,
                after=neighbors.next_closes,
                evidence_columns=evidence_columns,
                actions=[
                    action
                    for action in actions
                    if action.symbol in first_action_day and first_action_day[action.symbol] <= action.day <= end // DAY
                ],
            )
            yield BarBlockSpec(group, symbols, earlier_segments + block_segments, settings)


def assemble_bars(
    segments: Sequence[tuple[pl.DataFrame, int, int | None]],
    settings: BarBlockSettings,
    dataset: Dataset,
    stored_rejects: pl.DataFrame | None = None,
) -> AssembledBars:
    """Deduplicate, resample, delay and adjust source rows into the block of bars that `settings` describes.

    Each of `segments` is a tuple of rows, their bar interval, and the open from which they were unfinished. To
    repeat the assembly on a part of a block, pass its `stored_rejects`: they replace the price rules, and the bars get
    no adjustment columns.
    """
    calendar = dataset.trading_calendar
    is_in_block = is_in_time_range("bar", settings.start, settings.end)
    rows = pl.concat([_normalize_columns(*segment, settings) for segment in segments])
    needs_resampling = any(interval < calendar.interval for _, interval, _ in segments)
    rows = add_bar_column(rows, calendar) if needs_resampling else rows.with_columns(bar="ts")
    rejects = [REJECTS_SCHEMA.to_frame()]
    duplicate_count = 0
    if settings.unfinished or any(cutoff for _, _, cutoff in segments):
        unfinished_open = pl.col("symbol").replace_strict(settings.unfinished, default=None, return_dtype=pl.Int64)
        is_unfinished = (pl.col("unfinished") | (pl.col("bar").to_physical() >= unfinished_open)).fill_null(False)
        rejects.append(_build_rejects(rows.filter(is_unfinished, is_in_block), UNFINISHED))
        rows = rows.filter(~is_unfinished)
    if settings.tangled:
        resolved = resolve_duplicates(
            share_vendor_factors(rows), settings.columns, settings.file_spans, dataset.on_conflict
        )
        rows = resolved.retained
        rejects.append(_build_rejects(resolved.unfinished.filter(is_in_block), UNFINISHED))
        rejects.append(_build_rejects(resolved.conflicting.filter(is_in_block), CONFLICTING_DUPLICATE))
        duplicate_count = resolved.duplicates.filter(is_in_block).height
    elif len(segments) > 1:
        rows = sort_by_symbol_and_time(rows)
    # With delayed columns, `rows` start before the block, and the rows before those are unknown.
    previous_rows = settings.before if not rows.height or rows.select(is_in_block.all()).item() else {}
    factor_rows = add_row_factors(rows, previous_rows) if settings.evidence_columns else rows
    if stored_rejects is None:
        screened = screen_rows(factor_rows, calendar, settings.actions, previous_rows, settings.after)
    else:
        screened = replay_screening(factor_rows, stored_rejects)
    rejects.append(screened.rejected.filter(is_in_block).select(REJECTS_SCHEMA.names()))
    rows = screened.rows.drop(ROW_FACTOR_COLUMNS, strict=False)
    bars = _build_bars(screened.rows, settings.columns, list(dataset.keep_columns), needs_resampling)
    if delays := {
        name: to_microseconds(column_delay) for name, column_delay in dataset.keep_columns.items() if column_delay
    }:
        bars = bars.with_columns(
            delay_column(bars, name, column_delay, calendar) for name, column_delay in delays.items()
        )
        bars = bars.filter(is_in_time_range("ts", settings.start, settings.end))
        rows = rows.filter(is_in_block)
    jumps = [jump for jump in screened.jumps if jump.ts >= settings.start]
    if stored_rejects is None and (dataset.has_exchange_calendar or dataset.actions or settings.evidence_columns):
        bars, possible_splits = BarAdjuster(bars, calendar, settings.before).apply_actions(settings.actions)
        jumps += possible_splits
    return AssembledBars(bars, rows, pl.concat(rejects), duplicate_count, jumps)


def _build_bars(
    rows: pl.DataFrame, columns: Sequence[str], kept_columns: list[str], needs_resampling: bool
) -> pl.DataFrame:
    """Return the bars of `rows`, with `columns` and whatever evidence `BarAdjuster` reads."""
    if "adj_factor" in rows.columns:
        rows = rows.with_columns(has_adjusted_close=pl.col("adj_factor").is_not_null())
        kept_columns = [*kept_columns, "has_adjusted_close"]
    bars = resample_bars(rows, kept_columns) if needs_resampling else rows
    evidence_columns = [name for name in (*ROW_FACTOR_COLUMNS, "has_adjusted_close") if name in bars.columns]
    return bars.select("symbol", "ts", *columns, *evidence_columns)


def _normalize_columns(
    rows: pl.DataFrame, interval: int, cutoff: int | None, settings: BarBlockSettings
) -> pl.DataFrame:
    optional_columns = [
        pl.when(pl.col(name).is_finite()).then(name) if name in rows.columns else pl.lit(None, pl.Float64).alias(name)
        for name in settings.columns
        if name not in OHLCV_COLUMNS
    ]
    optional_columns += [
        (pl.col(name) if name in rows.columns else pl.lit(None)).cast(EVIDENCE_SCHEMA[name]).alias(name)
        for name in settings.evidence_columns
        if name not in settings.columns
    ]
    is_unfinished = pl.col("ts").to_physical() >= cutoff if cutoff else pl.lit(False)
    return rows.select(
        "symbol",
        "ts",
        *OHLCV_COLUMNS,
        *optional_columns,
        "file",
        "row",
        length=pl.lit(interval, pl.Int64),
        unfinished=is_unfinished,
    )


def _build_rejects(rows: pl.DataFrame, reason: str) -> pl.DataFrame:
    return rows.with_columns(reason=pl.lit(reason)).select(REJECTS_SCHEMA.names()).sort("file", "row", "symbol")


def _can_have_duplicates(segments: Sequence[SourceSegment]) -> bool:
    spans = sorted(
        (symbol, symbol_range.first, symbol_range.last)
        for segment in segments
        for symbol, symbol_range in segment.stored.symbols.items()
    )
    has_overlap = any(left[0] == right[0] and right[1] <= left[2] for left, right in pairwise(spans))
    return (
        has_overlap
        or any(segment.stored.repeats for segment in segments)
        or len({segment.interval for segment in segments}) > 1
    )


def _find_unfinished_bars(segments: Sequence[SourceSegment], dataset: Dataset) -> Mapping[str, int]:
    """Return the open timestamp of the last bar of each symbol whose rows end inside a resampled bar."""
    ends: dict[str, tuple[int, int]] = {}
    for segment in segments:
        for symbol, symbol_range in segment.stored.symbols.items():
            end = min(symbol_range.last + segment.interval, segment.cutoff or symbol_range.last + segment.interval)
            ends[symbol] = max(ends.get(symbol, (end, segment.interval)), (end, segment.interval))
    resampled_ends = {
        symbol: end for symbol, (end, interval) in ends.items() if interval < dataset.trading_calendar.interval
    }
    return {
        symbol: bar_open
        for symbol, end in resampled_ends.items()
        if (bar_open := dataset.trading_calendar.get_first_unfinished_open(end)) < end
    }
