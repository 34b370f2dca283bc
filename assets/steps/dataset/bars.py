"""The `bars` step, which builds one row for each symbol and slot that traded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step
from purgeline.assets.steps.dataset.bar_checks import build_bar_checks
from purgeline.assets.steps.dataset.files import FilesStep, get_current_timestamp
from purgeline.assets.steps.dataset.pending_actions import find_pending_actions
from purgeline.assets.steps.dataset.price_jumps import write_actions_draft
from purgeline.assets.steps.dataset.reference_tables import ActionsStep
from purgeline.warehouse.bar_series import ADJUSTMENT_FACTORS
from purgeline.warehouse.ingest.assembly import (
    AssembledBars,
    SourceSegment,
    assemble_bars,
    plan_bar_blocks,
)
from purgeline.warehouse.ingest.settings import Dataset, FileFormatSettings
from purgeline.warehouse.ingest.source_paths import require_unambiguous_symbols
from purgeline.warehouse.ingest.step_records import (
    BarsArguments,
    BarsManifestNotes,
    BarsNotes,
    FileArguments,
    FileNotes,
)
from purgeline.warehouse.ingest.unfinished_files import UnfinishedFile, read_save_times, record_unfinished_files
from purgeline.warehouse.quality.coverage import count_daily_bars
from purgeline.warehouse.quality.rows import REJECT_REASONS, count_reject_reasons
from purgeline.warehouse.store.file_names import SOURCE_ROWS_TABLE
from purgeline.warehouse.store.layout import compute_month_digests, format_block_name
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest
from purgeline.warehouse.timestamps import NEVER, format_duration

# Daily counts, computed while the bars are in memory. The format is Arrow, because any Parquet file becomes a table.
DAILY_COUNTS_FILE = "days.arrow"
_SCHEMA_FIELDS = {"on_conflict", "interval", "calendar", "grid", "keep_columns"}
_READ_FIELDS = {
    *FileFormatSettings.model_fields,
    *_SCHEMA_FIELDS,
    "since",
    "until",
    "file_interval",
    "check_stamps",
    "actions",
}


def get_prior_adjustment_factors(
    bars: Manifest, symbols: Sequence[str], timestamp: int
) -> dict[str, tuple[float, float]]:
    """Return the cumulative ADJUSTMENT_FACTORS of each of `symbols` that has an action in `bars` before `timestamp`."""
    products: dict[str, tuple[float, float]] = {}
    for block in bars.find_overlapping_blocks(symbols, -NEVER, timestamp):
        for symbol, open_time, price_factor, volume_factor in BarsNotes.from_block(block).factors:
            if open_time < timestamp:
                previous = products.get(symbol, (1.0, 1.0))
                products[symbol] = previous[0] * price_factor, previous[1] * volume_factor
    return products


class BarsStep(Step):
    """Assembles bars from the stored source rows. A block's `parts` are the digests of its months."""

    table = "bars"
    time_column_name = "ts"

    def __init__(self, name: str, dataset: Dataset, files: FilesStep, actions: ActionsStep | None = None) -> None:
        self.dataset = dataset
        self.files = files
        self.actions = actions
        prefix = "Simulated " if dataset.simulated else ""
        subject = f"{prefix}{format_duration(dataset.interval)} bars"
        description = f"{subject} on the {dataset.calendar_name} calendar, timestamped at their open in UTC."
        settings = dataset.model_dump(
            mode="json", include={*_SCHEMA_FIELDS, "since", "until", "simulated", "max_rejected", "allow_shrink"}
        )
        settings |= dataset.model_dump(mode="json", include={"adjusted"}, exclude_none=True)
        super().__init__(f"{name}/bars", description, [files, actions], settings, code=[FilesStep])

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        blocks = {block.name: block for block in context.get_current_manifest(self.files).blocks}
        metadata_by_file = {file: FileNotes.from_block(block) for file, block in blocks.items()}
        save_times = read_save_times(context.root)
        segments = [
            segment
            for file, block in blocks.items()
            for segment in self._get_source_segments(block, metadata_by_file[file], save_times)
        ]
        if not (self.dataset.symbol or self.dataset.symbol_path):
            require_unambiguous_symbols(
                (file, symbol)
                for file, metadata in metadata_by_file.items()
                if metadata.segments and "symbol" not in metadata.headers
                for symbol in metadata.segments[0].symbols
            )
        columns = {name for metadata in metadata_by_file.values() for name in metadata.columns}
        symbols = sorted({symbol for segment in segments for symbol in segment.stored.symbols})
        actions = []
        if self.actions and symbols:
            declared_actions = self.actions.load_actions(context, symbols)
            actions = find_pending_actions(context, self.dataset, list(blocks.values()), declared_actions)
        schema_settings = [self.dataset.model_dump(mode="json", include=_SCHEMA_FIELDS), bool(self.actions)]
        reader_settings = self.dataset.model_dump(mode="json", include=_READ_FIELDS, exclude_defaults=True)
        for spec in plan_bar_blocks(segments, columns, actions, self.dataset):
            files = {segment.file: blocks[segment.file] for segment in spec.segments}
            inputs: dict[Step, Sequence[Block]] = {self.files: list(files.values())}
            if self.actions and spec.settings.actions:
                inputs[self.actions] = context.get_current_manifest(self.actions).blocks
            segment_references = [
                (
                    blocks[segment.file].fingerprint,
                    segment.stored.offset,
                    segment.stored.length,
                    segment.interval,
                    segment.cutoff,
                )
                for segment in spec.segments
            ]
            segment_symbols = [
                min(segment.stored.symbols) if len(segment.stored.symbols) == 1 else None for segment in spec.segments
            ]
            yield self.make_plan(
                format_block_name(spec.group, spec.settings.start),
                [spec.fingerprint_inputs, schema_settings],
                inputs,
                symbols=spec.symbols,
                span=(spec.settings.start, spec.settings.end),
                arguments=BarsArguments(
                    segments=segment_references,
                    settings=spec.settings,
                    reader_settings=reader_settings,
                    segment_symbols=segment_symbols,
                ).to_dict(),
                sources=[
                    source for input_blocks in inputs.values() for block in input_blocks for source in block.sources
                ],
                definition=self.code_version,
            )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        assembled = self._assemble_block(context, plan)
        if assembled.bars.height:
            count_daily_bars(assembled.bars, self.dataset.trading_calendar).write_ipc(
                block_directory / DAILY_COUNTS_FILE
            )
        jumps = tuple(assembled.jumps)
        notes = BarsNotes(unexplained_jumps=jumps)
        if ADJUSTMENT_FACTORS[0] in assembled.bars.columns:
            adjusted_bars = assembled.bars.filter(pl.any_horizontal(pl.col(ADJUSTMENT_FACTORS) != 1))
            factors = adjusted_bars.select("symbol", pl.col("ts").to_physical(), *ADJUSTMENT_FACTORS).rows()
            notes = BarsNotes(unexplained_jumps=jumps, factors=tuple(factors))
        return BuildResult(
            {self.table: assembled.bars} | ({"rejects": assembled.rejects} if assembled.rejects.height else {}),
            counts={"duplicates dropped": assembled.duplicate_count, **count_reject_reasons(assembled.rejects)},
            notes=notes.to_dict(),
            parts=compute_month_digests(assembled.bars),
        )

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        counts = Counter(context.get_current_manifest(self.files).counts)
        for block in blocks:
            counts.update(block.counts)
        reject_counts = {reason: counts[reason] for reason in REJECT_REASONS if counts[reason]}
        return BarsManifestNotes(
            simulated=self.dataset.simulated, rows_read=counts["rows read"], reject_counts=reject_counts
        ).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        return build_bar_checks(self.dataset, self.files)

    def on_published(self, context: Context, manifest: Manifest) -> None:
        write_actions_draft(context.root, manifest)

    def record_decisions(self, context: Context) -> None:
        """Record the files that have an unfinished bar, so that it stays excluded in a copy of the workspace."""
        save_times = read_save_times(context.root)
        unfinished_files = []
        for block in context.get_current_manifest(self.files).blocks:
            metadata = FileNotes.from_block(block)
            if any(segment.cutoff for segment in self._get_source_segments(block, metadata, save_times)):
                saved_at = _get_save_time(block, metadata, save_times)
                unfinished_files.append(
                    UnfinishedFile(file=block.name, sha256=block.sources[0].sha256, saved_at=saved_at)
                )
        if unfinished_files:
            with context.store.acquire_lock():
                record_unfinished_files(context.root, unfinished_files)

    def _get_source_segments(
        self, block: Block, metadata: FileNotes, save_times: Mapping[str, int]
    ) -> list[SourceSegment]:
        """Return the segments of a file's `block`. A bar that was open when the content was saved stays unfinished."""
        if not metadata.segments:
            return []
        saved_at = _get_save_time(block, metadata, save_times)
        unfinished_from = (
            None
            if self.dataset.simulated
            else self.dataset.get_calendar(metadata.interval, metadata.is_clock_grid).get_first_unfinished_open(
                saved_at
            )
        )
        return [SourceSegment(block.name, metadata.interval, unfinished_from, segment) for segment in metadata.segments]

    def _assemble_block(self, context: Context, plan: BlockPlan) -> AssembledBars:
        arguments = BarsArguments.from_plan(plan)
        segments = []
        for fingerprint, offset, length, interval, cutoff in arguments.segments:
            rows = pl.scan_parquet(
                context.store.get_block_directory(fingerprint) / f"{SOURCE_ROWS_TABLE}.parquet", glob=False
            )
            segments.append((rows.slice(offset, length).collect(), interval, cutoff))
        return assemble_bars(segments, arguments.settings, self.dataset)


def _get_save_time(block: Block, metadata: FileNotes, save_times: Mapping[str, int]) -> int:
    """Return when the content of a file's `block` was saved: as recorded in `save_times`, or else by its mtime."""
    if recorded_time := save_times.get(block.sources[0].sha256):
        return recorded_time
    last_open = max(symbol_range.last for segment in metadata.segments for symbol_range in segment.symbols.values())
    mtime = FileArguments.from_plan(block).content_mtime
    # An mtime earlier than the file's rows is unreliable: some archives and container images reset it.
    return min(mtime, get_current_timestamp()) if mtime >= last_open else get_current_timestamp()
