"""Rolling seasonality: the bar range at the same time of the day or week, over recent days or weeks.

Fitted time-of-day effects reflect only the training rows. These features adapt when the seasonal pattern changes.
"""

from functools import cache

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.quantile.scale import compute_log_range
from purgeline.warehouse.features.rolling_windows import RollingWindows


@cache
def make_seasonal_range_feature(cycle: str, period: int, cycle_count: int, signed_window: int) -> Feature:
    """Return a feature of the mean range at the origin's phase in `cycle_count` earlier cycles of `period` bars.

    It covers `signed_window` bars after that phase or, if negative, before it. Each range is divided by that of the
    full cycle that ends with it, so that a volatile episode is not mistaken for seasonality.
    """
    forward_bars = max(signed_window, 0)
    length = abs(signed_window)
    baseline_window = max(period, 2 * length)

    def compute_lags(periods: Ints) -> Ints:
        # The first lag is the most recent cycle whose window has ended by the origin.
        return periods * (np.arange(cycle_count) + np.maximum(1, -(-forward_bars // periods))) - forward_bars

    max_lag = int(compute_lags(np.array([period]))[-1])

    def compute(windows: RollingWindows) -> Floats:
        # Where sessions were shorter than they are now, so is the cycle.
        calendar = windows.bar_series.calendar
        session_lengths = np.minimum(calendar.get_session_lengths(windows.slots), calendar.slots_per_day)
        row_lags = np.minimum(
            compute_lags(np.maximum(period * session_lengths[:, None] // calendar.slots_per_day, 1)), max_lag
        )
        lagged_windows = RollingWindows(windows.bar_series, (windows.indices[:, None] - row_lags).ravel())
        ratios = np.log(
            lagged_windows.compute_mean(compute_log_range, length)
            / lagged_windows.compute_mean(compute_log_range, baseline_window)
        ).reshape(-1, cycle_count)
        is_finite = np.isfinite(ratios)
        return np.asarray(np.where(is_finite, ratios, 0).sum(axis=1) / is_finite.sum(axis=1))

    side = "next" if signed_window > 0 else "last"
    return Feature(
        f"{cycle}_range_{side}_{length}",
        f"Log of the mean range of the {side} {length} bars over that of the {baseline_window} bars "
        f"that end with them, averaged over the same time of the last {cycle_count} {cycle}s",
        "log ratio",
        max_lag + baseline_window,
        compute,
    )
