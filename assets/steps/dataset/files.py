"""The `files` step, which parses each source file once and stores its rows."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    StepSummary,
    UnpublishedVersion,
    make_contract_check,
)
from purgeline.warehouse.as_of.registry import resolve_as_of_tables
from purgeline.warehouse.contracts.market import FILES_CONTRACT
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.bar_file_loader import BarFileLoader
from purgeline.warehouse.ingest.files import find_files, hash_files, matches_any_pattern, require_no_missing_sources
from purgeline.warehouse.ingest.segments import write_segments
from purgeline.warehouse.ingest.settings import Dataset, FileFormatSettings
from purgeline.warehouse.ingest.step_records import FileArguments, FileNotes, FilesManifestNotes, FileSummaryNotes
from purgeline.warehouse.quality.rows import count_reject_reasons
from purgeline.warehouse.store.file_names import SOURCE_ROWS_TABLE
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest, SourceFileRecord
from purgeline.warehouse.timestamps import format_duration, to_microseconds

_ALIGNMENT_FIELDS = {"interval", "calendar", "grid", "symbols", "since", "until", "file_interval", "check_stamps"}


class FilesStep(Step):
    """Builds one block per file: a row in `files`, accepted rows in `source_rows`, and the others in `rejects`."""

    table = "files"
    time_column_name = None

    def __init__(self, name: str, dataset: Dataset) -> None:
        self.dataset = dataset
        self.read_settings = dataset.model_dump(
            mode="json", include={*FileFormatSettings.model_fields, *_ALIGNMENT_FIELDS}
        )
        self.read_settings["keep_columns"] = list(dataset.keep_columns)
        subject = "Simulated files" if dataset.simulated else "The source files"
        description = f"{subject} as they were read, each row with its file and row number."
        location_settings = dataset.model_dump(mode="json", include={"files", "exclude", "source"})
        super().__init__(f"{name}/files", description, [], self.read_settings | location_settings)

    @property
    def requires_download(self) -> bool:
        return bool(self.dataset.source)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        dataset = self.dataset
        if dataset.source:
            from purgeline.warehouse.downloads.binance import download_bars

            names = download_bars(context.root, dataset, get_current_timestamp())
        else:
            names = self._find_bar_files(context)
        published = context.store.read_manifest(self.key)
        first_mtimes = {
            block.sources[0].sha256: FileArguments.from_plan(block).content_mtime
            for block in (published.blocks if published else ())
        }
        for source in resolve_sources(context, self, dataset, dataset.files, names):
            mtime = _get_mtime(context.root / source.file)
            yield self.make_plan(
                source.file,
                [source.sha256, self.read_settings],
                {},
                arguments=FileArguments(mtime=mtime, first_mtime=first_mtimes.get(source.sha256, mtime)).to_dict(),
                sources=[source],
                definition=self.code_version,
            )

    def _find_bar_files(self, context: Context) -> list[str]:
        """Return the matches of `files` that are not reference tables, or all matches if each of them is also one."""
        dataset = self.dataset
        names = find_files(context.root, self.dataset.files)
        as_of_patterns = (
            pattern for table in resolve_as_of_tables(dataset).values() for pattern in table.file_patterns
        )
        reference_patterns = (*as_of_patterns, *dataset.actions, *dataset.instruments)
        return [name for name in names if not matches_any_pattern(name, reference_patterns)] or names

    def list_changed_files(self, context: Context) -> list[str]:
        """Return the files modified, added or removed since they were last read, without hashing or downloading."""
        previous_mtimes = {
            block.name: FileArguments.from_plan(block).mtime for block in context.get_current_manifest(self).blocks
        }
        try:
            names = list(previous_mtimes) if self.dataset.source else self._find_bar_files(context)
            current_mtimes = {
                name: _get_mtime(context.root / name)
                for name in names
                if not matches_any_pattern(name, self.dataset.exclude)
            }
        except DataError, FileNotFoundError:
            current_mtimes = {}
        return sorted(
            name for name in previous_mtimes | current_mtimes if previous_mtimes.get(name) != current_mtimes.get(name)
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        try:
            return self._build_file_block(context, plan, block_directory)
        except DataError as error:
            if self.dataset.source or "`exclude:`" in str(error) or len(self._find_bar_files(context)) == 1:
                raise
            raise DataError(
                f"{error} If the other files load, replace this one or list it under `exclude:`."
            ) from error

    def _build_file_block(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        (source,) = plan.sources
        loader = BarFileLoader(context.root, plan.name, self.dataset)
        segments = write_segments(
            loader.read_batches(),
            plan.name,
            self.dataset.trading_calendar,
            block_directory / f"{SOURCE_ROWS_TABLE}.parquet",
        )
        if _get_mtime(context.root / plan.name) != FileArguments.from_plan(plan).mtime:
            raise DataError(f"{plan.name} changed while it was being read. Run again once it is complete.")
        interval = loader.interval or to_microseconds(self.dataset.interval)
        rejects = loader.rejects
        reader = loader.reader
        row_count = sum(segment.length for segment in segments) + rejects.height
        file_row = dict(source) | {"layout": reader.table.layout, "interval": format_duration(interval)}
        headers = {name: reader.table.header[index] for name, index in reader.columns.items()}
        notes = FileNotes(
            interval=interval,
            is_clock_grid=loader.is_clock_grid,
            columns=reader.numeric_columns + reader.text_columns,
            headers=headers,
            invalid_columns=loader.invalid_columns,
            segments=segments,
            warning=loader.warning,
        )
        return BuildResult(
            {
                self.table: pl.DataFrame([file_row | {"rows": row_count, "left_out": rejects.height}]),
                "rejects": rejects,
            },
            counts={"rows read": row_count, **count_reject_reasons(rejects)},
            notes=notes.to_dict(),
        )

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return FilesManifestNotes(file_count=len(blocks)).to_dict()

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        return StepSummary(
            tables={"latest_files": context.scan_table(manifest.blocks[-10:], self.table).drop("sha256").collect()}
        )

    def get_checks(self) -> list[AssetCheck]:
        description = "The timestamps match the declared time zone and convention."
        return [
            make_contract_check(self.table, lambda rows: FILES_CONTRACT),
            AssetCheck("stamps", description, _check_timestamp_alignment, blocking=False),
        ]


def get_current_timestamp() -> int:
    """Return the current time in microseconds since the Unix epoch."""
    return time.time_ns() // 1000


def resolve_sources(
    context: Context, step: Step, dataset: Dataset, patterns: Sequence[str], names: Sequence[str] | None = None
) -> list[SourceFileRecord]:
    """Return the files in `names`, or else those matching `patterns`, with their hashes.

    Raise DataError if a file that `step` previously read is missing and not excluded by `dataset`.
    """
    matched_files = find_files(context.root, patterns) if names is None else names
    if (
        not (names := [name for name in matched_files if not matches_any_pattern(name, dataset.exclude)])
        and matched_files
    ):
        raise DataError(f"`exclude:` leaves none of {', '.join(patterns)}. Narrow it.")
    sources = hash_files(context.root, names)
    published = context.store.read_manifest(step.key)
    previous_sources = [source for block in published.blocks for source in block.sources] if published else []
    if dataset.source:
        previous_sources = [
            source for source in previous_sources if set(Path(source.file).parts) & set(dataset.symbols)
        ]
    require_no_missing_sources(context.root, previous_sources, sources, patterns, dataset.exclude)
    return sources


def _get_mtime(path: Path) -> int:
    return path.stat().st_mtime_ns // 1000


def _check_timestamp_alignment(candidate: UnpublishedVersion) -> CheckResult:
    notes = map(FileSummaryNotes.from_block, candidate.manifest.blocks)
    if warnings := [file_notes.warning for file_notes in notes if file_notes.warning]:
        suffix = f" {len(warnings) - 1} more files have a warning." if len(warnings) > 1 else ""
        return CheckResult(passed=False, message=warnings[0] + suffix)
    return CheckResult(passed=True, message="Nothing suggests that the timestamps are shifted.")
