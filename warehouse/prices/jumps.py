"""Telling an undeclared split from a real move, by the bar of the jump and the bars before it.

A split changes the price and the share volume in inverse proportion, and leaves the turnover and the relative range as
they were. A real move of the same size comes with a surge in one or both.
"""

import math
from dataclasses import dataclass

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.store.records import FrozenRecord

HISTORY_LENGTH = 20
# The smallest log gap that can match a split ratio.
MIN_SPLIT_GAP = 0.19
_FRACTIONAL_RATIOS = (5 / 4, 4 / 3, 3 / 2, 5 / 3, 5 / 2, 2 / 3)
_FRACTIONAL_TOLERANCE = 0.03
_INTEGER_TOLERANCE = 0.06
# A gap is ordinary volatility unless it is this many times the median range.
_MIN_GAP_TO_RANGE = 4
# A move is real if it meets all three minimums of any rule: (activity, range / median range, range / gap).
_REAL_MOVE_RULES = ((8, 0, 0), (4, 0, 0.1), (2, 2.5, 0.15), (0, 3, 1 / 3))


class UnexplainedJump(FrozenRecord):
    """A price change that may not be a return, at the row that opens at `ts`.

    `day` is its session date in days since the Unix epoch, and `move` its log size. `split` is the ratio that would
    explain it, or None for a last row that only a later row can confirm.
    """

    symbol: str
    ts: int
    day: int
    move: float
    split: float | None


@dataclass(frozen=True)
class JumpEvidence:
    """A session's first bar: its log `gap` from the last close, its `log_range`, and `compute_activity` of it.

    `median_range` is that of the first bars of earlier sessions, or NaN if there are none.
    """

    gap: float
    log_range: float
    median_range: float
    activity: float
    has_adjusted_close: bool


def compute_activity(volume: float, price: float, earlier_volumes: Floats, earlier_prices: Floats) -> float:
    """Return the smaller of the volume and the turnover, each over its earlier median, or 0 without earlier volume.

    Neither a split nor a wrong price raises both.
    """
    if not len(earlier_volumes) or not np.median(earlier_volumes) > 0:
        return 0
    return float(min(volume / np.median(earlier_volumes), volume * price / np.median(earlier_volumes * earlier_prices)))


def find_possible_split(evidence: JumpEvidence) -> float | None:
    """Return the split ratio that would explain the gap of `evidence`, or None if it shows that the move was real."""
    gap_size = abs(evidence.gap)
    range_multiple = evidence.log_range / evidence.median_range if evidence.median_range > 0 else 0
    if not gap_size >= MIN_SPLIT_GAP or any(
        evidence.activity >= activity and range_multiple >= multiple and evidence.log_range >= fraction * gap_size
        for activity, multiple, fraction in _REAL_MOVE_RULES
    ):
        return None
    integer = max(round(math.exp(gap_size)), 2)
    candidates = [(integer if evidence.gap < 0 else 1 / integer, max(_INTEGER_TOLERANCE, evidence.median_range))]
    # An adjusted close vouches for the other gaps, which distributions and real moves produce far more often.
    if not evidence.has_adjusted_close and not gap_size < _MIN_GAP_TO_RANGE * evidence.median_range:
        candidates += [(ratio, _FRACTIONAL_TOLERANCE) for ratio in _FRACTIONAL_RATIOS]
    return next((ratio for ratio, tolerance in candidates if abs(evidence.gap + math.log(ratio)) < tolerance), None)
