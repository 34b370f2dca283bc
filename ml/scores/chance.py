"""Tests of an accuracy against 50%, assuming either independent rows or only independent days."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from purgeline.ml.scores.bootstrap import CONFIDENCE_LEVEL, Score


@dataclass(frozen=True)
class BinomialScore(Score):
    """A proportion of `n` independent rows, with the exact interval of Clopper and Pearson (1934)."""

    @property
    def interval(self) -> tuple[float, float]:
        from scipy.special import betaincinv

        hit_count = self.n * self.value
        miss_count = self.n * (1 - self.value)
        tail = (1 - CONFIDENCE_LEVEL) / 2
        low = betaincinv(hit_count, miss_count + 1, tail) if hit_count else 0.0
        high = betaincinv(hit_count + 1, miss_count, 1 - tail) if miss_count else 1.0
        return float(low), float(high)


def compute_chance_scores(accuracy: Score) -> Iterator[Score]:
    """Yield `accuracy` with its binomial interval, and two one-sided p-values against 50%.

    Symbols are correlated, so `p_binomial` is too small. `p_clustered` takes its standard error from the day bootstrap.
    """
    from scipy.special import betainc, ndtr

    value = accuracy.value
    horizon = accuracy.horizon
    n = accuracy.n
    yield BinomialScore("accuracy_binomial", horizon, accuracy.draws[:1], n)
    yield Score("p_binomial", horizon, np.array([betainc(n * value, n * (1 - value) + 1, 0.5) if value else 1.0]), n)
    if accuracy.interval[0] is not None and (standard_error := np.nanstd(accuracy.draws[1:])):
        yield Score("p_clustered", horizon, np.array([ndtr((0.5 - value) / standard_error)]), n)
