"""One symbol's bars as arrays aligned to calendar slots: the input of features, labels and embeddings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Flags, Floats, Ints, is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar

_COLUMNS_BY_FACTOR = {"price_factor": ("open", "high", "low", "close"), "volume_factor": ("volume", "taker_buy_volume")}
ADJUSTMENT_FACTORS = tuple(_COLUMNS_BY_FACTOR)


@dataclass(frozen=True)
class BarSeries:
    """Arrays with one value for each slot in `slots`. A missing bar is NaN, never skipped or filled.

    Prices and volumes are forward-adjusted for splits and dividends, so a later action changes no earlier value.
    `block_slots` are the slots of the block being computed; the others are its warm-up or its labels' look-ahead.
    `as_of_tables` holds the symbol's rows of each as-of table that became available (`ts`) from the first open to the
    last close. It omits a table that has no block for the symbol.
    """

    symbol: str
    calendar: Calendar
    slots: range
    block_slots: range
    columns: Mapping[str, Floats]
    as_of_tables: Mapping[str, pl.DataFrame] = field(default_factory=dict, repr=False)

    def __getitem__(self, column: str) -> Floats:
        return self.columns[column]

    def __len__(self) -> int:
        return len(self.slots)

    def get_origin_indices(self, stride: int) -> Ints:
        """Return the indices of the block's non-missing bars that close on the `stride` grid: its forecast origins."""
        indices = self.calendar.select_stride_slots(self.block_slots, stride) - self.slots.start
        return indices[~np.isnan(self["close"][indices])]

    def get_close_times(self, indices: Ints) -> Ints:
        """Return the close timestamps of the bars at `indices`."""
        return self.calendar.get_close_times(indices + self.slots.start)

    def get_values_as_of(self, table: str, column: str, indices: Ints, max_age: int) -> Floats:
        """Return `column` of the last row of the as-of `table` that is available at the close of each of `indices`.

        The value is NaN if there is no such row, or if it is at least `max_age` microseconds old.
        """
        rows = self.as_of_tables.get(table)
        if rows is None or rows.is_empty():
            return np.full(len(indices), np.nan)
        origins = self.get_close_times(indices)
        available_times = to_epoch_microseconds(rows["ts"])
        row_indices = np.searchsorted(available_times, origins, side="right") - 1
        is_valid = (row_indices >= 0) & (origins - available_times[row_indices] < max_age)
        return np.where(is_valid, rows[column].to_numpy()[row_indices], np.nan)

    @cached_property
    def log_close(self) -> Floats:
        return np.log(self["close"])

    def compute_log_returns(self, start: Ints, end: Ints) -> Floats:
        """Return the close-to-close log returns from indices `start` to `end`, with NaN across a suspected split."""
        log_returns = self.log_close[end] - self.log_close[start]
        return (
            log_returns
            if self._suspect_counts is None
            else np.where(self.has_suspected_split(start, end), np.nan, log_returns)
        )

    def has_suspected_split(self, start: Ints, end: Ints) -> Flags:
        """Return whether a suspected undeclared split lies between the closes at indices `start` and `end`."""
        return (
            np.zeros(len(end), np.bool_)
            if self._suspect_counts is None
            else np.not_equal(self._suspect_counts[end], self._suspect_counts[start])
        )

    @cached_property
    def returns(self) -> Floats:
        """The log return of each bar from the close of the previous slot."""
        returns = np.diff(self.log_close, prepend=np.nan)
        return returns if self._suspect_counts is None else np.where(self["suspect"] == 1, np.nan, returns)

    @cached_property
    def _suspect_counts(self) -> Ints | None:
        """The cumulative count of suspected splits at each index, or None if there are none."""
        is_suspect = self.columns.get("suspect", np.empty(0)) == 1
        return np.cumsum(is_suspect) if is_suspect.any() else None


def iter_bar_series(
    bars: pl.DataFrame,
    calendar: Calendar,
    slots: range,
    block_slots: range,
    as_of_tables: Mapping[str, pl.DataFrame] | None = None,
) -> Iterator[BarSeries]:
    """Yield a `BarSeries` over `slots` for each symbol in `bars`, sorted by symbol."""
    start, end = calendar.get_time_span(slots)
    for symbol, rows in _partition_by_symbol(apply_adjustment_factors(bars.filter(is_in_time_range("ts", start, end)))):
        indices = calendar.get_slots(to_epoch_microseconds(rows["ts"])) - slots.start
        is_present = np.zeros(len(slots), np.bool_)
        is_present[indices] = True
        columns = {name: _align_to_slots(rows[name].to_numpy(), is_present) for name in rows.columns if name != "ts"}
        symbol_tables = {
            name: table.filter(pl.col("symbol") == symbol, is_in_time_range("ts", start, end + 1))
            for name, table in (as_of_tables or {}).items()
        }
        yield BarSeries(symbol, calendar, slots, block_slots, columns, symbol_tables)


def _align_to_slots(values: Floats, is_present: Flags) -> Floats:
    """Scatter the time-ordered `values` into the slots where `is_present` is true, with NaN elsewhere."""
    if len(values) == len(is_present):
        return values
    aligned = np.full(len(is_present), np.nan)
    aligned[is_present] = values
    return aligned


def _partition_by_symbol(bars: pl.DataFrame) -> list[tuple[str, pl.DataFrame]]:
    """Split `bars` by symbol. A single symbol is the usual case and skips partitioning, which copies every column."""
    if bars.height and (bars["symbol"] == bars[0, "symbol"]).all():
        return [(bars[0, "symbol"], bars.drop("symbol"))]
    parts = bars.partition_by("symbol", as_dict=True, include_key=False)
    return [(str(symbol), parts[symbol,]) for (symbol,) in sorted(parts)]


def apply_adjustment_factors(
    bars: pl.DataFrame, prior_factors: Mapping[str, Sequence[float]] | None = None
) -> pl.DataFrame:
    """Forward-adjust `bars` and drop the factor columns, so that no bar is adjusted twice.

    `prior_factors` gives each symbol's cumulative ADJUSTMENT_FACTORS before `bars`. Price ratios do not need them, but
    price levels do.
    """
    for factor_index, factor in enumerate(ADJUSTMENT_FACTORS):
        if factor in bars.columns:
            prior_by_symbol = {symbol: factors[factor_index] for symbol, factors in (prior_factors or {}).items()}
            initial_factor = pl.when(pl.col("symbol").is_first_distinct()).then(
                pl.col("symbol").replace_strict(prior_by_symbol, default=1.0, return_dtype=pl.Float64)
            )
            scale = (pl.col(factor) * initial_factor.otherwise(1.0)).cum_prod().over("symbol")
            names = [name for name in _COLUMNS_BY_FACTOR[factor] if name in bars.columns]
            if prior_by_symbol or (bars[factor] != 1).any():
                bars = bars.with_columns(pl.col(names) * scale)
            bars = bars.drop(factor)
    return bars
