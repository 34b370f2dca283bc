"""Robust feature scaling, fitted on the training rows and stored with the model."""

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.models.contract import Inputs

CLIP_LIMIT = 6.0
_MAX_SCALER_ROWS = 20_000


def subsample_for_scaler(inputs: Inputs) -> Inputs:
    """Return evenly spaced rows of `inputs` to fit a scaler on. Sorting thousands of full columns takes minutes."""
    return inputs[np.linspace(0, len(inputs) - 1, min(len(inputs), _MAX_SCALER_ROWS), dtype=np.int64)]


def fit_scaler(values: Floats) -> Floats:
    """Return the median and the robust scale of each column of `values`, with shape (2, columns).

    The scale is the interquartile range divided by 1.349, or else the standard deviation, or else 1. NaN is ignored.
    """
    scaler = np.array([np.zeros(values.shape[1]), np.ones(values.shape[1])], np.float32)
    for column, series in enumerate(values.T):
        if len(observed := series[~np.isnan(series)].astype(np.float32)):
            lower_quartile, median, upper_quartile = np.quantile(observed, [0.25, 0.5, 0.75])
            scaler[:, column] = median, (upper_quartile - lower_quartile) / 1.349 or observed.std() or 1
    return scaler


def apply_scaler(values: Floats, scaler: Floats) -> Floats:
    """Standardize `values` with `scaler`, as float32 clipped to [-6, 6]. NaN becomes 0, the training median."""
    clipped: Floats = np.clip((values - scaler[0]) / scaler[1], -CLIP_LIMIT, CLIP_LIMIT, dtype=np.float32)
    return np.nan_to_num(clipped, copy=False)
