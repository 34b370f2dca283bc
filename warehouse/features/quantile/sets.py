"""The quantile lab's feature sets: a small one for the probes, and large ones for the strongest forecaster."""

from functools import cache

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.quantile.clock import WEEKEND, make_cyclical_features
from purgeline.warehouse.features.quantile.scale import (
    make_mean_range_feature,
    make_relative_volume_feature,
    make_trend_feature,
    make_volatility_feature,
)
from purgeline.warehouse.features.quantile.seasonality import make_seasonal_range_feature
from purgeline.warehouse.features.rolling_windows import RollingWindows


def _get_high(bar_series: BarSeries) -> Floats:
    return bar_series["high"]


def _get_negated_low(bar_series: BarSeries) -> Floats:
    return -bar_series["low"]


@cache
def make_channel_features(window: int) -> tuple[Feature, Feature]:
    """Return features for the width of the high-low channel over `window` bars, and the close's position in it."""

    def compute_width(windows: RollingWindows) -> Floats:
        return np.log(np.log(windows.compute_max(_get_high, window) / -windows.compute_max(_get_negated_low, window)))

    def compute_position(windows: RollingWindows) -> Floats:
        low = -windows.compute_max(_get_negated_low, window)
        return (windows.bar_series["close"][windows.indices] - low) / (windows.compute_max(_get_high, window) - low)

    extremes = f"the highest high and the lowest low of the last {window} bars"
    return (
        Feature(f"channel_{window}", f"Log of the log ratio of {extremes}", "log of log return", window, compute_width),
        Feature(
            f"channel_place_{window}", f"Position of the close between {extremes}", "0 to 1", window, compute_position
        ),
    )


def build_exogenous_features(calendar: Calendar) -> list[Feature]:
    """Return eight features. The funding rate, a separate set, makes nine."""
    return [
        make_trend_feature(4),
        make_trend_feature(96),
        make_mean_range_feature(8),
        make_volatility_feature(96),
        make_relative_volume_feature(4, 96),
        *make_cyclical_features("day"),
        WEEKEND,
    ]


def build_multiscale_features(calendar: Calendar) -> list[Feature]:
    return [
        *map(make_mean_range_feature, (1, 2, 4, 8, 16, 32, 96, 288, 672, 2688)),
        *map(make_volatility_feature, (4, 16, 96, 672)),
        *map(make_trend_feature, (1, 2, 4, 16, 96, 672)),
        make_channel_features(1)[1],  # The channel width of one bar duplicates its range.
        *(feature for window in (4, 16, 96, 672) for feature in make_channel_features(window)),
        *(make_relative_volume_feature(*lengths) for lengths in ((1, 16), (4, 96), (16, 672), (96, 672))),
    ]


def build_seasonal_features(calendar: Calendar) -> list[Feature]:
    slots_per_day = calendar.slots_per_day
    slots_per_week = slots_per_day * calendar.sessions_per_week
    return [
        *(make_seasonal_range_feature("day", slots_per_day, 28, window) for window in (1, 4, 16, -4, -16)),
        *(make_seasonal_range_feature("week", slots_per_week, 8, window) for window in (1, 4, 16, -4, -16, -96)),
        *make_cyclical_features("hour"),
        *(feature for harmonic in (1, 2, 3) for feature in make_cyclical_features("new_york", harmonic)),
        *(feature for harmonic in (1, 2) for feature in make_cyclical_features("week", harmonic)),
        WEEKEND,
    ]
