"""Confidence intervals from a block bootstrap of whole days, jointly over all symbols."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from purgeline.ml.arrays import Floats, Ints

BOOTSTRAP_DRAW_COUNT = 1000
CONFIDENCE_LEVEL = 0.95
_MIN_BLOCK_COUNT = 5
# Losses are autocorrelated over weeks, as volatility is, and a block must be longer than that.
_TARGET_BLOCK_COUNT = 8


class DayBootstrap:
    """The circular block bootstrap of Politis and Romano (1992) over days.

    All rows of a day are resampled together, so correlated symbols and overlapping labels are not treated as
    independent. The block length is an eighth of the day count, or about three times `label_span_days` if that is
    longer. Scores are functions of sums, so rows are summed by day once and only days are resampled.

    Every result is (1 + BOOTSTRAP_DRAW_COUNT,): the sample estimate, then the bootstrap draws. With fewer than five
    blocks there are no draws.
    """

    def __init__(self, days: Ints, label_span_days: int = 1, seed: int = 0) -> None:
        unique_days, self.day_indices = np.unique(days, return_inverse=True)
        day_count = len(unique_days)
        self.label_span_days = label_span_days
        self.block_length = max(3 * label_span_days - 2, round(day_count ** (1 / 3)), day_count // _TARGET_BLOCK_COUNT)
        self.weights = _draw_day_weights(day_count, self.block_length, seed)

    def compute_sum(self, values: Floats) -> Floats:
        """Return the sum of `values` over rows, treating NaN as 0."""
        filled_values = np.where(np.isnan(values), 0.0, values)
        return self.weights @ np.bincount(self.day_indices, filled_values, minlength=self.weights.shape[1])

    def compute_column_sums(self, values: Floats) -> Floats:
        """Return the sum of each column of `values` (rows, columns), as (columns, 1 + BOOTSTRAP_DRAW_COUNT)."""
        filled_values = np.where(np.isnan(values), 0.0, values)
        return np.asarray(
            np.array([np.bincount(self.day_indices, column, self.weights.shape[1]) for column in filled_values.T])
            @ self.weights.T
        )

    def compute_mean(self, values: Floats) -> Floats:
        """Return the mean of `values` over the rows that are not NaN."""
        return self.compute_sum(values) / self.compute_sum(~np.isnan(values) * 1.0)


@lru_cache(maxsize=64)
def _draw_day_weights(day_count: int, block_length: int, seed: int) -> Floats:
    """Return the weight of each day in each draw. Equal arguments give equal draws, so comparisons are paired."""
    if day_count < _MIN_BLOCK_COUNT * block_length:
        return np.ones((1, day_count))
    from scipy.special import ndtri, stdtrit

    starts = np.random.default_rng(seed).integers(
        day_count, size=(BOOTSTRAP_DRAW_COUNT, -(-day_count // block_length), 1)
    )
    drawn_days = ((starts + np.arange(block_length)) % day_count).reshape(BOOTSTRAP_DRAW_COUNT, -1)[:, :day_count]
    counts = np.bincount(
        (drawn_days + day_count * np.arange(BOOTSTRAP_DRAW_COUNT)[:, None]).ravel(),
        minlength=BOOTSTRAP_DRAW_COUNT * day_count,
    )
    # With few blocks the variance is underestimated and uncertain, so the draws are inflated by the Student-t factor.
    block_count = day_count / block_length
    upper_level = (1 + CONFIDENCE_LEVEL) / 2
    inflation = np.sqrt(block_count / (block_count - 1)) * stdtrit(block_count - 1, upper_level) / ndtri(upper_level)
    return np.vstack([np.ones(day_count), 1 + inflation * (counts.reshape(BOOTSTRAP_DRAW_COUNT, day_count) - 1)])


@dataclass(frozen=True)
class Score:
    """A metric's estimate and bootstrap `draws` on `n` rows. `horizon` is a horizon's index, or None for all."""

    metric: str
    horizon: int | None
    draws: Floats
    n: int
    baseline: str | None = None

    @property
    def value(self) -> float:
        return float(self.draws[0])

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """The percentile confidence interval, or (None, None) if fewer than half of the draws are finite."""
        draws = np.sort(self.draws[1:][np.isfinite(self.draws[1:])])
        if len(draws) < BOOTSTRAP_DRAW_COUNT / 2:
            return None, None
        tail_count = int(len(draws) * (1 - CONFIDENCE_LEVEL) / 2)
        return float(draws[tail_count]), float(draws[-1 - tail_count])
