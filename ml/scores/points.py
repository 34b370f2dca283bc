"""Scores of point forecasts."""

from collections.abc import Iterator

import numpy as np

from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import SQUARED_ERROR
from purgeline.ml.scores.metric import Metric
from purgeline.ml.scores.sample import Sample, compute_skill


def compute_point_scores(sample: Sample) -> Iterator[Score]:
    """Yield the mean squared error, and R² against the mean of each symbol's scored rows."""
    if (point := sample.forecast.point) is None:
        return
    error = sample.compute_pooled_means(np.square(sample.truth - point), power=2)
    sample_mean = sample.compute_symbol_means()
    yield from sample.build_scores("mse", error)
    yield from sample.build_scores(
        "r2", compute_skill(error, sample.compute_pooled_means(np.square(sample.truth - sample_mean), power=2))
    )


POINT_METRICS = (
    Metric("mse", compute_point_scores, SQUARED_ERROR, higher_is_better=False, format="small_decimal"),
    Metric("r2", compute_point_scores, SQUARED_ERROR, higher_is_better=True, no_skill_value=0),
)
