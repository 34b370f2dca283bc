"""Rolling-window means, maxima and returns, evaluated only at the origins."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from math import gcd

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries

# A function that returns one value per slot of a bar series, each computed from that slot and earlier ones.
BarTransform = Callable[[BarSeries], Floats]


class RollingWindows:
    """Rolling windows over `bar_series`, each of which ends at and includes one of `indices`.

    If every window ends a multiple of `alignment` slots after the block start, values are first aggregated into cells
    of up to that many slots, and windows are combined from cells. A coarse stride then costs far less than a fine one.
    """

    def __init__(self, bar_series: BarSeries, indices: Ints, alignment: int = 1) -> None:
        self.bar_series = bar_series
        self.indices = indices
        self._alignment = alignment
        self._block_offset = bar_series.block_slots.start - bar_series.slots.start
        # Features with the same transform are adjacent, and caching every transform costs more than recomputing one.
        self._apply_transform = lru_cache(maxsize=2)(
            lambda transform: transform(bar_series).astype(np.float64, copy=False)
        )
        self._cumulative_totals: dict[tuple[BarTransform, int], tuple[Floats, Ints | None]] = {}
        self._means: dict[tuple[BarTransform, int], Floats] = {}
        self._sparse_tables: dict[tuple[BarTransform, int], list[Floats]] = {}

    @cached_property
    def slots(self) -> Ints:
        """The calendar slot of each index."""
        return self.indices + self.bar_series.slots.start

    def compute_log_return(self, window: int) -> Floats:
        """Return the log return over the last `window` slots."""
        return self.bar_series.compute_log_returns(self.indices - window, self.indices)

    def compute_mean(self, transform: BarTransform, window: int) -> Floats:
        """Return the mean of `transform` over the last `window` slots, or NaN if fewer than half have a value."""
        if (transform, window) not in self._means:
            self._means[transform, window] = self._compute_uncached_mean(transform, window)
        return self._means[transform, window].copy()

    def compute_max(self, transform: BarTransform, window: int) -> Floats:
        """Return the maximum of `transform` over the last `window` slots, ignoring NaN.

        It uses a sparse table: two runs of cells, each a power of two long, cover any window.
        """
        cell_size, start, stop = self._get_cell_ranges(window)
        if (transform, cell_size) not in self._sparse_tables:
            self._sparse_tables[transform, cell_size] = [
                np.fmax.reduce(self._reshape_to_cells(transform, cell_size).T.copy())
            ]
        sparse_table = self._sparse_tables[transform, cell_size]
        power = (window // cell_size).bit_length() - 1
        while len(sparse_table) <= power:
            half = 2 ** (len(sparse_table) - 1)
            sparse_table.append(np.fmax(sparse_table[-1][:-half], sparse_table[-1][half:]))
        maxima: Floats = np.fmax(sparse_table[power][start], sparse_table[power][stop - 2**power])
        return maxima

    def _compute_uncached_mean(self, transform: BarTransform, window: int) -> Floats:
        if window < max(self._alignment, 2):
            last_cells = (self.indices + 1) // self._alignment - 1
            total, missing = _sum_cells(self._reshape_to_cells(transform, self._alignment)[:, -window:])
            total = total.take(last_cells)
            missing = None if missing is None else missing.take(last_cells)
        else:
            cell_size, start, stop = self._get_cell_ranges(window)
            if (transform, cell_size) not in self._cumulative_totals:
                self._cumulative_totals[transform, cell_size] = self._accumulate_cells(
                    self._reshape_to_cells(transform, cell_size)
                )
            totals, cumulative_missing = self._cumulative_totals[transform, cell_size]
            total = totals.take(stop) - totals.take(start)
            missing = (
                None if cumulative_missing is None else cumulative_missing.take(stop) - cumulative_missing.take(start)
            )
        means = total / window
        if missing is not None and len(incomplete := np.flatnonzero(missing > 0)):
            means[incomplete] = total[incomplete] / np.where(
                2 * missing[incomplete] <= window, window - missing[incomplete], np.nan
            )
        return means

    def _get_cell_ranges(self, window: int) -> tuple[int, Ints, Ints]:
        """Return the cell size for `window`, and each window's start cell and exclusive stop cell."""
        cell_size = gcd(self._alignment, window)
        stop = (self.indices + 1) // cell_size
        return cell_size, stop - window // cell_size, stop

    def _reshape_to_cells(self, transform: BarTransform, cell_size: int) -> Floats:
        """Return `transform` with shape (cells, `cell_size`), aligned so that a cell begins at the block start."""
        values: Floats = self._apply_transform(transform)[self._block_offset % cell_size :]
        return values[: len(values) // cell_size * cell_size].reshape(-1, cell_size)

    def _accumulate_cells(self, cells: Floats) -> tuple[Floats, Ints | None]:
        """Return the exclusive prefix sums of both results of `_sum_cells(cells)`.

        Totals are zero at the block start, so window values are bit-identical for any warm-up length.
        """
        sums, missing = _sum_cells(cells)
        first_block_cell = self._block_offset // cells.shape[1]
        totals = np.zeros(len(sums) + 1)
        np.cumsum(sums[first_block_cell:], out=totals[first_block_cell + 1 :])
        totals[:first_block_cell] = -np.cumsum(sums[:first_block_cell][::-1])[::-1]
        return totals, None if missing is None else np.cumulative_sum(missing, include_initial=True)


def _sum_cells(cells: Floats) -> tuple[Floats, Ints | None]:
    """Return each cell's sum of finite values, and its count of missing values (None if no value is missing)."""
    sums = np.einsum("cs->c", cells) if cells.shape[1] > 1 else cells[:, 0].copy()
    if not len(incomplete := np.flatnonzero(~np.isfinite(sums))):
        return sums, None
    present = np.isfinite(cells[incomplete])
    missing = np.zeros(len(sums), np.int64)
    sums[incomplete] = np.einsum("cs->c", np.where(present, cells[incomplete], 0.0))
    missing[incomplete] = cells.shape[1] - present.sum(axis=1)
    return sums, missing
