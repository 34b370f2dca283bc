from datetime import timedelta

import numpy as np
import pytest

from helpers.builders import CALENDAR_15M, make_bar_series, make_bars, parse_utc
from purgeline.warehouse.features.feature import build_feature_table
from purgeline.warehouse.features.quantile.registry import QUANTILE_SETS
from purgeline.warehouse.features.quantile.seasonality import make_seasonal_range_feature

FEATURES = {feature.name: feature for build_set in QUANTILE_SETS.values() for feature in build_set(CALENDAR_15M)}


def compute_last_value(feature, bars):
    return build_feature_table(make_bar_series(bars, before=feature.lookback), [feature], 1)[-1, feature.name]


def test_each_feature_matches_numpy_reference():
    rng = np.random.default_rng(0)
    close = 100 * np.exp(rng.normal(0, 0.01, 200).cumsum())
    high = close * rng.uniform(1, 1.02, 200)
    low = close * rng.uniform(0.98, 1, 200)
    volume = rng.uniform(1, 9, 200)
    returns = np.diff(np.log(close))
    expected = {
        "volatility_16": np.log(np.sqrt(np.mean(returns[-16:] ** 2))),
        "range_8": np.log(np.log(high / low)[-8:].mean()),
        "trend_4": returns[-4:].sum() / (2 * np.sqrt(np.mean(returns[-96:] ** 2))),
        "volume_4_96": np.log(volume[-4:].mean() / volume[-96:].mean()),
        "channel_16": np.log(np.log(high[-16:].max() / low[-16:].min())),
        "channel_place_16": (close[-1] - low[-16:].min()) / (high[-16:].max() - low[-16:].min()),
    }
    bars = make_bars(list(close), high=high, low=low, volume=volume)
    assert {name: compute_last_value(FEATURES[name], bars) for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("origin", "name", "expected"),
    [
        ("2024-01-10 11:00", "new_york_sin", 1),
        ("2024-07-10 10:00", "new_york_sin", 1),
        ("2024-01-10 06:00", "day_sin", 1),
        ("2024-01-10 06:30", "hour_cos", -1),
        ("2024-01-11 12:00", "week_cos", -1),
        ("2024-01-13 00:15", "weekend", 1),
        ("2024-01-12 23:45", "weekend", 0),
    ],
)
def test_time_features_have_expected_values_at_known_origins(origin, name, expected):
    assert compute_last_value(
        FEATURES[name], make_bars([1], start=parse_utc(origin) - timedelta(minutes=15))
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bar_count", "window", "expected_range"), [(328, 4, 5), (332, 4, 1), (332, -4, 5), (327, 1, 1)]
)
def test_seasonal_range_reflects_daily_spike_in_next_and_last_windows(bar_count, window, expected_range):
    ranges = np.where(np.isin(np.arange(bar_count) % 96, range(40, 44)), 0.05, 0.01)
    actual = compute_last_value(
        make_seasonal_range_feature("day", 96, 2, window), make_bars([1] * bar_count, high=np.exp(ranges))
    )
    assert actual == pytest.approx(np.log(expected_range / ((92 + 4 * 5) / 96)), rel=1e-5)


def test_seasonal_window_longer_than_cycle_reads_no_future_bars():
    feature = make_seasonal_range_feature("day", 1, 3, 16)
    high = np.linspace(1.01, 1.5, 80)
    full_table = build_feature_table(
        make_bar_series(make_bars([1] * 80, high=high), before=feature.lookback), [feature], 1
    )
    assert full_table[59, feature.name] == compute_last_value(feature, make_bars([1] * 60, high=high[:60]))
