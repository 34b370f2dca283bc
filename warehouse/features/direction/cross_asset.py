"""Cross-asset features: leader and market returns and breadth, up to the same close."""

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.direction.family import BPS, FeatureFamily

_READS_MARKET = ("market",)


def get_leader_return(bar_series: BarSeries) -> Floats:
    return bar_series["leader_return"]


def get_market_return(bar_series: BarSeries) -> Floats:
    return bar_series["market_return"]


def get_market_breadth(bar_series: BarSeries) -> Floats:
    return bar_series["market_breadth"]


LEADER_RETURN = FeatureFamily(
    "leader_return",
    "bps",
    "The leader's log return over {window}",
    lambda windows, window: BPS * window * windows.compute_mean(get_leader_return, window),
    extra_lookback=1,
    reads=_READS_MARKET,
)
MARKET_RETURN = FeatureFamily(
    "market_return",
    "bps",
    "The mean log return of all symbols over {window}",
    lambda windows, window: BPS * window * windows.compute_mean(get_market_return, window),
    extra_lookback=1,
    reads=_READS_MARKET,
)
EXCESS_RETURN = FeatureFamily(
    "excess_return",
    "bps",
    "The symbol's log return over {window}, minus the mean over all symbols",
    lambda windows, window: (
        BPS * (windows.compute_log_return(window) - window * windows.compute_mean(get_market_return, window))
    ),
    extra_lookback=1,
    reads=_READS_MARKET,
)
BREADTH = FeatureFamily(
    "breadth",
    "-1 to 1",
    "Fraction of symbols that rose, minus the fraction that fell, averaged over {window}",
    lambda windows, window: windows.compute_mean(get_market_breadth, window),
    extra_lookback=1,
    reads=_READS_MARKET,
)
