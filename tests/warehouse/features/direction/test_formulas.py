from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from helpers.builders import make_bar_series, make_bars
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.features.direction.registry import DIRECTION_SETS
from purgeline.warehouse.features.feature import build_feature_table
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.warehouse.store.code_version import find_imported_modules
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE

MINUTE_CALENDAR = ContinuousCalendar(MINUTE)
FEATURES = {feature.name: feature for build_set in DIRECTION_SETS.values() for feature in build_set(MINUTE_CALENDAR)}


def build_table(bars, features=None, stride=1):
    return build_feature_table(
        make_bar_series(bars, MINUTE_CALENDAR, before=242), features or FEATURES.values(), stride
    )


def compute_mean(series, window):
    return series.replace([np.inf, -np.inf], np.nan).rolling(window, min_periods=(window + 1) // 2).mean()


def compute_ratio_to_baseline(series, window):
    return compute_mean(series, window) / compute_mean(series, 240)


def compute_with_pandas(stem, bars, window):
    """Return the reference values of the feature family `stem` over `window` bars of the pandas frame `bars`."""
    returns = np.log(bars.close).diff()
    window_return = np.log(bars.close).diff(window)
    bar_range = bars.high - bars.low
    highest = bars.high.rolling(window, 1).max()
    lowest = bars.low.rolling(window, 1).min()
    has_first_bar = bars.close.shift(window - 1).notna()
    upper_wick = bars.high - np.maximum(bars.open, bars.close)
    lower_wick = np.minimum(bars.open, bars.close) - bars.low
    signed_volume = np.sign(bars.close - bars.open) * bars.volume
    typical_price = (bars.high + bars.low + bars.close) / 3
    return {
        "return": lambda: 1e4 * window_return,
        "z_return": lambda: window_return / np.sqrt(window * compute_mean(returns**2, 240)),
        "volatility": lambda: np.log(1 + 1e4 * compute_mean(returns**2, window) ** 0.5),
        "volatility_ratio": lambda: compute_ratio_to_baseline(returns**2, window) ** 0.5,
        "efficiency": lambda: window_return / window / compute_mean(returns.abs(), window),
        "tick_balance": lambda: compute_mean(np.sign(returns), window),
        "variance_balance": lambda: (
            (compute_mean(returns.clip(lower=0) ** 2, window) - compute_mean(returns.clip(upper=0) ** 2, window))
            / compute_mean(returns**2, window)
        ),
        "autocorrelation": lambda: compute_mean(returns * returns.shift(), window) / compute_mean(returns**2, window),
        "range": lambda: np.log(1 + 1e4 * compute_mean(bar_range / bars.close, window)),
        "close_location": lambda: compute_mean(2 * (bars.close - bars.low) / bar_range - 1, window),
        "wick_balance": lambda: compute_mean((upper_wick - lower_wick) / bar_range, window),
        "body": lambda: compute_mean(1 - (upper_wick + lower_wick) / bar_range, window),
        "range_position": lambda: (2 * (bars.close - lowest) / (highest - lowest) - 1).where(has_first_bar),
        "price_vs_vwap": lambda: (
            1e4
            * (
                bars.close * compute_mean(bars.volume, window) / compute_mean(typical_price * bars.volume, window) - 1
            ).where(has_first_bar)
        ),
        "z_effort": lambda: (
            window * compute_mean(signed_volume, window) / np.sqrt(window * compute_mean(bars.volume**2, 240))
        ),
        "relative_volume": lambda: np.log(compute_ratio_to_baseline(bars.volume, window)),
        "illiquidity": lambda: (
            np.log(compute_ratio_to_baseline(returns.abs(), window))
            - np.log(compute_ratio_to_baseline(bars.volume, window))
        ),
        "taker_imbalance": lambda: (
            2 * compute_mean(bars.taker_buy_volume, window) / compute_mean(bars.volume, window) - 1
        ),
        "relative_trades": lambda: np.log(compute_ratio_to_baseline(bars.trades, window)),
        "trade_size": lambda: (
            np.log(compute_ratio_to_baseline(bars.volume, window))
            - np.log(compute_ratio_to_baseline(bars.trades, window))
        ),
        "close_premium": lambda: (
            1e4 * compute_mean(np.log(bars.close) - np.log(bars.quote_volume / bars.volume), window)
        ),
        "leader_return": lambda: 1e4 * window * compute_mean(bars.leader_return, window),
        "market_return": lambda: 1e4 * window * compute_mean(bars.market_return, window),
        "excess_return": lambda: 1e4 * (window_return - window * compute_mean(bars.market_return, window)),
        "breadth": lambda: compute_mean(bars.market_breadth, window),
    }[stem]()


@pytest.fixture(scope="module")
def bars():
    """Two days of one-minute bars with outages, order-flow columns and market columns."""
    bars = next(simulate(Market(interval=timedelta(minutes=1), days=2, outages=2000)))
    rng = np.random.default_rng(0)
    return bars.with_columns(
        taker_buy_volume=bars["volume"] * rng.random(bars.height),
        quote_volume=bars["volume"] * (bars["high"] + bars["low"]) / 2,
        trades=1.0 + rng.poisson(50, bars.height),
        **{name: rng.normal(0, 1e-3, bars.height) for name in ("leader_return", "market_return", "market_breadth")},
    )


@pytest.mark.parametrize("stride", [1, 15])
def test_every_feature_matches_pandas_reference(bars, stride):
    actual = build_table(bars, stride=stride).to_pandas().set_index("origin").drop(columns="symbol")
    frame = bars.to_pandas().set_index("ts").asfreq("1min")
    open_times = actual.index - pd.Timedelta("1min")
    assert frame.close.isna().any()
    np.testing.assert_allclose(actual.pop("session_gone"), (60 * open_times.hour + open_times.minute + 1) / 1440, 1e-6)
    np.testing.assert_array_equal(actual.pop("session_weekday"), open_times.day_of_week)
    for name, values in actual.items():
        stem, window = name.rsplit("_", 1)
        assert values.notna().mean() > 0.8, name
        np.testing.assert_allclose(
            values, compute_with_pandas(stem, frame, int(window[:-1]))[open_times], 1e-5, 1e-6, err_msg=name
        )


def test_each_feature_is_reproduced_from_its_lookback_alone(bars):
    expected = build_table(bars).row(999, named=True)
    for name, feature in FEATURES.items():
        truncated = build_table(bars[1000 - feature.lookback : 1000], [feature])
        assert truncated[-1, name] == pytest.approx(expected[name], rel=1e-5, abs=1e-7), name


def test_appending_bars_leaves_earlier_rows_bit_identical(bars):
    initial_rows = build_table(bars[:1000], stride=15)
    assert build_table(bars, stride=15).head(initial_rows.height).equals(initial_rows)


def test_sets_are_nested_and_microstructure_has_46_published_features():
    names = ("trailing-returns", "price-action", "microstructure", "microstructure-wide")
    returns, price_action, compact, wide = (set(DIRECTION_SETS[name](MINUTE_CALENDAR)) for name in names)
    assert returns < price_action < compact < wide
    assert len({feature.name for feature in compact}) == 46
    assert {"return_60m", "z_effort_15m", "z_effort_60m", "price_vs_vwap_5m"} < {feature.name for feature in compact}


@pytest.mark.parametrize(
    ("interval", "name", "lookback"),
    [(MINUTE, "return_30m", 31), (15 * MINUTE, "return_30m", 3), (HOUR, "return_1h", 2), (DAY, "return_1d", 2)],
)
def test_feature_name_states_window_duration_at_any_interval(interval, name, lookback):
    (feature,) = DIRECTION_SETS["half-hour-return"](ContinuousCalendar(interval))
    assert (feature.name, feature.lookback) == (name, lookback)


def test_constant_zero_volume_bars_give_nulls_and_retain_rows():
    rows = build_table(
        make_bars([5.0] * 300, interval=timedelta(minutes=1), volume=[0] * 300),
        DIRECTION_SETS["microstructure"](MINUTE_CALENDAR),
    )
    last_row = rows.row(-1, named=True)
    assert rows.height == 300
    assert [last_row[name] for name in ("return_60m", "volatility_60m", "close_location_5m", "body_15m")] == [
        0,
        0,
        0,
        0,
    ]
    assert {
        last_row[name] for name in ("z_effort_15m", "price_vs_vwap_5m", "range_position_15m", "efficiency_15m")
    } == {None}


def test_order_flow_features_are_null_without_order_flow_columns(bars):
    rows = build_table(
        bars.drop("taker_buy_volume", "quote_volume", "trades"), DIRECTION_SETS["order-flow"](MINUTE_CALENDAR)
    )
    assert rows.drop("symbol", "origin").select(pl.all_horizontal(pl.all().is_null()).all()).item()


def test_feature_code_version_includes_formula_module():
    assert "purgeline.warehouse.features.direction.volume" in find_imported_modules(
        FEATURES["z_effort_15m"].compute.__module__
    )


def test_undeclared_split_is_not_treated_as_return(bars):
    is_after_split = pl.int_range(pl.len()) >= 1000
    prices = pl.col("open", "high", "low", "close")
    split_bars = bars.with_columns(
        prices / pl.when(is_after_split).then(4).otherwise(1), suspect=(pl.int_range(pl.len()) == 1000).cast(pl.Float64)
    )
    features = DIRECTION_SETS["microstructure"](MINUTE_CALENDAR)
    bps_feature_names = [feature.name for feature in features if feature.unit == "bps"]
    rows = build_table(split_bars, features)
    assert np.nanmax(np.abs(rows.select(bps_feature_names).to_numpy())) < 1000
    assert rows[1005, "range_position_15m"] is None
    assert rows[1005, "volatility_15m"] == pytest.approx(build_table(bars, features)[1005, "volatility_15m"], abs=0.3)
