"""Queries for the bars around an origin and for the rows of a source file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import polars as pl

from purgeline.assets.tracing.issued_forecasts import list_studies_with_forecasts
from purgeline.assets.tracing.trace_results import SourceRow
from purgeline.assets.tracing.traced_row import TracedRow
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.vendors import OHLCV_COLUMNS
from purgeline.warehouse.lineage.archived_lineage import read_archived_lineage
from purgeline.warehouse.lineage.dataset_snapshot import SOURCE_LOCATION_SCHEMA, add_file_hashes
from purgeline.warehouse.lineage.store_reader import StoreReader, read_parquet_rows
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.file_names import SOURCE_ROWS_TABLE

# Maps each asset that reads source files, other than the as-of tables, to the tables that hold their rows.
_SOURCE_TABLES = {"files": (SOURCE_ROWS_TABLE, "rejects"), "actions": ("actions",)}


def read_candles(traced_row: TracedRow, before: int, after: int) -> pl.DataFrame:
    """Return the bars in `before` slots up to the origin and `after` slots past it, each with its first source row."""
    outcome_snapshot = (
        traced_row.origin_labels.input_lineage.snapshot
        if traced_row.origin_labels
        else traced_row.input_lineage.snapshot
    )
    sides = (traced_row.input_lineage.snapshot, range(1 - before, 1)), (outcome_snapshot, range(1, after + 1))
    frames = [pl.DataFrame(schema={"ts": SOURCE_LOCATION_SCHEMA["ts"]} | dict.fromkeys(OHLCV_COLUMNS, pl.Float64()))]
    for snapshot, offsets in sides:
        span = traced_row.calendar.get_time_span(range(traced_row.slot + offsets.start, traced_row.slot + offsets.stop))
        if (bars := snapshot.read_bars([traced_row.symbol], *span)).height:
            rows = snapshot.read_source_rows([traced_row.symbol], *span).filter(pl.col("left_out").is_null())
            first_rows = rows.select("file", "sha256", "row", ts="bar").unique("ts", keep="first", maintain_order=True)
            frames.append(bars.select("ts", *OHLCV_COLUMNS).join(first_rows, "ts", "left", maintain_order="left"))
    return pl.concat(frames, how="diagonal")


def find_source_rows(
    store_reader: StoreReader, root: Path, dataset: str, file: str, rows: range, sha256: str | None
) -> list[SourceRow]:
    """Return `rows` of `file` from the store, or else from the archive of issued forecasts.

    `sha256` selects a version of the file. Raise `DataError` if none of the rows is stored.
    """
    first, last = (min(max(bound, 0), 2**62) for bound in (rows.start, rows.stop - 1))
    predicate = (pl.col("file") == file) & pl.col("row").is_between(first, last)
    for matches in chain(
        _iter_stored_rows(store_reader, dataset, file, sha256, predicate),
        _iter_archived_rows(root, dataset, file, sha256, predicate),
    ):
        if matches.height:
            return list(
                convert_to_source_rows(matches.rename({"reason": "left_out"}, strict=False).unique("row").sort("row"))
            )
    raise DataError(f"{dataset} has no stored row {(rows.start + rows.stop) // 2} for this version of {file}.")


def _iter_stored_rows(
    store_reader: StoreReader, dataset: str, file: str, sha256: str | None, predicate: pl.Expr
) -> Iterator[pl.DataFrame]:
    """Yield matching rows from the published blocks and from the blocks that the published bars were built from."""
    if f"{dataset}/bars" not in store_reader.store.list_published_keys():
        return
    as_of_tables = {name: (name,) for name in store_reader.list_as_of_tables(dataset)}
    for asset, tables in (_SOURCE_TABLES | as_of_tables).items():
        key = f"{dataset}/{asset}"
        for block in (
            *store_reader.get_blocks(key),
            *store_reader.get_input_blocks(store_reader.get_blocks(f"{dataset}/bars"), key),
        ):
            for source in block.sources:
                if source.file == file and sha256 in (None, source.sha256):
                    rows = pl.concat(
                        [store_reader.read_table([block], table, predicate) for table in tables], how="diagonal"
                    )
                    yield add_file_hashes(rows, {file: source.sha256})


def _iter_archived_rows(
    root: Path, dataset: str, file: str, sha256: str | None, predicate: pl.Expr
) -> Iterator[pl.DataFrame]:
    """Yield matching rows from each forecast batch, newest first. Chunks that batches share are read once."""
    seen: set[str] = set()
    for archive in (ServingArchive(root, study) for study in sorted(list_studies_with_forecasts(root)) if sha256):
        for archived in map(read_archived_lineage, reversed(archive.list_batch_directories())):
            if archived.dataset == dataset and archived.sources.get(file) == sha256:
                names = {name for table, names in archived.pieces.items() if table != "bars" for name in names} - seen
                seen |= names
                yield add_file_hashes(
                    read_parquet_rows(map(archive.get_segment_path, sorted(names)), predicate), archived.sources
                )


def convert_to_source_rows(rows: pl.DataFrame) -> Iterator[SourceRow]:
    """Yield `rows` as `SourceRow` records, omitting null and non-finite values."""
    float_columns = [name for name, dtype in rows.schema.items() if dtype.is_float()]
    for row in rows.with_columns(pl.when(pl.col(name).is_finite()).then(name) for name in float_columns).iter_rows(
        named=True
    ):
        values = {name: row[name] for name in float_columns if row[name] is not None}
        yield SourceRow.model_validate({"ts": None} | row | {"values": values})
