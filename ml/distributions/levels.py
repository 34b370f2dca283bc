"""Relations among a forecast's quantile levels, which need not be symmetric or include the median."""

import numpy as np

from purgeline.ml.arrays import Floats


def find_symmetric_pairs(levels: tuple[float, ...]) -> list[tuple[int, int]]:
    """Return the (lower, upper) indices of the `levels` that are symmetric about the median, widest first."""
    is_symmetric = np.isclose(np.add.outer(levels, levels), 1)
    return [(int(low), int(high)) for low, high in np.argwhere(is_symmetric) if low < high]


def find_unpaired_indices(levels: tuple[float, ...]) -> list[int]:
    """Return the indices of the `levels`, other than the median, that bound no central interval."""
    paired = {index for pair in find_symmetric_pairs(levels) for index in pair}
    return [index for index, level in enumerate(levels) if index not in paired and level != 0.5]


def has_middle_median(levels: tuple[float, ...]) -> bool:
    """Return whether the middle one of `levels` is the median, or the only level."""
    return len(levels) == 1 or levels[len(levels) // 2] == 0.5


def has_only_central_intervals(levels: tuple[float, ...]) -> bool:
    """Return whether `levels` are the median and the bounds of central intervals around it."""
    return 0.5 in levels and not find_unpaired_indices(levels)


def estimate_standard_deviation(quantiles: Floats, levels: tuple[float, ...], default: Floats) -> Floats:
    """Return the standard deviation (rows, horizons) of the normal distribution with the range of `quantiles`.

    A single level has no range, and gets `default` (horizons,).
    """
    from scipy.special import ndtri

    if len(levels) == 1:
        return np.broadcast_to(default, quantiles.shape[:-1])
    return np.asarray(np.ptp(quantiles, axis=-1) / (ndtri(levels[-1]) - ndtri(levels[0])))
