"""Corporate actions: the adjustment factors of the bars, and the jumps that no action explains."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Flags, Floats, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.prices.jumps import (
    HISTORY_LENGTH,
    MIN_SPLIT_GAP,
    JumpEvidence,
    UnexplainedJump,
    compute_activity,
    find_possible_split,
)
from purgeline.warehouse.prices.neighbors import PreviousRow, shift_by_symbol
from purgeline.warehouse.store.layout import get_symbol_row_ranges
from purgeline.warehouse.store.records import FrozenRecord
from purgeline.warehouse.timestamps import DAY, format_timestamp


class CorporateAction(FrozenRecord):
    """A split or a dividend.

    `day` is the ex-date, in days since the Unix epoch. `split` is new shares per old share; `dividend` is per new
    share.
    """

    symbol: str
    day: int
    split: float | None
    dividend: float | None


class BarAdjuster:
    """Adjusts `bars`, which are sorted by symbol and time. `previous_rows` has each symbol's last earlier row.

    `bars` may have a `price_factor` and a `volume_factor` from their source rows, and `has_adjusted_close`.
    """

    def __init__(self, bars: pl.DataFrame, calendar: Calendar, previous_rows: Mapping[str, PreviousRow]) -> None:
        self.bars = bars
        self.calendar = calendar
        self.previous_rows = previous_rows
        self.runs = get_symbol_row_ranges(bars)
        self.open_times = to_epoch_microseconds(bars["ts"])
        previous_times = np.roll(self.open_times, 1)
        for symbol, run in self.runs.items():
            previous_times[run.start] = row.ts if (row := previous_rows.get(symbol)) else self.open_times[run.start]
        self.days = calendar.get_session_dates(calendar.get_slots(self.open_times))
        self.previous_days = calendar.get_session_dates(calendar.get_slots(previous_times))
        self.previous_closes = shift_by_symbol(
            bars["close"].to_numpy(), self.runs, {symbol: row.close for symbol, row in previous_rows.items()}
        )

    def apply_actions(self, actions: Sequence[CorporateAction]) -> tuple[pl.DataFrame, list[UnexplainedJump]]:
        """Return the bars with `price_factor`, `volume_factor` and `suspect`, and the jumps that `suspect` marks.

        Each of `actions` becomes a factor on the first bar that it affects.
        """
        bars = self.bars
        price_factors, volume_factors = (
            bars[name].to_numpy(writable=True) if name in bars.columns else np.ones(bars.height)
            for name in ("price_factor", "volume_factor")
        )
        is_declared_move = np.zeros(bars.height, dtype=np.bool_)
        for action in sorted(actions, key=lambda action: (action.day, action.split is None)):
            if (index := self.find_first_affected_index(action)) is not None:
                is_declared_move[index] |= action.split == 1
                volume_factors[index] /= action.split or 1
                price_factors[index] *= action.split or 1
                price_factors[index] *= _compute_dividend_factor(
                    action, self.previous_closes[index] / price_factors[index]
                )
        jumps = dict(self._iter_jumps(price_factors, is_declared_move))
        suspect = np.zeros(bars.height)
        suspect[list(jumps)] = 1
        bars = bars.drop("price_factor", "volume_factor", "has_adjusted_close", strict=False)
        adjusted = bars.with_columns(price_factor=price_factors, volume_factor=volume_factors, suspect=suspect)
        return adjusted, list(jumps.values())

    def find_first_affected_index(self, action: CorporateAction) -> int | None:
        """Return the index of the first bar from the ex-date of `action` on, if a bar before that date is known."""
        run = self.runs.get(action.symbol, range(0))
        index = run.start + int(np.searchsorted(self.days[run.start : run.stop], action.day))
        return index if index in run and self.previous_days[index] < action.day else None

    def _iter_jumps(self, price_factors: Floats, is_declared_move: Flags) -> Iterator[tuple[int, UnexplainedJump]]:
        """Yield the index and the description of each session's first bar that may follow an undeclared split."""
        first_indices = np.flatnonzero(self.days != self.previous_days)
        first_bars = self.bars[first_indices]
        # Some vendors carry the old price into the open of the first intraday bar.
        prices = first_bars.select(["open", "close"] if self.calendar.interval < DAY else ["open"]).to_numpy()
        gaps = np.log(prices * (price_factors / self.previous_closes)[first_indices, None])
        is_candidate = (np.abs(gaps) >= MIN_SPLIT_GAP).any(axis=1) & ~is_declared_move[first_indices]
        for position in np.flatnonzero(is_candidate).tolist():
            index = int(first_indices[position])
            bar = first_bars.row(position, named=True)
            history = first_bars[max(0, position - HISTORY_LENGTH) : position].filter(symbol=bar["symbol"])
            # A carried open makes the range as large as the jump, so the range is no evidence then.
            has_own_open = abs(gaps[position, 0]) >= MIN_SPLIT_GAP
            gap = float(gaps[position, 0 if has_own_open else -1])
            log_ranges, volumes, closes = self._get_history(bar["symbol"], history)
            evidence = JumpEvidence(
                gap=gap,
                log_range=float(np.log(bar["high"] / bar["low"])) if has_own_open else 0,
                median_range=float(np.median(log_ranges)) if len(log_ranges) else np.nan,
                activity=compute_activity(bar["volume"], min(prices[position]), volumes, closes),
                has_adjusted_close=bar.get("has_adjusted_close", False),
            )
            if split := find_possible_split(evidence):
                timestamp = self.open_times[index]
                yield (
                    index,
                    UnexplainedJump(symbol=bar["symbol"], ts=timestamp, day=self.days[index], move=gap, split=split),
                )

    def _get_history(self, symbol: str, first_bars: pl.DataFrame) -> Floats:
        """Return the log ranges, volumes and closes of `first_bars`, or of the previous row if there are none."""
        row = self.previous_rows.get(symbol)
        if first_bars.is_empty() and row and row.is_session:
            return np.array([[row.log_range], [row.volume], [row.close]])
        return first_bars.select((pl.col("high") / pl.col("low")).log(), "volume", "close").to_numpy().T


def _compute_dividend_factor(action: CorporateAction, price: float) -> float:
    if (dividend := action.dividend or 0) >= price:
        raise DataError(
            f"The dividend of {action.symbol} on {format_timestamp(action.day * DAY)[:10]} is {dividend:g}, and the "
            f"price before it {price:g}. Give dividends per share, in the currency of the prices."
        )
    return price / (price - dividend)
