"""Partitioning of a dataset into blocks, each of which covers one calendar span of one symbol group."""

from dataclasses import dataclass
from itertools import pairwise
from zlib import crc32

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Ints, is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE, get_month_index, get_month_start, to_datetime


@dataclass(frozen=True)
class BlockLayout:
    """The block partitioning for a bar `interval`, in microseconds.

    It depends only on `interval`, so adding a symbol or a date never moves existing rows to another block.
    """

    interval: int

    @property
    def months_per_block(self) -> int:
        return 3 if self.interval < 5 * MINUTE else 12

    def get_symbol_group(self, symbol: str) -> str:
        """Return the name of the group whose blocks hold `symbol`."""
        if self.interval < HOUR:
            return symbol
        return "all" if self.interval >= DAY else f"group{crc32(symbol.encode()) % 4}"

    def get_block_spans(self, first: int, last: int) -> list[tuple[int, int]]:
        """Return the half-open block spans that cover the timestamps from `first` to `last`, in microseconds."""
        starts = range(
            get_month_index(first) // self.months_per_block * self.months_per_block,
            get_month_index(last) + 1,
            self.months_per_block,
        )
        return [(get_month_start(month), get_month_start(month + self.months_per_block)) for month in starts]


def format_block_name(group: str, start: int) -> str:
    return f"{group}/{to_datetime(start):%Y-%m}"


def get_symbol_row_ranges(rows: pl.DataFrame) -> dict[str, range]:
    """Return each symbol's range of row indices in `rows`, which must be sorted by symbol."""
    symbols = rows["symbol"]
    if rows.height and symbols[0] == symbols[-1]:
        return {symbols[0]: range(rows.height)}
    starts = symbols.ne_missing(symbols.shift()).arg_true().to_list()
    return {symbols[start]: range(start, stop) for start, stop in pairwise([*starts, rows.height])}


def compute_symbol_indices(rows: pl.DataFrame) -> Ints:
    """Return the index of each row's symbol. `rows` must be sorted by symbol."""
    lengths = [len(row_range) for row_range in get_symbol_row_ranges(rows).values()]
    return np.repeat(np.arange(len(lengths)), lengths)


def compute_rows_digest(rows: pl.DataFrame) -> str:
    """Return a digest of `rows`, which must be sorted by symbol.

    Symbols are hashed once per row range, because hashing the string in every row costs more than all numeric columns.
    """
    if "symbol" not in rows.columns:
        return compute_frame_digest(rows)
    return compute_digest(
        {symbol: row_range.start for symbol, row_range in get_symbol_row_ranges(rows).items()},
        compute_frame_digest(rows.drop("symbol")),
    )


def compute_month_digests(rows: pl.DataFrame) -> dict[str, str]:
    """Return a digest of `rows` per month of `ts`, so that a child's fingerprint covers only the months it reads."""
    if rows.is_empty():
        return {}
    open_times = to_epoch_microseconds(rows["ts"])
    months = range(get_month_index(int(open_times.min())), get_month_index(int(open_times.max())) + 1)
    if len(months) == 1:
        return {str(months[0]): compute_rows_digest(rows)}
    if (np.diff(open_times) >= 0).all():
        boundaries = np.searchsorted(open_times, [get_month_start(month) for month in (*months, months.stop)])
        rows_by_month = {
            month: rows[start:stop] for month, (start, stop) in zip(months, pairwise(boundaries), strict=True)
        }
    else:
        rows_by_month = {
            month: rows.filter(is_in_time_range("ts", get_month_start(month), get_month_start(month + 1)))
            for month in months
        }
    return {
        str(month): compute_rows_digest(month_rows) for month, month_rows in rows_by_month.items() if month_rows.height
    }
