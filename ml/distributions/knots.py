"""The distribution defined by quantile knots: piecewise linear in the normal score, with linear extrapolation.

`knots` are sorted quantiles (..., STEP_LEVELS).
"""

import numpy as np
from scipy.special import ndtr, ndtri

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.steps import STEP_LEVELS

_KNOT_SCORES = ndtri(STEP_LEVELS)
_SEGMENT_EDGES = np.concatenate([[-np.inf], _KNOT_SCORES[1:-1], [np.inf]])
# Equal knots are a point mass. This minimum slope, in log return, keeps every score finite and has no other effect.
_MIN_SLOPE = 1e-14


def _compute_slopes(knots: Floats) -> Floats:
    return np.asarray(np.maximum(np.diff(knots.astype(np.float64)) / np.diff(_KNOT_SCORES), _MIN_SLOPE))


def interpolate_knots(knots: Floats, scores: Floats) -> Floats:
    """Return the quantiles of `knots` at the normal `scores` (..., any number), in the dtype of `scores`."""
    slopes = _compute_slopes(knots)[..., None]
    values = knots[..., :1].astype(scores.dtype) + slopes[..., 0, :].astype(scores.dtype) * (
        scores - float(_KNOT_SCORES[0])
    )
    for slope_change, knot_score in zip(np.moveaxis(np.diff(slopes, axis=-2), -2, 0), _KNOT_SCORES[1:-1], strict=True):
        values += slope_change.astype(scores.dtype) * np.maximum(scores - float(knot_score), 0)
    return np.asarray(values)


def invert_knots(knots: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the normal score of each of `values`, and the slope of the quantile function there."""
    segment = (knots[..., 1:-1] < values[..., None]).sum(axis=-1, keepdims=True)
    start, slope = (np.take_along_axis(array, segment, axis=-1)[..., 0] for array in (knots, _compute_slopes(knots)))
    return _KNOT_SCORES[segment[..., 0]] + (values - start) / slope, slope


def compute_knot_moments(knots: Floats) -> tuple[Floats, Floats]:
    """Return the first two raw moments. Quantiles are linear in `knots`, so one fine grid serves all distributions."""
    grid = np.linspace(-7, 7, 1401)
    weights = np.exp(-np.square(grid) / 2)
    segment = np.searchsorted(_KNOT_SCORES[1:-1], grid)
    fraction = ((grid - _KNOT_SCORES[segment]) / np.diff(_KNOT_SCORES)[segment])[:, None]
    identity = np.eye(len(_KNOT_SCORES))
    basis = (1 - fraction) * identity[segment] + fraction * identity[segment + 1]
    weighted = basis.T * weights / weights.sum()
    products = np.einsum("...k,kl->...l", knots, weighted @ basis)
    return (knots * weighted.sum(axis=1)).sum(axis=-1), (products * knots).sum(axis=-1)


def compute_knot_crps(knots: Floats, values: Floats) -> Floats:
    """Return the CRPS: the integral of F² below each of `values` and of (1 - F)² above it, segment by segment."""
    score = invert_knots(knots, values)[0][..., None]
    total = np.zeros(values.shape)
    for side in (1, -1):
        edges = np.concatenate([[0.0], _integrate_squared_cdf(side * _SEGMENT_EDGES[1:-1])[::side], [np.inf]])
        integrals = np.clip(_integrate_squared_cdf(side * score), edges[:-1], edges[1:]) - edges[:-1]
        total += (_compute_slopes(knots)[..., ::side] * integrals).sum(axis=-1)
    return total


def _integrate_squared_cdf(upper: Floats) -> Floats:
    cdf = ndtr(upper)
    density = np.exp(-np.square(upper) / 2) / np.sqrt(2 * np.pi)
    return np.asarray(upper * np.square(cdf) + 2 * density * cdf - ndtr(np.sqrt(2) * upper) / np.sqrt(np.pi))
