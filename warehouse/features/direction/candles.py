"""Candlestick features: bar range, wicks, body and the location of the close."""

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.direction.family import BPS, FeatureFamily
from purgeline.warehouse.features.rolling_windows import RollingWindows


def compute_comparability_mask(windows: RollingWindows, window: int) -> Floats:
    """Return 1 where prices within `window` are comparable, and NaN if its first bar is missing or it spans a split."""
    return np.where(np.isnan(windows.compute_log_return(window - 1)), np.nan, 1.0)


def _divide_by_range(bar_series: BarSeries, length: Floats) -> Floats:
    """Return `length` as a fraction of the bar's range, or 0 for a bar with zero range."""
    return length / np.maximum(bar_series["high"] - bar_series["low"], np.finfo(np.float64).tiny)


def compute_relative_range(bar_series: BarSeries) -> Floats:
    return (bar_series["high"] - bar_series["low"]) / bar_series["close"]


def compute_close_location(bar_series: BarSeries) -> Floats:
    return _divide_by_range(
        bar_series, (bar_series["close"] - bar_series["low"]) - (bar_series["high"] - bar_series["close"])
    )


def compute_wick_balance(bar_series: BarSeries) -> Floats:
    return _divide_by_range(
        bar_series, (bar_series["high"] - bar_series["close"]) - (bar_series["open"] - bar_series["low"])
    )


def compute_body_fraction(bar_series: BarSeries) -> Floats:
    return _divide_by_range(bar_series, np.abs(bar_series["close"] - bar_series["open"]))


def get_high(bar_series: BarSeries) -> Floats:
    return bar_series["high"]


def get_negated_low(bar_series: BarSeries) -> Floats:
    return -bar_series["low"]


def _compute_range_position(windows: RollingWindows, window: int) -> Floats:
    highest_high = windows.compute_max(get_high, window)
    lowest_low = -windows.compute_max(get_negated_low, window)
    return compute_comparability_mask(windows, window) * (
        2 * (windows.bar_series["close"][windows.indices] - lowest_low) / (highest_high - lowest_low) - 1
    )


RANGE = FeatureFamily(
    "range",
    "log(1 + bps)",
    "Mean of (high - low) / close over {window}",
    lambda windows, window: np.log1p(BPS * windows.compute_mean(compute_relative_range, window)),
)
CLOSE_LOCATION = FeatureFamily(
    "close_location",
    "-1 to 1",
    "Position of a bar's close between its low and its high, averaged over {window}",
    lambda windows, window: windows.compute_mean(compute_close_location, window),
)
WICK_BALANCE = FeatureFamily(
    "wick_balance",
    "-1 to 1",
    "Upper wick minus lower wick, as a fraction of the bar's range, averaged over {window}",
    lambda windows, window: windows.compute_mean(compute_wick_balance, window),
)
BODY = FeatureFamily(
    "body",
    "0 to 1",
    "Distance from open to close, as a fraction of the bar's range, averaged over {window}",
    lambda windows, window: windows.compute_mean(compute_body_fraction, window),
)
RANGE_POSITION = FeatureFamily(
    "range_position",
    "-1 to 1",
    "Position of the close between the lowest low and the highest high of {window}",
    _compute_range_position,
)
