"""Order-flow features from `taker_buy_volume`, `trades` and `quote_volume`; null if the bars lack those columns."""

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.direction.family import BPS, FeatureFamily
from purgeline.warehouse.features.direction.volume import compute_baseline_ratio, get_volume


def _get_optional_column(bar_series: BarSeries, column: str) -> Floats:
    return bar_series[column] if column in bar_series.columns else np.full(len(bar_series), np.nan)


def compute_net_taker_volume(bar_series: BarSeries) -> Floats:
    return 2 * _get_optional_column(bar_series, "taker_buy_volume") - bar_series["volume"]


def get_trade_count(bar_series: BarSeries) -> Floats:
    return _get_optional_column(bar_series, "trades")


def compute_close_premium(bar_series: BarSeries) -> Floats:
    return np.log(bar_series["close"] * bar_series["volume"] / _get_optional_column(bar_series, "quote_volume"))


TAKER_IMBALANCE = FeatureFamily(
    "taker_imbalance",
    "-1 to 1",
    "Taker buy volume minus taker sell volume, as a fraction of the volume of {window}",
    lambda windows, window: (
        windows.compute_mean(compute_net_taker_volume, window) / windows.compute_mean(get_volume, window)
    ),
)
RELATIVE_TRADES = FeatureFamily(
    "relative_trades",
    "log ratio",
    "Mean number of trades in {window}, over that in {usual}",
    lambda windows, window: np.log(compute_baseline_ratio(windows, get_trade_count, window)),
    is_relative=True,
)
TRADE_SIZE = FeatureFamily(
    "trade_size",
    "log ratio",
    "Volume per trade in {window}, over that in {usual}",
    lambda windows, window: np.log(
        compute_baseline_ratio(windows, get_volume, window) / compute_baseline_ratio(windows, get_trade_count, window)
    ),
    is_relative=True,
)
CLOSE_PREMIUM = FeatureFamily(
    "close_premium",
    "bps",
    "Log of a bar's close over its mean traded price, averaged over {window}",
    lambda windows, window: BPS * windows.compute_mean(compute_close_premium, window),
)
