"""The marginal distribution of each step, given by Student-t parameters or by quantile knots.

`values` are (rows, steps), and NaN propagates.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions import knots, student
from purgeline.ml.distributions.steps import Steps

_MAX_NORMAL_SCORE = 8.0
# The variance is undefined for df <= 2, so the second moment uses at least this many degrees of freedom.
_MIN_DF = 2.05


def compute_marginal_cdf(steps: Steps, values: Floats) -> Floats:
    if steps.knots is not None:
        return np.asarray(ndtr(knots.invert_knots(steps.knots, values)[0]))
    return np.asarray(stdtr(steps.df.astype(np.float64), _standardize_values(steps, values)))


def compute_normal_scores(steps: Steps, values: Floats) -> Floats:
    """Return the normal quantile of the CDF at `values`, clipped to eight standard deviations."""
    return np.asarray(np.clip(ndtri(compute_marginal_cdf(steps, values)), -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE))


def compute_marginal_log_density(steps: Steps, values: Floats) -> Floats:
    if steps.knots is not None:
        score, slope = knots.invert_knots(steps.knots, values)
        return np.asarray(-np.square(score) / 2 - np.log(slope * np.sqrt(2 * np.pi)))
    return np.asarray(
        student.compute_student_log_density(steps.df, _standardize_values(steps, values)) - np.log(steps.scale)
    )


def compute_marginal_crps(steps: Steps, values: Floats) -> Floats:
    """Return the closed-form CRPS of `steps` against `values`."""
    if steps.knots is not None:
        return knots.compute_knot_crps(steps.knots, values)
    return steps.scale * student.compute_student_crps(steps.df, _standardize_values(steps, values))


def transform_normal_scores(steps: Steps, scores: Floats) -> Floats:
    """Return the quantiles of `steps` at the normal `scores` (rows, steps, any number), in the dtype of `scores`."""
    if steps.knots is not None:
        return knots.interpolate_knots(steps.knots, scores)
    mu, scale = (parameter.astype(scores.dtype)[..., None] for parameter in (steps.mu, steps.scale))
    return np.asarray(mu + scale * student.approximate_student_quantiles(steps.df, scores))


def compute_marginal_quantiles(steps: Steps, levels: Sequence[float]) -> Floats:
    """Return the quantiles (rows, steps, levels) of `steps` at `levels`."""
    return transform_normal_scores(steps, ndtri(levels))


def compute_marginal_moments(steps: Steps) -> tuple[Floats, Floats]:
    """Return the first two raw moments of `steps`."""
    if steps.knots is not None:
        return knots.compute_knot_moments(steps.knots)
    mu, scale, df = (parameter.astype(np.float64) for parameter in (steps.mu, steps.scale, steps.df))
    return mu, np.square(mu) + np.square(scale) / (1 - 2 / np.maximum(df, _MIN_DF))


def _standardize_values(steps: Steps, values: Floats) -> Floats:
    return (values.astype(np.float64) - steps.mu) / steps.scale
