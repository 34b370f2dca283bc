"""Perturbed copies of one symbol's data: truncated at an origin, with random future bars, or with less history."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import TIME, Floats, Ints, to_epoch_microseconds, to_time_column
from purgeline.warehouse.bar_series import BarSeries, iter_bar_series
from purgeline.warehouse.calendars.calendar import Calendar

_FUTURE_BAR_COUNT = 40
_PRICE_COLUMNS = ("open", "high", "low", "close")


@dataclass(frozen=True)
class InputPerturbations:
    """A factory of perturbed bar series. Each is rebuilt from the tables, so the audit covers that step too.

    `first_slot` is the first slot of the audited block's bar series.
    """

    bars: pl.DataFrame
    as_of_tables: Mapping[str, pl.DataFrame]
    calendar: Calendar
    warm_up: int
    first_slot: int

    @cached_property
    def _slots(self) -> Ints:
        return self.calendar.get_slots(to_epoch_microseconds(self.bars["ts"]))

    def truncate_to_lookback(self, slot: int, lookback: int) -> BarSeries:
        """Return a series with only the `lookback` bars up to `slot`, and the as-of rows of that span."""
        return self._build_bar_series(
            self._slice_bars(slot + 1 - lookback, slot + 1),
            self._slice_as_of_tables(slot, lookback),
            slot,
            max(lookback, self.warm_up),
            0,
        )

    def randomize_future(self, slot: int, rng: np.random.Generator) -> BarSeries:
        """Return the true history up to `slot`, followed by gap-free random bars and as-of rows from `rng`."""
        history = self._slice_bars(slot + 1 - self.warm_up, slot + 1)
        open_times = self.calendar.get_open_times(np.arange(slot + 1, slot + 1 + _FUTURE_BAR_COUNT))
        random_columns = generate_random_bars(history.drop("symbol", "ts").row(-1, named=True), _FUTURE_BAR_COUNT, rng)
        future = pl.DataFrame({"symbol": history[0, "symbol"], "ts": to_time_column(open_times)} | random_columns).cast(
            history.schema
        )
        as_of_tables = {
            name: _append_random_rows(rows, future)
            for name, rows in self._slice_as_of_tables(slot, self.warm_up).items()
        }
        return self._build_bar_series(pl.concat([history, future]), as_of_tables, slot, self.warm_up, _FUTURE_BAR_COUNT)

    def _slice_bars(self, first_slot: int, stop_slot: int) -> pl.DataFrame:
        start, end = np.searchsorted(self._slots, [first_slot, stop_slot])
        return self.bars[start:end]

    def _slice_as_of_tables(self, slot: int, lookback: int) -> dict[str, pl.DataFrame]:
        """Return the rows that became available from the open of the first of `lookback` bars to `slot`'s close."""
        first_open = int(self.calendar.get_open_times(np.array([slot + 1 - lookback]))[0])
        last_close = int(self.calendar.get_close_times(np.array([slot]))[0])
        sliced_tables = {}
        for name, rows in self.as_of_tables.items():
            start, end = np.searchsorted(to_epoch_microseconds(rows["ts"]), [first_open, last_close + 1])
            sliced_tables[name] = rows[start:end]
        return sliced_tables

    def _build_bar_series(
        self,
        bars: pl.DataFrame,
        as_of_tables: Mapping[str, pl.DataFrame],
        slot: int,
        slots_before: int,
        slots_after: int,
    ) -> BarSeries:
        slots = range(slot - slots_before, slot + 1 + slots_after)
        return next(iter_bar_series(bars, self.calendar, slots, range(slot, slot + 1), as_of_tables))


def generate_random_bars(last_bar: Mapping[str, float], bar_count: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Return `bar_count` random values for each column of `last_bar`, on its scale but far from its values."""
    level = last_bar["close"] * np.exp(rng.normal(0, 0.5, bar_count))
    columns = {name: rng.uniform(1, 5, bar_count) * (abs(value or 0) + 1) for name, value in last_bar.items()}
    return columns | dict(zip(_PRICE_COLUMNS, (level * 1.05, level * 1.2, level * 0.8, level), strict=True))


def _append_random_rows(rows: pl.DataFrame, future_bars: pl.DataFrame) -> pl.DataFrame:
    """Append to the as-of `rows` one row that becomes available just after each of the random `future_bars` opens.

    Its float columns are random, and its other value columns are null.
    """
    random_values = pl.col("close") / pl.col("close").sum()
    future_rows = future_bars.select(
        "symbol",
        (pl.col("ts").to_physical() + 1).cast(TIME),
        *(random_values.cast(dtype).alias(name) for name, dtype in rows.schema.items() if dtype.is_float()),
    )
    return pl.concat([rows, future_rows], how="diagonal")
