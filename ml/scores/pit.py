"""Calibration tests: the uniformity of the probability integral transform (PIT) of the outcomes."""

from collections.abc import Iterator

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.scores.bootstrap import DayBootstrap, Score

PIT_BIN_COUNT = 20
_CDF_POINT_COUNT = 5 * PIT_BIN_COUNT


def compute_pit_scores(pits: Floats, bootstrap: DayBootstrap, horizon: int | None) -> Iterator[Score]:
    """Yield the histogram and the Kolmogorov-Smirnov distance of `pits` (rows, any number), NaN where unknown.

    The standard distribution of that distance assumes independence. Here its interval and p-value come from the
    deviation of each bootstrap CDF from the sample CDF, at 100 points.
    """
    rows, columns = np.nonzero(~np.isnan(pits))
    if not len(rows):
        return
    values = pits[rows, columns].astype(np.float64)
    n = len(np.unique(rows))
    cells = bootstrap.day_indices[rows] * _CDF_POINT_COUNT + np.minimum(
        (values * _CDF_POINT_COUNT).astype(np.int64), _CDF_POINT_COUNT - 1
    )
    counts = bootstrap.weights @ np.bincount(cells, minlength=bootstrap.weights.shape[1] * _CDF_POINT_COUNT).reshape(
        -1, _CDF_POINT_COUNT
    )
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    for bin_index, draws in enumerate(frequencies.reshape(len(frequencies), PIT_BIN_COUNT, -1).sum(axis=2).T):
        yield Score(f"pit_{100 * bin_index // PIT_BIN_COUNT:02d}", horizon, draws, n)

    excess = np.arange(1, len(values) + 1) / len(values) - np.sort(values)
    distance = max(excess.max(), 1 / len(values) - excess.min())
    deviations = np.abs(np.cumsum(frequencies - frequencies[0], axis=1)).max(axis=1)
    # The true distance differs from the sample's by at most the deviation, in either direction.
    yield Score("pit_ks", horizon, np.clip(distance + deviations * (-1) ** np.arange(len(deviations)), 0, 1), n)
    if len(deviations) > 1:
        yield Score("pit_ks_p", horizon, np.array([(1 + (deviations[1:] >= distance).sum()) / len(deviations)]), n)
