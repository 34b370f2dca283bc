"""The strict one-to-one join of a study's tables on symbol and origin, which preserves row order and count."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.threads import map_in_threads
from purgeline.warehouse.timestamps import SECOND

ORIGIN_KEYS = ["symbol", "origin"]


def align_to_origins(origins: pl.DataFrame, table: pl.LazyFrame) -> pl.DataFrame:
    """Return the non-key columns of `table` for exactly `origins`, in their order.

    Raises `DataError` unless each origin matches one row.
    """
    rows = table.collect()
    origin_index = _OriginIndex(origins)
    order = np.empty(origins.height, np.int64)
    row_indices, origin_positions = origin_index.match_rows(rows)
    origin_index.require_one_match_each([origin_positions])
    order[origin_positions] = row_indices
    return rows.drop(ORIGIN_KEYS)[order]


def fill_aligned(
    values: Floats,
    origins: pl.DataFrame,
    parts: Iterable[pl.LazyFrame],
    read: Callable[[pl.LazyFrame], pl.DataFrame],
) -> None:
    """Fill `values`, of shape (origins, columns), as `align_to_origins` would, with NaN for null.

    Each of `parts` is collected separately with `read`, so the whole table is never in memory.
    """
    origin_index = _OriginIndex(origins)

    def copy_part(part: pl.LazyFrame) -> Ints:
        row_indices, origin_positions = origin_index.match_rows(rows := read(part))
        values[origin_positions] = rows.drop(ORIGIN_KEYS)[row_indices].to_numpy(order="c")
        return origin_positions

    origin_index.require_one_match_each(map_in_threads(copy_part, parts))


class _OriginIndex:
    """A sorted index of the requested origins."""

    def __init__(self, origins: pl.DataFrame) -> None:
        self.codes = {symbol: code for code, symbol in enumerate(dict.fromkeys(get_symbol_runs(origins)["value"]))}
        keys = _encode_keys(origins, self.codes)
        self.order = np.argsort(keys, kind="stable")
        self.keys = np.append(keys[self.order], np.iinfo(np.int64).max)

    def match_rows(self, rows: pl.DataFrame) -> tuple[Ints, Ints]:
        """Return the indices of the `rows` that match an origin, and the position of each among the origins."""
        keys = _encode_keys(rows, self.codes)
        insertion_points = np.searchsorted(self.keys, keys)
        row_indices = np.flatnonzero(self.keys[insertion_points] == keys)
        return row_indices, self.order[insertion_points[row_indices]]

    def require_one_match_each(self, matched: Iterable[Ints]) -> None:
        is_matched = np.zeros(len(self.order), np.bool_)
        row_count = 0
        for origin_positions in matched:
            is_matched[origin_positions] = True
            row_count += len(origin_positions)
        if row_count != len(is_matched) or not is_matched.all():
            raise DataError(
                f"A join of {len(is_matched):,} origins gave {row_count:,} rows, for {is_matched.sum():,} of them: "
                "the tables are not aligned."
            )


def get_symbol_runs(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the run-length encoding of the `symbol` column of `rows`, as columns `len` and `value`."""
    return rows["symbol"].rle().struct.unnest()


def _encode_keys(rows: pl.DataFrame, codes: Mapping[str, int]) -> Ints:
    """Return one integer key per symbol and origin. Symbols occur in long runs, so `codes` is read once per run."""
    runs = get_symbol_runs(rows)
    symbols = np.array([codes.get(symbol, len(codes)) for symbol in runs["value"]], np.int64)
    return np.repeat(symbols << 40, runs["len"].to_numpy()) + to_epoch_microseconds(rows["origin"]) // SECOND
