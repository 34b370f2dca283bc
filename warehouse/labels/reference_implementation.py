"""An independent scalar implementation of built-in labels, which verifies the vectorised one against the bars table.

It deliberately shares no arithmetic with the label classes: it uses no `BarSeries`, cumulative sum or array.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from purgeline.warehouse.labels.extremes import HighExcursion, LowExcursion, TripleBarrier
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.labels.returns import (
    RealizedVariance,
    RealizedVolatility,
    ReturnLabel,
    ScaledReturn,
    SignLabel,
    StepReturn,
    TradedReturn,
)

BarRow = Mapping[str, float | None]
# A value within this distance of a band or a barrier may round to either side of it.
_BOUNDARY_TOLERANCE = 1e-10
_IMPLEMENTED_TYPES = (
    HighExcursion,
    LowExcursion,
    RealizedVariance,
    RealizedVolatility,
    ReturnLabel,
    ScaledReturn,
    SignLabel,
    StepReturn,
    TradedReturn,
    TripleBarrier,
)


class AmbiguousOutcomeError(Exception):
    """The outcome depends on rounding, so the two implementations need not agree."""


@dataclass(frozen=True)
class _LogPriceBar:
    """Adjusted log prices. They are comparable only within one `segment`; an undeclared jump starts the next."""

    segment: int
    open: float
    high: float
    low: float
    close: float


def has_reference_implementation(label: Label) -> bool:
    """Return whether `recompute_label` supports `label`. A subclass may override the formula, so it does not count."""
    return type(label) in _IMPLEMENTED_TYPES


def recompute_label(
    label: Label, history: Sequence[BarRow | None], future: Sequence[BarRow | None]
) -> tuple[float | None, int]:
    """Return the value of `label`, and the number of bars until it is known.

    `history` ends with the origin's bar, and `future` spans the horizon. A missing bar is None. Raise
    `AmbiguousOutcomeError` if the outcome depends on rounding.
    """
    bars = _to_log_price_bars([*history, *future])
    history_bars = bars[: len(history)]
    path = bars[len(history) - 1 :]
    horizon = len(future)
    total_return = _compute_log_return(path[0], path[-1])
    step_returns = [_compute_log_return(*pair) for pair in pairwise(path)]
    match label:
        case StepReturn():
            return step_returns[-1], horizon
        case TradedReturn():
            first = path[1]
            last = path[-1]
            return last.close - first.open if first and last and first.segment == last.segment else None, horizon
        case _ if total_return is None:
            return None, horizon
        case ReturnLabel():
            return total_return, horizon
        case ScaledReturn():
            volatility = _compute_rms_return(history_bars)
            return total_return / volatility / math.sqrt(horizon) if volatility else None, horizon
        case SignLabel():
            return 0.0 if not total_return or _is_above_threshold(
                label.band_bps / 1e4, abs(total_return)
            ) else math.copysign(1, total_return), horizon
        case _ if None in step_returns:
            return None, horizon
        case RealizedVolatility():
            return math.log(norm) if (norm := math.hypot(*filter(None, step_returns))) else None, horizon
        case RealizedVariance():
            return math.hypot(*filter(None, step_returns)) ** 2, horizon
    entry, *future_bars = filter(None, path)
    match label:
        case HighExcursion(closes=True):
            return max(bar.close for bar in (entry, *future_bars)) - entry.close, horizon
        case LowExcursion(closes=True):
            return min(bar.close for bar in (entry, *future_bars)) - entry.close, horizon
        case HighExcursion():
            return max(bar.high for bar in future_bars) - entry.close, horizon
        case LowExcursion():
            return min(bar.low for bar in future_bars) - entry.close, horizon
    assert isinstance(label, TripleBarrier)
    width = (
        label.width_bps / 1e4
        if label.width_bps
        else label.sigmas * math.sqrt(horizon) * _compute_rms_return(history_bars)
    )
    for step, bar in enumerate(future_bars if width else (), start=1):
        hits_upper = _is_above_threshold(bar.high - entry.close, width)
        hits_lower = _is_above_threshold(entry.close - bar.low, width)
        if hits_upper or hits_lower:
            return (None, horizon) if hits_upper and hits_lower else (1.0 if hits_upper else -1.0, step)
    return 0.0 if width else None, horizon


def _to_log_price_bars(rows: Sequence[BarRow | None]) -> list[_LogPriceBar | None]:
    bars: list[_LogPriceBar | None] = []
    factor = 1.0
    segment = 0
    for row in rows:
        if row is None:
            bars.append(None)
            continue
        factor *= row.get("price_factor") or 1
        segment += bool(row.get("suspect"))
        prices = (math.log(factor * (row[name] or math.nan)) for name in ("open", "high", "low", "close"))
        bars.append(_LogPriceBar(segment, *prices))
    return bars


def _compute_log_return(first: _LogPriceBar | None, last: _LogPriceBar | None) -> float | None:
    return last.close - first.close if first and last and first.segment == last.segment else None


def _compute_rms_return(bars: Sequence[_LogPriceBar | None]) -> float:
    returns = [step_return for pair in pairwise(bars) if (step_return := _compute_log_return(*pair)) is not None]
    return math.hypot(*returns) / math.sqrt(len(returns)) if 2 * len(returns) >= len(bars) - 1 else 0.0


def _is_above_threshold(value: float, threshold: float) -> bool:
    if abs(value - threshold) < _BOUNDARY_TOLERANCE:
        raise AmbiguousOutcomeError
    return value > threshold
