"""The dataset rows and source file rows in the slots that a study row reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import TIME, is_in_time_range
from purgeline.warehouse.lineage.dataset_snapshot import DatasetSnapshot
from purgeline.warehouse.lineage.lookback import Lookback
from purgeline.warehouse.timestamps import DAY, to_microseconds


@dataclass(frozen=True)
class DatasetExtract:
    """All dataset rows that the study rows of one symbol read.

    `slot` is the slot of the first origin. The extract starts `lookback` before it and ends at `stop_slot` (exclusive).
    `market_symbols` are the symbols that cross-asset features read.
    """

    snapshot: DatasetSnapshot
    symbol: str
    slot: int
    stop_slot: int
    lookback: Lookback
    market_symbols: Sequence[str] = ()

    @cached_property
    def slots(self) -> range:
        """The slots read for `symbol`, extended because a delayed column takes its value from an earlier row."""
        calendar = self.snapshot.dataset.trading_calendar
        first_slot = self.slot + 1 - self.lookback.bars
        if self.lookback.extra_columns and (
            max_delay := max(map(to_microseconds, self.snapshot.dataset.keep_columns.values()), default=0)
        ):
            known_by = calendar.get_close_times(np.array([self.slot + 1 - self.lookback.extra_columns])) - max_delay
            first_slot = min(first_slot, int(calendar.get_slots(known_by)[0]) - 1)
        return range(first_slot, self.stop_slot)

    @cached_property
    def slot_ranges(self) -> list[tuple[list[str], range]]:
        """(symbols, slots) pairs: one for `symbol`, then one for the other market symbols if they are read."""
        ranges = [([self.symbol], self.slots)]
        if self.lookback.market and (
            other_symbols := [symbol for symbol in self.market_symbols if symbol != self.symbol]
        ):
            ranges.append((other_symbols, range(self.slot + 1 - self.lookback.market, self.stop_slot)))
        return ranges

    @cached_property
    def windows(self) -> list[tuple[list[str], range]]:
        """`slot_ranges`, then a one-slot range for each of `dividend_close_slots` that precedes `slots`."""
        earlier_slots = (slot for slot in self.dividend_close_slots if slot < self.slots.start)
        return [*self.slot_ranges, *(([self.symbol], range(slot, slot + 1)) for slot in earlier_slots)]

    @cached_property
    def dividend_close_slots(self) -> list[int]:
        """The slot before each dividend, if price levels are read.

        The close of that slot determines the adjustment factor, and therefore every later price level.
        """
        factors = self.snapshot.get_adjustment_factors(self.symbol) if self.lookback.reads_levels else ()
        dividend_times = np.array(
            [open_time for _, open_time, price, volume in factors if not np.isclose(price * volume, 1)], np.int64
        )
        return [int(slot) - 1 for slot in self.snapshot.dataset.trading_calendar.get_slots(dividend_times)]

    @cached_property
    def source_rows(self) -> list[pl.DataFrame]:
        """The source rows of each of `windows`."""
        return [self.snapshot.read_source_rows(symbols, *self.get_time_span(slots)) for symbols, slots in self.windows]

    @cached_property
    def bars(self) -> pl.DataFrame:
        """The bars of `symbol` in `slots`."""
        return self.snapshot.read_bars([self.symbol], *self.get_time_span(self.slots))

    @cached_property
    def as_of_tables(self) -> dict[str, pl.DataFrame]:
        """The rows of each as-of table that became available from the start of its lookback to the last close."""
        calendar = self.snapshot.dataset.trading_calendar
        last_close = int(calendar.get_close_times(np.array([self.stop_slot - 1]))[0])
        tables = {}
        for name, lookback in self.lookback.as_of_tables.items():
            start, _ = self.get_time_span(range(self.slot + 1 - lookback, self.stop_slot))
            tables[name] = self.snapshot.read_as_of_rows(name, self.symbol, start, last_close + 1)
        return tables

    @cached_property
    def actions(self) -> pl.DataFrame:
        """The corporate actions that first affect a bar in `slot_ranges`, with the ex-date as `ts`.

        If price levels are read, all earlier actions of `symbol` are included.
        """
        frames = []
        calendar = self.snapshot.dataset.trading_calendar
        for symbols, slots in self.slot_ranges:
            first_day, last_day = calendar.get_session_dates(np.array([slots.start, slots.stop - 1]))
            for symbol in symbols:
                if (rows := self.snapshot.read_corporate_actions(symbol)).height:
                    start_day = -(2**31) if self.lookback.reads_levels and symbol == self.symbol else first_day + 1
                    rows = rows.filter(pl.col("date").to_physical().is_between(start_day, last_day))
                    frames.append(rows.with_columns(ts=(pl.col("date").to_physical().cast(pl.Int64) * DAY).cast(TIME)))
        return pl.concat(frames) if frames else pl.DataFrame()

    def get_time_span(self, slots: range) -> tuple[int, int]:
        """Return the start and the exclusive end of `slots`, in microseconds."""
        return self.snapshot.dataset.trading_calendar.get_time_span(slots)

    def get_symbol_bars(self, slots: range) -> pl.DataFrame:
        """Return the bars of `symbol` in `slots`."""
        return self.bars.filter(is_in_time_range("ts", *self.get_time_span(slots))) if self.bars.width else self.bars
