"""Conversion of signed labels to the binary classes that the direction classifiers train on."""

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError

SIGNED_LABEL_KINDS = ("sign", "triple_barrier", "return", "scaled_return")


def binarize_direction(target: Floats) -> Floats:
    """Return 1 where `target` is positive, 0 where it is negative, and NaN where it is zero or unknown."""
    return np.where(np.abs(target) > 0, target > 0, np.nan)


def compute_up_fraction(up: Floats) -> Floats:
    """Return the fraction of positive labels in `up` (rows, horizons), with shape (horizons,).

    Raises `ModelError` if any horizon has only one class.
    """
    up_counts = (up == 1).sum(axis=0)
    down_counts = (up == 0).sum(axis=0)
    if not (up_counts.all() and down_counts.all()):
        raise ModelError(
            f"A direction model needs both classes at every horizon, but its training rows have {up_counts.min():,} "
            f"up and {down_counts.min():,} down labels. Add history, or lower the label's `band_bps`."
        )
    up_fraction: Floats = up_counts / (up_counts + down_counts)
    return up_fraction
