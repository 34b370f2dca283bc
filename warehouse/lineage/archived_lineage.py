"""The lineage that is archived with each forecast batch, so that it stays traceable after the bars change."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import polars as pl
from pydantic import JsonValue

from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.step_records import AdjustmentFactor
from purgeline.warehouse.lineage.dataset_snapshot import (
    SOURCE_LOCATION_SCHEMA,
    DatasetSnapshot,
    add_file_hashes,
)
from purgeline.warehouse.lineage.input_lineage import InputLineage
from purgeline.warehouse.lineage.store_reader import read_parquet_rows
from purgeline.warehouse.lineage.table_metadata import TableMetadata
from purgeline.warehouse.store.records import FrozenRecord

LINEAGE_FILE = "lineage.json.gz"
# The feature rows that a forecast batch read. Arrow IPC, because every Parquet file is exposed as a table.
FEATURES_FILE = "features.arrow"
_CHUNK_SIZES = (4096, 512, 64, 8)


class ArchivedLineage(FrozenRecord):
    """The contents of `lineage.json.gz`.

    `pieces` maps `bars`, `rows`, `actions` and each as-of table to the names of the shared chunk files that hold them.
    `sources` maps each source file to its hash. Chunks omit the hash, so that appending a line to a file changes no
    chunk.
    """

    format: Literal[1] = 1
    dataset: str
    reading: JsonValue
    meanings: dict[str, TableMetadata]
    pinned: dict[str, dict[str, JsonValue]]
    market: tuple[str, ...]
    factors: tuple[AdjustmentFactor, ...]
    sources: dict[str, str]
    pieces: dict[str, tuple[str, ...]]

    def to_gzip_bytes(self) -> bytes:
        """Serialize to gzip-compressed JSON, with a fixed timestamp so that the bytes are reproducible."""
        return gzip.compress(self.model_dump_json().encode(), mtime=0)


def read_archived_lineage(directory: Path) -> ArchivedLineage:
    """Read the lineage file in a forecast batch's `directory`. Raise `DataError` if it is missing or invalid."""
    try:
        return ArchivedLineage.model_validate_json(gzip.decompress((directory / LINEAGE_FILE).read_bytes()))
    except (OSError, EOFError, ValueError) as error:
        raise DataError(
            f"{directory / LINEAGE_FILE} is missing, corrupt, or from a newer Purgeline. Restore it, or upgrade."
        ) from error


def read_archived_input_lineage(directory: Path, get_chunk_path: Callable[[str], Path]) -> InputLineage:
    """Return the input lineage of the forecast batch in `directory`. `get_chunk_path` resolves a chunk's name."""
    archived = read_archived_lineage(directory)
    return InputLineage(
        ArchivedDatasetSnapshot(archived, get_chunk_path), archived.meanings, archived.pinned, archived.market
    )


def split_into_aligned_chunks(slots: range) -> Iterator[range]:
    """Yield ranges that cover `slots`.

    Each range starts at a multiple of its size, so consecutive forecast batches share nearly all of their chunks.
    """
    start = slots.start - slots.start % _CHUNK_SIZES[-1]
    while start < slots.stop:
        size = next(
            (candidate for candidate in _CHUNK_SIZES if not start % candidate and start + candidate <= slots.stop),
            slots.stop - start,
        )
        yield range(start, start + size)
        start += size


class ArchivedDatasetSnapshot(DatasetSnapshot):
    """A snapshot backed by the chunk files of an archived forecast batch."""

    def __init__(self, archived: ArchivedLineage, get_chunk_path: Callable[[str], Path]) -> None:
        self.name = archived.dataset
        self._archived = archived
        self._get_chunk_path = get_chunk_path

    @property
    def reader_settings(self) -> JsonValue:
        return self._archived.reading

    def read_bars(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        return self._read_table("bars", symbols, is_in_time_range("ts", start, end)).sort("symbol", "ts")

    def read_source_rows(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        rows = self._read_table("rows", symbols, is_in_time_range("ts", start, end))
        return pl.concat([SOURCE_LOCATION_SCHEMA.to_frame(), rows], how="diagonal").sort("symbol", "ts", "file", "row")

    def read_as_of_rows(self, table: str, symbol: str, start: int, end: int) -> pl.DataFrame:
        return self._read_table(table, [symbol], is_in_time_range("ts", start, end))

    def read_corporate_actions(self, symbol: str) -> pl.DataFrame:
        return self._read_table("actions", [symbol])

    def get_adjustment_factors(self, symbol: str) -> list[AdjustmentFactor]:
        return [factor for factor in self._archived.factors if factor[0] == symbol]

    def _read_table(self, table: str, symbols: Sequence[str], *predicates: pl.Expr) -> pl.DataFrame:
        """Read the rows of `symbols` from `table`, deduplicated because the windows of two symbols may overlap."""
        paths = [self._get_chunk_path(name) for name in self._archived.pieces.get(table, ())]
        if missing_paths := [path for path in paths if not path.exists()]:
            raise DataError(f"{missing_paths[0]} is missing, and holds rows that this forecast read. Restore it.")
        rows = read_parquet_rows(paths, pl.col("symbol").is_in(list(symbols)), *predicates).unique(maintain_order=True)
        return add_file_hashes(rows, self._archived.sources)
