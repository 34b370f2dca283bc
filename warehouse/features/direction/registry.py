"""The registry of the direction studies' feature sets. Windows are in bars, so each set works at any interval."""

from collections.abc import Mapping, Sequence

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.direction import candles, cross_asset, order_flow, returns, volume
from purgeline.warehouse.features.direction.clock import SESSION_TIME_FEATURES
from purgeline.warehouse.features.direction.family import FeatureFamily, make_family_feature
from purgeline.warehouse.features.feature import Feature, FeatureSet
from purgeline.warehouse.timestamps import MINUTE

WindowsByFamily = Mapping[FeatureFamily, Sequence[int]]

_RETURNS: WindowsByFamily = {returns.RETURN: (1, 3, 5, 15, 30, 60, 120, 240)}
_PRICE_ACTION: WindowsByFamily = {
    **_RETURNS,
    returns.VOLATILITY: (5, 15, 60, 240),
    candles.RANGE: (1, 15, 60),
    candles.CLOSE_LOCATION: (1, 5, 15),
    candles.RANGE_POSITION: (15, 60, 240),
    candles.WICK_BALANCE: (5, 15),
    candles.BODY: (15,),
}
_MICROSTRUCTURE: WindowsByFamily = {
    **_PRICE_ACTION,
    returns.Z_RETURN: (30,),
    returns.VOLATILITY_RATIO: (15, 60),
    returns.EFFICIENCY: (15, 60),
    returns.TICK_BALANCE: (15, 60),
    returns.VARIANCE_BALANCE: (60,),
    returns.AUTOCORRELATION: (60,),
    volume.PRICE_VS_VWAP: (5, 15, 60, 240),
    volume.Z_EFFORT: (5, 15, 60),
    volume.RELATIVE_VOLUME: (5, 15, 60),
    volume.ILLIQUIDITY: (15,),
}
_WIDE: WindowsByFamily = {family: sorted({*windows, 15, 30, 120}) for family, windows in _MICROSTRUCTURE.items()}
_ORDER_FLOW: WindowsByFamily = {
    order_flow.TAKER_IMBALANCE: (1, 5, 15, 60, 240),
    order_flow.RELATIVE_TRADES: (5, 60),
    order_flow.TRADE_SIZE: (5, 60),
    order_flow.CLOSE_PREMIUM: (1, 15),
}
_CROSS_ASSET: WindowsByFamily = {
    cross_asset.LEADER_RETURN: (1, 5, 15, 60),
    cross_asset.MARKET_RETURN: (5, 15, 60),
    cross_asset.EXCESS_RETURN: (5, 15, 60),
    cross_asset.BREADTH: (5, 60),
}


def _make_feature_set(windows_by_family: WindowsByFamily, *extra_features: Feature) -> FeatureSet:
    return lambda calendar: [
        *(
            make_family_feature(family, window, calendar.interval)
            for family, lengths in windows_by_family.items()
            for window in lengths
        ),
        *extra_features,
    ]


def _build_half_hour_features(calendar: Calendar) -> list[Feature]:
    """Return the feature for the last 30 minutes' return, or for the last bar's if a bar is longer."""
    return [make_family_feature(returns.RETURN, max(1, 30 * MINUTE // calendar.interval), calendar.interval)]


DIRECTION_SETS: dict[str, FeatureSet] = {
    "trailing-returns": _make_feature_set(_RETURNS),
    "price-action": _make_feature_set(_PRICE_ACTION),
    "microstructure": _make_feature_set(_MICROSTRUCTURE, *SESSION_TIME_FEATURES),
    "microstructure-wide": _make_feature_set(_WIDE, *SESSION_TIME_FEATURES),
    "order-flow": _make_feature_set(_ORDER_FLOW),
    "cross-asset": _make_feature_set(_CROSS_ASSET),
    "half-hour-return": _build_half_hour_features,
}
