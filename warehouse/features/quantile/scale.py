"""Twelve features that predict the scale of future returns: volatility, range, trend, volume and time."""

from functools import cache

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.quantile.clock import make_cyclical_features


def square_returns(bar_series: BarSeries) -> Floats:
    return np.square(bar_series.returns)


def compute_log_range(bar_series: BarSeries) -> Floats:
    return np.log(bar_series["high"] / bar_series["low"])


def get_bar_volume(bar_series: BarSeries) -> Floats:
    return bar_series["volume"]


# Cached, so that sets which share a feature share one object, and `without:` finds it in any of them.
@cache
def make_volatility_feature(window: int) -> Feature:
    return Feature(
        f"volatility_{window}",
        f"Log of the root mean square return of the last {window} bars",
        "log of log return",
        window + 1,
        lambda windows: np.log(windows.compute_mean(square_returns, window)) / 2,
    )


@cache
def make_mean_range_feature(window: int) -> Feature:
    return Feature(
        f"range_{window}",
        f"Log of the mean of log(high / low) over the last {window} bars",
        "log of log return",
        window,
        lambda windows: np.log(windows.compute_mean(compute_log_range, window)),
    )


@cache
def make_trend_feature(window: int) -> Feature:
    return Feature(
        f"trend_{window}",
        f"Return of the last {window} bars, standardized by the last 96 bars' volatility",
        "standard deviations",
        max(window, 96) + 1,
        lambda windows: windows.compute_log_return(window) / np.sqrt(window * windows.compute_mean(square_returns, 96)),
    )


@cache
def make_relative_volume_feature(window: int, baseline_window: int) -> Feature:
    return Feature(
        f"volume_{window}_{baseline_window}",
        f"Log of the mean volume of the last {window} bars over that of the last {baseline_window}",
        "log ratio",
        baseline_window,
        lambda windows: np.log(
            windows.compute_mean(get_bar_volume, window) / windows.compute_mean(get_bar_volume, baseline_window)
        ),
    )


def build_scale_features(calendar: Calendar) -> list[Feature]:
    return [
        make_volatility_feature(16),
        make_volatility_feature(96),
        make_mean_range_feature(2),
        make_mean_range_feature(8),
        make_mean_range_feature(32),
        make_mean_range_feature(672),
        make_trend_feature(16),
        make_relative_volume_feature(4, 96),
        *make_cyclical_features("day"),
        *make_cyclical_features("week"),
    ]
