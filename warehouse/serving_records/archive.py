"""One study's serving records in `records/`: promotions, served fits, forecast batches and their input bars."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from io import BytesIO
from pathlib import Path

import polars as pl
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.serving_records.entries import ForecastBatch, PromotionLogEntry
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.store.atomic import create_directory_atomically, write_file
from purgeline.warehouse.store.file_names import FORECASTS_TABLE
from purgeline.warehouse.store.integrity import compute_directory_digests, find_mismatched_files
from purgeline.warehouse.store.jsonl_log import JsonlLog

BATCH_RECORD_FILENAME = "issue.json"
_PARQUET_MAGIC = b"PAR1"
_ENTRY_ADAPTER: TypeAdapter[PromotionLogEntry] = TypeAdapter(PromotionLogEntry)


class ServingArchive:
    """The serving records of one study. Call the methods that write only inside `open_for_writing`."""

    def __init__(self, workspace: Path, study: str) -> None:
        self.records_directory = workspace / "records"
        self.study_directory = self.records_directory / "forecasts" / study
        self.promotions_log = JsonlLog(workspace, f"records/forecasts/{study}/promotions.jsonl", _ENTRY_ADAPTER)
        self.folds_path = self.study_directory / "folds.parquet"
        self._scratch_directory = self.study_directory / ".drafts"

    def read_promotions(self) -> PromotionLog:
        """Return the promotion log. Raise `DataError` if a line cannot be parsed."""
        return PromotionLog(self.promotions_log.read_entries())

    @contextmanager
    def open_for_writing(self) -> Iterator[PromotionLog]:
        """Yield the promotion log under an exclusive lock, and write appended entries atomically on exit."""
        self.study_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.study_directory / ".lock"):
            shutil.rmtree(self._scratch_directory, ignore_errors=True)
            promotions = self.read_promotions()
            initial_count = len(promotions.entries)
            yield promotions
            self.promotions_log.append_entries(promotions.entries[initial_count:])
            if promotions.entries:
                write_file(self.folds_path, _serialize_parquet(promotions.to_table()))

    def get_fit_directory(self, content_digest: str) -> Path:
        return self.records_directory / "fits" / content_digest

    def save_fit(self, content_digest: str, directory: Path) -> None:
        """Copy the fit in `directory` into the archive, unless `content_digest` is already stored."""
        if not self.get_fit_directory(content_digest).exists():
            with create_directory_atomically(
                self.get_fit_directory(content_digest), self._scratch_directory
            ) as temporary_directory:
                for path in filter(Path.is_file, directory.rglob("*")):
                    write_file(temporary_directory / path.relative_to(directory), path.read_bytes())

    def get_segment_path(self, name: str) -> Path:
        return self.records_directory / "bars" / name[:2] / f"{name}.parquet"

    def save_segment(self, name: str, load_rows: Callable[[], pl.DataFrame]) -> None:
        """Store the input segment `name`, calling `load_rows` only if it is not already stored."""
        if not self.get_segment_path(name).exists():
            write_file(self.get_segment_path(name), _serialize_parquet(load_rows()))

    def list_batch_directories(self) -> list[Path]:
        """Return the directories of the forecast batches, oldest first."""
        return sorted(self.study_directory.glob("[0-9]*/[0-9]*"))

    def read_batch(self, directory: Path) -> ForecastBatch:
        """Return the record of the batch in `directory`. Raise `DataError` if it is missing or corrupt."""
        try:
            return ForecastBatch.model_validate_json((directory / BATCH_RECORD_FILENAME).read_bytes())
        except (FileNotFoundError, ValidationError) as error:
            raise _create_damage_error(directory / BATCH_RECORD_FILENAME) from error

    def read_verified_batch(self, directory: Path) -> ForecastBatch:
        """Return `read_batch`, or raise `DataError` if a file of the batch does not match its digest."""
        batch = self.read_batch(directory)
        for path in find_mismatched_files(directory, batch.files):
            raise _create_damage_error(path)
        return batch

    def get_forecasts_path(self, directory: Path) -> Path:
        """Return the forecast file of the batch in `directory`. Raise `DataError` if it is missing or truncated."""
        path = directory / f"{FORECASTS_TABLE}.parquet"
        require_complete_tables([path])
        return path

    def read_valid_folds(self) -> pl.DataFrame:
        """Return the stored `folds` table, without rows if its file is missing or corrupt."""
        with suppress(OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            return pl.read_parquet(self.folds_path.read_bytes())
        return PromotionLog([]).to_table()

    def add_batch(
        self, batch: ForecastBatch, tables: Mapping[str, pl.DataFrame], write_lineage: Callable[[Path], None]
    ) -> None:
        """Store `batch` and its `tables` atomically. `write_lineage` adds the files that a trace needs."""
        with create_directory_atomically(
            self._get_batch_directory(batch.at), self._scratch_directory
        ) as temporary_directory:
            for name, rows in tables.items():
                write_file(temporary_directory / f"{name}.parquet", _serialize_parquet(rows))
            write_lineage(temporary_directory)
            write_file(
                temporary_directory / BATCH_RECORD_FILENAME,
                batch.model_copy(update={"files": compute_directory_digests(temporary_directory)}).model_dump_json(),
            )

    def list_table_paths(self) -> dict[str, list[Path]]:
        """Return the Parquet files of each archived table, keyed by table name.

        A missing file of `forecasts` or `folds` is listed too, for `require_complete_tables` to report.
        """
        directories = self.list_batch_directories()
        paths_by_table = defaultdict(
            list, {"folds": [self.folds_path]} if directories or self.folds_path.exists() else {}
        )
        for directory in directories:
            for path in sorted({directory / f"{FORECASTS_TABLE}.parquet", *directory.glob("*.parquet")}):
                paths_by_table[path.stem].append(path)
        return dict(paths_by_table)

    def scan_forecasts(self, since: datetime | None = None) -> pl.LazyFrame | None:
        """Return the forecasts issued at or after `since` (by default all) in order of issue, or None if there are
        none.
        """
        directories = [
            directory
            for directory in self.list_batch_directories()
            if not since or directory >= self._get_batch_directory(since)
        ]
        scans = [pl.scan_parquet(self.get_forecasts_path(directory), glob=False) for directory in directories]
        return pl.concat(scans, how="diagonal") if scans else None

    def _get_batch_directory(self, issued_at: datetime) -> Path:
        return self.study_directory / f"{issued_at:%Y-%m/%dT%H%M%S.%f}"


def require_complete_tables(paths: Iterable[Path]) -> None:
    """Raise `DataError` if one of the archived Parquet files `paths` is missing, or lacks the end of its footer."""
    for path in paths:
        try:
            with path.open("rb") as file:
                file.seek(max(len(_PARQUET_MAGIC), os.fstat(file.fileno()).st_size - len(_PARQUET_MAGIC)))
                is_complete = file.read() == _PARQUET_MAGIC
        except FileNotFoundError:
            is_complete = False
        if not is_complete:
            raise _create_damage_error(path)


def _create_damage_error(path: Path) -> DataError:
    problem = "truncated or corrupt" if path.exists() else "missing"
    return DataError(f"{path} is {problem}. Restore it from a backup, or run `purgeline recover`.")


def _serialize_parquet(rows: pl.DataFrame) -> bytes:
    buffer = BytesIO()
    rows.write_parquet(buffer, compression="zstd")
    return buffer.getvalue()
