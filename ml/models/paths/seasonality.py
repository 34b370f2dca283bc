"""Intraday seasonality: the mean of a quantity at each bar of the session."""

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.models.paths.inputs import StepCalendar

_CLOSING_FRACTION = 1 / 13
_BANDWIDTH_FRACTION = 1 / 100


def compute_season_indices(calendar: StepCalendar, bars_per_day: int) -> Ints:
    """Return each step's bar index in a regular session. A half day's closing bars map to a regular day's."""
    is_closing = calendar.to_close < _CLOSING_FRACTION * bars_per_day
    return np.where(is_closing, bars_per_day - 1 - calendar.to_close, np.minimum(calendar.since_open, bars_per_day - 1))


def estimate_seasonal_profile(values: Floats, season: Ints, day: Ints, bars_per_day: int) -> Floats:
    """Return the mean of `values` for each `season`, with shape (`bars_per_day`,).

    `values`, `season` and `day` broadcast together, and NaN is ignored. The result is a smoothed curve plus each bar's
    residual, shrunk by the agreement between odd and even days. So years of data preserve the spike of a scheduled
    release, and a few weeks of noise do not produce one.
    """
    from scipy.ndimage import gaussian_filter1d

    values, cell = np.broadcast_arrays(values, season + day % 2 * bars_per_day)
    is_observed = ~np.isnan(values)
    if not is_observed.any():
        return np.zeros(bars_per_day)
    totals = [np.bincount(cell[is_observed], weights, 2 * bars_per_day) for weights in (values[is_observed], None)]
    sums, counts = np.array(totals, np.float64).reshape(2, 2, -1)
    has_data = counts.any(axis=0)
    has_both_parities = counts.all(axis=0)

    def smooth(sums: Floats, counts: Floats) -> Floats:
        total, weight = gaussian_filter1d(np.array([sums, counts]), _BANDWIDTH_FRACTION * bars_per_day)
        return np.asarray(total / np.maximum(weight, 1e-9))

    odd, even = (
        (parity_sums / np.maximum(count, 1) - smooth(parity_sums, count))[has_both_parities]
        for parity_sums, count in zip(sums, counts, strict=True)
    )
    reliability = np.clip(4 * odd @ even / max(np.square(odd + even).sum(), 1e-12), 0, 1)
    sums = sums.sum(axis=0)
    counts = counts.sum(axis=0)
    means = reliability * sums[has_data] / counts[has_data] + (1 - reliability) * smooth(sums, counts)[has_data]
    return np.asarray(np.interp(np.arange(bars_per_day), np.flatnonzero(has_data), means))
