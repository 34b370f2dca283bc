"""Runs the scorers of all metrics, and selects the loss on which two forecasts are compared."""

import numpy as np

from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.catalog import METRICS
from purgeline.ml.scores.losses import PINBALL_LOSS, SIGN_ERROR, SQUARED_ERROR, RowLoss
from purgeline.ml.scores.metric import Metric, MetricFamily
from purgeline.ml.scores.sample import Sample


def compute_all_scores(sample: Sample) -> list[Score]:
    """Return every score of `sample` that is defined. For example, a horizon with no known outcome has none."""
    metrics = (entry.find_member(entry.example) if isinstance(entry, MetricFamily) else entry for entry in METRICS)
    scorers = dict.fromkeys(metric.compute for metric in metrics if metric and metric.compute)
    with np.errstate(divide="ignore", invalid="ignore"):
        return [score for scorer in scorers for score in scorer(sample) if score.n and np.isfinite(score.value)]


def get_candidate_losses(metric: Metric | None) -> list[RowLoss]:
    """Return the row loss of `metric`, followed by the fallbacks for forecasts that do not support it."""
    losses = (metric.row_loss if metric else None, PINBALL_LOSS, SQUARED_ERROR, SIGN_ERROR)
    return list(dict.fromkeys(loss for loss in losses if loss))
