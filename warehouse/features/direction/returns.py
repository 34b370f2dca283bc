"""Features of close-to-close returns: momentum, volatility, efficiency and autocorrelation."""

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.direction.family import BASELINE_WINDOW, BPS, FeatureFamily
from purgeline.warehouse.features.rolling_windows import RollingWindows


def compute_squared_returns(bar_series: BarSeries) -> Floats:
    return np.square(bar_series.returns)


def compute_absolute_returns(bar_series: BarSeries) -> Floats:
    return np.abs(bar_series.returns)


def compute_return_signs(bar_series: BarSeries) -> Floats:
    return np.sign(bar_series.returns)


def compute_signed_squared_returns(bar_series: BarSeries) -> Floats:
    return bar_series.returns * np.abs(bar_series.returns)


def compute_lagged_return_products(bar_series: BarSeries) -> Floats:
    return np.concatenate([[np.nan], bar_series.returns[1:] * bar_series.returns[:-1]])


def _compute_z_return(windows: RollingWindows, window: int) -> Floats:
    return windows.compute_log_return(window) / np.sqrt(
        window * windows.compute_mean(compute_squared_returns, BASELINE_WINDOW)
    )


RETURN = FeatureFamily(
    "return",
    "bps",
    "Log return of {window}",
    lambda windows, window: BPS * windows.compute_log_return(window),
    extra_lookback=1,
    is_return=True,
)
Z_RETURN = FeatureFamily(
    "z_return",
    "standard deviations",
    "Return of {window}, standardized by the volatility of {usual}",
    _compute_z_return,
    extra_lookback=1,
    is_relative=True,
)
VOLATILITY = FeatureFamily(
    "volatility",
    "log(1 + bps)",
    "Root mean square return of {window}",
    lambda windows, window: np.log1p(BPS * np.sqrt(windows.compute_mean(compute_squared_returns, window))),
    extra_lookback=1,
)
VOLATILITY_RATIO = FeatureFamily(
    "volatility_ratio",
    "ratio",
    "Root mean square return of {window}, over that of {usual}",
    lambda windows, window: np.sqrt(
        windows.compute_mean(compute_squared_returns, window)
        / windows.compute_mean(compute_squared_returns, BASELINE_WINDOW)
    ),
    extra_lookback=1,
    is_relative=True,
)
EFFICIENCY = FeatureFamily(
    "efficiency",
    "ratio",
    "Return of {window}, divided by the path length of their closes",
    lambda windows, window: (
        windows.compute_log_return(window) / (window * windows.compute_mean(compute_absolute_returns, window))
    ),
    extra_lookback=1,
)
TICK_BALANCE = FeatureFamily(
    "tick_balance",
    "-1 to 1",
    "Fraction of {window} that rose, minus the fraction that fell",
    lambda windows, window: windows.compute_mean(compute_return_signs, window),
    extra_lookback=1,
)
VARIANCE_BALANCE = FeatureFamily(
    "variance_balance",
    "-1 to 1",
    "Fraction of the squared returns of {window} that came from rises, minus that from falls",
    lambda windows, window: (
        windows.compute_mean(compute_signed_squared_returns, window)
        / windows.compute_mean(compute_squared_returns, window)
    ),
    extra_lookback=1,
)
AUTOCORRELATION = FeatureFamily(
    "autocorrelation",
    "ratio",
    "Mean product of each return and the one before, over the mean squared return, in {window}",
    lambda windows, window: (
        windows.compute_mean(compute_lagged_return_products, window)
        / windows.compute_mean(compute_squared_returns, window)
    ),
    extra_lookback=2,
)
