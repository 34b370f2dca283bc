"""Volume features for bars without order-flow columns: VWAP, signed and relative volume, and illiquidity."""

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.direction.candles import compute_comparability_mask
from purgeline.warehouse.features.direction.family import BASELINE_WINDOW, BPS, FeatureFamily
from purgeline.warehouse.features.direction.returns import compute_absolute_returns
from purgeline.warehouse.features.rolling_windows import BarTransform, RollingWindows


def get_volume(bar_series: BarSeries) -> Floats:
    return bar_series["volume"]


def compute_squared_volume(bar_series: BarSeries) -> Floats:
    return np.square(bar_series["volume"])


def compute_signed_volume(bar_series: BarSeries) -> Floats:
    return np.sign(bar_series["close"] - bar_series["open"]) * bar_series["volume"]


def compute_turnover(bar_series: BarSeries) -> Floats:
    return (bar_series["high"] + bar_series["low"] + bar_series["close"]) * bar_series["volume"] / 3


def compute_baseline_ratio(windows: RollingWindows, transform: BarTransform, window: int) -> Floats:
    """Return the mean of `transform` over `window` bars, divided by its mean over `BASELINE_WINDOW` bars."""
    return windows.compute_mean(transform, window) / windows.compute_mean(transform, BASELINE_WINDOW)


def _compute_price_vs_vwap(windows: RollingWindows, window: int) -> Floats:
    vwap = windows.compute_mean(compute_turnover, window) / windows.compute_mean(get_volume, window)
    return compute_comparability_mask(windows, window) * BPS * (windows.bar_series["close"][windows.indices] / vwap - 1)


PRICE_VS_VWAP = FeatureFamily(
    "price_vs_vwap",
    "bps",
    "Distance of the close above the volume-weighted mean of (high + low + close) / 3 over {window}",
    _compute_price_vs_vwap,
)
Z_EFFORT = FeatureFamily(
    "z_effort",
    "standard deviations",
    "Volume of {window}, signed by each bar's close against its open, standardized as for random signs on {usual}",
    lambda windows, window: (
        windows.compute_mean(compute_signed_volume, window)
        * np.sqrt(window / windows.compute_mean(compute_squared_volume, BASELINE_WINDOW))
    ),
    is_relative=True,
)
RELATIVE_VOLUME = FeatureFamily(
    "relative_volume",
    "log ratio",
    "Mean volume of {window}, over that of {usual}",
    lambda windows, window: np.log(compute_baseline_ratio(windows, get_volume, window)),
    is_relative=True,
)
ILLIQUIDITY = FeatureFamily(
    "illiquidity",
    "log ratio",
    "Absolute return per unit of volume in {window}, over that in {usual}",
    lambda windows, window: np.log(
        compute_baseline_ratio(windows, compute_absolute_returns, window)
        / compute_baseline_ratio(windows, get_volume, window)
    ),
    extra_lookback=1,
    is_relative=True,
)
