"""Storage of a file's rows in segments, so that each block of bars reads only the rows that it needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.prices.neighbors import PreviousRow, describe_row
from purgeline.warehouse.store.hashing import compute_frame_digest
from purgeline.warehouse.store.layout import (
    BlockLayout,
    compute_rows_digest,
    compute_symbol_indices,
    get_symbol_row_ranges,
)
from purgeline.warehouse.store.records import FrozenRecord

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_ROW_GROUP_SIZE = 20_000
# Compressing prices costs as much as parsing them. Delta encoding makes timestamps and row numbers tiny.
_PARQUET_OPTIONS = {
    "compression": "none",
    "column_encoding": dict.fromkeys(("ts", "row"), "DELTA_BINARY_PACKED"),
    "use_dictionary": ["symbol", "file"],
    "write_statistics": ["ts"],
    "store_schema": False,
}


class SymbolRange(FrozenRecord):
    """The open timestamps of a symbol's first and last row in a segment, and its last close price.

    The other fields are what the price rules of the neighboring blocks read.
    """

    first: int
    last: int
    close: float
    first_close: float | None = None
    penultimate_close: float | None = None
    last_row: PreviousRow | None = None


class StoredSegment(FrozenRecord):
    """A range of stored rows that belongs to one block of bars, sorted by symbol and time.

    `digest` hashes their values, and `numbering` their row numbers in the source file. `repeats` is true if a symbol
    has a duplicate timestamp.
    """

    group: str
    start: int
    end: int
    offset: int
    length: int
    symbols: dict[str, SymbolRange]
    repeats: bool
    digest: str
    numbering: str


def write_segments(batches: Iterable[pl.DataFrame], file: str, calendar: Calendar, path: Path) -> list[StoredSegment]:
    """Write the `batches` of source `file` to Parquet at `path`, and return their segments.

    Nothing is written if there are no rows. A row group ends at a segment boundary, and small segments share one.
    """
    import pyarrow.parquet as pq

    segments: list[StoredSegment] = []
    writer = None
    offset = 0
    with ExitStack() as stack:
        for batch in batches:
            pending: list[pl.DataFrame] = []
            end = offset + batch.height
            for rows, group, span in _split_by_block(batch, calendar):
                segments.append(_describe_segment(rows, group, span, offset))
                pending.append(rows)
                offset += rows.height
                if offset == end or sum(map(len, pending)) >= _MIN_ROW_GROUP_SIZE:
                    table = _to_arrow_table(pending, file)
                    writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, **_PARQUET_OPTIONS))
                    writer.write_table(table)
                    pending = []
    return segments


def _to_arrow_table(segments: Sequence[pl.DataFrame], file: str) -> pa.Table:
    """Concatenate `segments`, with the text columns dictionary-encoded as Parquet stores them."""
    import pyarrow as pa

    runs = [(symbol, len(run)) for rows in segments for symbol, run in get_symbol_row_ranges(rows).items()]
    names, codes = np.unique([symbol for symbol, _ in runs], return_inverse=True)
    codes = np.repeat(codes, [length for _, length in runs]).astype(np.int32)
    table = pl.concat(segments).drop("symbol").to_arrow()
    table = table.add_column(0, "symbol", pa.DictionaryArray.from_arrays(codes, names.tolist()))
    return table.append_column("file", pa.DictionaryArray.from_arrays(np.zeros_like(codes), [file]))


def _split_by_block(rows: pl.DataFrame, calendar: Calendar) -> Iterator[tuple[pl.DataFrame, str, tuple[int, int]]]:
    """Yield the `rows` of each block, with the block's symbol group and time span."""
    layout = BlockLayout(calendar.interval)
    runs = get_symbol_row_ranges(rows)
    opens = calendar.get_open_times(calendar.get_slots(to_epoch_microseconds(rows["ts"])))
    spans = layout.get_block_spans(int(opens.min()), int(opens.max()))
    groups, group = np.unique([layout.get_symbol_group(symbol) for symbol in runs], return_inverse=True)
    block_indices = np.repeat(group, [len(run) for run in runs.values()]) * len(spans) + np.searchsorted(
        [end for _, end in spans], opens, "right"
    )
    if (np.diff(block_indices) < 0).any():
        order = np.argsort(block_indices, kind="stable")
        rows = rows[order]
        block_indices = block_indices[order]
    for first, stop in pairwise([0, *(np.flatnonzero(np.diff(block_indices)) + 1), len(block_indices)]):
        yield (
            rows[first:stop],
            str(groups[block_indices[first] // len(spans)]),
            spans[block_indices[first] % len(spans)],
        )


def _describe_segment(rows: pl.DataFrame, group: str, span: tuple[int, int], offset: int) -> StoredSegment:
    opens = to_epoch_microseconds(rows["ts"])
    closes = rows["close"]
    symbol_ranges = {
        symbol: SymbolRange(
            first=opens[run[0]],
            last=opens[run[-1]],
            close=closes[run[-1]],
            first_close=closes[run[0]],
            penultimate_close=closes[run[-2]] if len(run) > 1 else None,
            last_row=describe_row(rows, run[-1], int(opens[run[-1]])),
        )
        for symbol, run in get_symbol_row_ranges(rows).items()
    }
    return StoredSegment(
        group=group,
        start=span[0],
        end=span[1],
        offset=offset,
        length=rows.height,
        symbols=symbol_ranges,
        repeats=bool(((np.diff(opens) == 0) & (np.diff(compute_symbol_indices(rows)) == 0)).any()),
        digest=compute_rows_digest(rows.drop("row")),
        numbering=compute_frame_digest(rows.select("row")),
    )
