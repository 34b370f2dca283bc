"""Detection of symbols whose timestamps are shifted against the other symbols'.

Correlated symbols move in the same bar. If they move together only at a lag, one symbol's past is the other's future.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.timestamps import format_duration

_MAX_WINDOW_SLOTS = 4096
_MIN_WINDOW_SLOTS = 250
_DAYS_PER_WINDOW = 30
_MIN_LAG_RANGE = 5
_MIN_CORRELATION = 0.25
_MIN_Z_SCORE = 7
# An illiquid symbol reacts late, but much of its reaction is still in the same bar.
_MAX_UNLAGGED_RATIO = 1 / 3
_MAX_LISTED_SYMBOLS = 3


@dataclass(frozen=True)
class SymbolShift:
    """Evidence that the timestamps of `symbols` are `lag` bars later than those of `reference_symbols`."""

    symbols: tuple[str, ...]
    reference_symbols: tuple[str, ...]
    lag: int
    lagged_correlation: float
    unlagged_correlation: float
    bar_count: int

    def format_message(self, period: str, interval: int, convention: str) -> str:
        """Return the evidence in `period`, and the remedy given the bar `interval` and the declared `convention`."""
        names = _format_symbols(self.symbols)
        offset = format_duration(abs(self.lag) * interval)
        if self.lag == (1 if convention == "open" else -1):
            cause = f"They appear to mark each bar's {'close' if convention == 'open' else 'open'}, but "
            cause += f"`stamp: {convention}` applies"
        else:
            cause = "`timezone:` and `stamp:` apply"
        return (
            f"The timestamps of {names} appear {offset} {'late' if self.lag > 0 else 'early'} relative to "
            f"{_format_symbols(self.reference_symbols)}: {period}, their returns have a correlation of "
            f"{self.lagged_correlation:.2f} at that lag and {self.unlagged_correlation:.2f} in the same bar "
            f"({self.bar_count:,} bars), so one reveals the other's future. {cause} to every file of a dataset. "
            f"Move the timestamps of {names} {offset} {'earlier' if self.lag > 0 else 'later'}, or read them as a "
            "separate dataset. If the timestamps are correct, set `check_stamps: false`."
        )


def select_comparison_windows(slots: range, slots_per_day: int) -> list[range]:
    """Divide `slots` into periods of about a month, or a year of daily bars, and return the last slots of each."""
    period_count = max(1, len(slots) // max(_DAYS_PER_WINDOW * slots_per_day, _MIN_WINDOW_SLOTS))
    periods = (
        slots[index * len(slots) // period_count : (index + 1) * len(slots) // period_count]
        for index in range(period_count)
    )
    return [period[-_MAX_WINDOW_SLOTS:] for period in periods]


def detect_symbol_shift(bars: pl.DataFrame, calendar: Calendar) -> SymbolShift | None:
    """Return evidence that some symbols of `bars` (`symbol`, `ts`, `close`) are shifted by up to a day, or None.

    Symbols are grouped by their lag to one anchor symbol, so the cost is linear in their number. Of two groups that
    disagree, the smaller is reported, or else the later, because timestamps at the close are the usual cause.
    """
    symbols = bars["symbol"].unique().sort()
    if len(symbols) < 2:
        return None
    returns = _build_return_matrix(bars, symbols, calendar)
    max_lag = min(max(calendar.slots_per_day, _MIN_LAG_RANGE), returns.shape[1] // 2)
    filled = np.nan_to_num(returns)
    anchor = _find_correlation_peaks(filled, filled.sum(axis=0) - filled, max_lag)[1].argmax()
    lags = _find_correlation_peaks(filled, filled[[anchor]], max_lag)[0]
    aligned = np.flatnonzero(lags == 0)
    reference = np.where(np.isnan(returns[aligned]).all(axis=0), np.nan, filled[aligned].sum(axis=0))
    shifted_by_lag: dict[int, dict[int, tuple[float, float, int]]] = {}
    for index in np.flatnonzero(lags):
        lagged, bar_count = _compute_correlation(returns[index], reference, lags[index])
        if lagged >= _MIN_CORRELATION and lagged * np.sqrt(bar_count) >= _MIN_Z_SCORE:
            unlagged = _compute_correlation(returns[index], reference, 0)[0]
            if unlagged < _MAX_UNLAGGED_RATIO * lagged:
                shifted_by_lag.setdefault(int(lags[index]), {})[int(index)] = lagged, unlagged, bar_count
    if not shifted_by_lag:
        return None
    lag, shifted = max(shifted_by_lag.items(), key=lambda item: len(item[1]))
    shifted_names = tuple(symbols.gather(list(shifted)))
    aligned_names = tuple(symbols.gather(aligned))
    if len(shifted) > len(aligned) or (len(shifted) == len(aligned) and lag < 0):
        return SymbolShift(aligned_names, shifted_names, -lag, *max(shifted.values()))
    return SymbolShift(shifted_names, aligned_names, lag, *max(shifted.values()))


def _build_return_matrix(bars: pl.DataFrame, symbols: pl.Series, calendar: Calendar) -> Floats:
    """Return one-bar returns (symbols, slots), NaN where unknown, scaled and bounded so that no jump dominates."""
    slots = calendar.get_slots(to_epoch_microseconds(bars["ts"]))
    log_closes = np.full((len(symbols), np.ptp(slots) + 2), np.nan)
    symbol_indices = bars["symbol"].cast(pl.Enum(symbols)).to_physical().to_numpy()
    log_closes[symbol_indices, slots - slots.min()] = np.log(bars["close"].to_numpy())
    returns = np.diff(log_closes)
    counts = np.maximum(np.isfinite(returns).sum(axis=1, keepdims=True), 1)
    scales = np.nansum(np.abs(returns), axis=1, keepdims=True) / counts
    bounded = np.tanh(returns / np.where(scales > 0, scales, 1))
    centered: Floats = bounded - np.nansum(bounded, axis=1, keepdims=True) / counts
    return centered


def _find_correlation_peaks(returns: Floats, references: Floats, max_lag: int) -> tuple[Ints, Floats]:
    """Return the lag at which each row of `returns` correlates most with its row of `references`, and that value."""
    size = 1 << (returns.shape[1] + max_lag).bit_length()
    lags = np.r_[0 : max_lag + 1, -max_lag:0]
    products = np.fft.irfft(np.fft.rfft(returns, size) * np.fft.rfft(references, size).conj(), size)[:, lags]
    norms = np.linalg.norm(returns, axis=1) * np.linalg.norm(references, axis=1)
    return lags[products.argmax(axis=1)], products.max(axis=1) / np.maximum(norms, 1e-9)


def _compute_correlation(returns: Floats, reference: Floats, lag: int) -> tuple[float, int]:
    """Return the correlation of `returns` with `reference` `lag` slots earlier, and the number of known pairs."""
    overlap = len(returns) - abs(lag)
    pairs = np.array([returns[max(lag, 0) :][:overlap], reference[max(-lag, 0) :][:overlap]])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if pairs.shape[1] < 2 or not np.ptp(pairs, axis=1).all():
        return 0.0, 0
    # Bars in which a price did not move carry no evidence, however many there are.
    return float(np.corrcoef(pairs)[0, 1]), int(min((row != np.median(row)).sum() for row in pairs))


def _format_symbols(symbols: tuple[str, ...]) -> str:
    extra_count = len(symbols) - _MAX_LISTED_SYMBOLS
    return ", ".join(symbols[:_MAX_LISTED_SYMBOLS]) + (f" and {extra_count:,} more" if extra_count > 0 else "")
