"""Conformalized quantile regression (Romano, Patterson and Candès, 2019), with width-normalized scores."""

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.levels import estimate_standard_deviation, find_symmetric_pairs, find_unpaired_indices
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples


def split_for_calibration(stop: Examples, horizon: int) -> tuple[Examples, Examples]:
    """Split `stop` in time into early-stopping rows and later calibration rows.

    They are `horizon` origins apart, so no label of the first part overlaps the second. Raises `ModelError` if there
    are too few origins.
    """
    origins = np.unique(stop.inputs.origin)
    middle = (len(origins) + horizon) // 2
    if middle < horizon or middle >= len(origins):
        raise ModelError(
            f"{len(origins)} `stop` origins are too few for early stopping and calibration at horizon {horizon}. "
            "Increase the split's `stop`."
        )
    return stop[stop.inputs.origin <= origins[middle - horizon]], stop[stop.inputs.origin >= origins[middle]]


def fit_margins(quantiles: Floats, target: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the conformal margins (horizons, levels) of `quantiles` (rows, horizons, levels).

    Each central interval gets the smallest margin that reaches its nominal coverage of `target` (rows, horizons), with
    the finite-sample correction of one additional row. Any other level but the median gets a one-sided margin.
    """
    margins = np.zeros(quantiles.shape[1:])
    for low, high in find_symmetric_pairs(levels):
        lower = quantiles[..., low]
        upper = quantiles[..., high]
        scores = np.maximum(lower - target, target - upper) / (upper - lower)
        margins[:, low] = margins[:, high] = _compute_conformal_quantiles(scores, levels[high] - levels[low])
    for index in find_unpaired_indices(levels):
        scores = (target - quantiles[..., index]) / _compute_margin_unit(quantiles, levels, index)
        margins[:, index] = _compute_conformal_quantiles(scores, max(levels[index], 1 - levels[index]))
    return margins


def apply_margins(quantiles: Floats, margins: Floats, levels: tuple[float, ...]) -> Floats:
    """Move each of `quantiles` outward by its margin, which for a central interval is a multiple of its width."""
    adjusted = quantiles.copy()
    for low, high in find_symmetric_pairs(levels):
        width = quantiles[..., high] - quantiles[..., low]
        adjusted[..., low] -= margins[:, low] * width
        adjusted[..., high] += margins[:, high] * width
    for index in find_unpaired_indices(levels):
        adjusted[..., index] += margins[:, index] * _compute_margin_unit(quantiles, levels, index)
    return adjusted


def _compute_margin_unit(quantiles: Floats, levels: tuple[float, ...], index: int) -> Floats:
    """Return the unit (rows, horizons) of the margin of the level at `index`, signed away from the median."""
    scale = estimate_standard_deviation(quantiles, levels, default=np.ones(quantiles.shape[1]))
    return scale if levels[index] > 0.5 else -scale


def _compute_conformal_quantiles(scores: Floats, coverage: float) -> Floats:
    """Return each horizon's smallest of `scores` (rows, horizons) that reaches `coverage`, or 0 if it has none."""
    result = np.zeros(scores.shape[1])
    for horizon, column in enumerate(scores.T):
        if len(sorted_scores := np.sort(column[np.isfinite(column)])):
            rank = int(np.ceil(round((len(sorted_scores) + 1) * coverage, 6)))
            result[horizon] = sorted_scores[min(rank, len(sorted_scores)) - 1]
    return result
