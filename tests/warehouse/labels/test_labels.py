from math import log, sqrt

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.builders import CALENDAR_15M, make_bar_series, make_bars, parse_utc
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.labels.checks import find_first_label_mismatch
from purgeline.warehouse.labels.label import build_label_table
from purgeline.warehouse.labels.registry import LABEL_TYPES
from purgeline.warehouse.simulation.market import Market, simulate


def build_labels(bars, kind, horizon, calendar=CALENDAR_15M, **settings):
    label = LABEL_TYPES[kind](name=kind, **settings)
    return build_label_table(make_bar_series(bars, calendar, label.lookback, horizon), [label], [horizon], 1)


def compute_label_values(*arguments, **settings):
    return build_labels(*arguments, **settings)["value"].to_list()


def test_labels_past_last_bar_are_null():
    assert compute_label_values(make_bars([1, 2, 3, 4, 5]), "return", 2) == pytest.approx(
        [log(3), log(2), log(5 / 3), None, None]
    )
    assert compute_label_values(make_bars([1, 2, 3, 4, 5]), "sign", 2) == [1, 1, 1, None, None]


def test_origin_is_bar_close_and_label_ends_one_horizon_later():
    rows = build_labels(make_bars([1, 2, 3]), "return", 2)
    assert rows.select("origin", "ends_at").row(0) == (parse_utc("2024-01-01 00:15"), parse_utc("2024-01-01 00:45"))


def test_label_ending_in_outage_is_null():
    assert compute_label_values(make_bars([1, 2, *[None] * 6, 9]), "return", 1) == pytest.approx([log(2), None, None])


def test_missing_bar_within_horizon_nulls_only_labels_that_read_it():
    bars = make_bars([1, None, 3])
    assert compute_label_values(bars, "return", 2)[0] == pytest.approx(log(3))
    assert [
        compute_label_values(bars, kind, 2)[0]
        for kind in ("log_realized_volatility", "high_excursion", "traded_return")
    ] == [None] * 3


def test_realized_volatility_is_null_for_constant_price():
    expected = log(sqrt(log(2) ** 2 + log(3 / 2) ** 2))
    assert compute_label_values(make_bars([1, 2, 3, 3, 3]), "log_realized_volatility", 2)[:3] == pytest.approx(
        [expected, log(log(1.5)), None]
    )


def test_scaled_return_is_in_units_of_trailing_volatility():
    assert compute_label_values(make_bars([1, 2, 1, 2, 16]), "scaled_return", 1, window=2)[3] == pytest.approx(3)


def test_sign_is_zero_within_no_trade_band():
    assert compute_label_values(make_bars([100, 100.05, 100.2, 100]), "sign", 1, band_bps=10) == [0, 1, -1, None]


def test_traded_return_starts_at_next_open():
    assert compute_label_values(make_bars([100, 110], open=[100, 105]), "traded_return", 1)[0] == pytest.approx(
        log(110 / 105)
    )


@pytest.mark.parametrize(
    ("high", "low", "outcome"), [(100.6, 98.9, -1), (101.2, 98.9, None), (101.2, 99.5, 1), (100.6, 99.5, 0)]
)
def test_barrier_touches_use_highs_and_lows(high, low, outcome):
    bars = make_bars([100, 100.5], high=[100, high], low=[100, low])
    assert compute_label_values(bars, "triple_barrier", 1, width_bps=100)[0] == outcome


def test_barrier_label_ends_at_first_touch():
    rows = build_labels(make_bars([100, 100, 102, 90, 100]), "triple_barrier", 4, width_bps=100)
    assert rows.select("value", "ends_at").row(0) == (1, parse_utc("2024-01-01 00:45"))


@pytest.mark.parametrize("horizon", [1, 2, 3, 5])
def test_excursions_span_exactly_the_horizon(horizon):
    bars = make_bars([10] * 7, high=[99, 11, 12, 13, 14, 15, 16], low=[1, 9, 8, 7, 6, 5, 4])
    assert compute_label_values(bars, "high_excursion", horizon)[0] == pytest.approx(log((10 + horizon) / 10))
    assert compute_label_values(bars, "low_excursion", horizon)[0] == pytest.approx(log((10 - horizon) / 10))


def test_step_returns_are_masked_independently():
    first_origin_rows = build_labels(make_bars([1, 2, None, 4, 8]), "step_return", 4).filter(
        pl.col("origin") == pl.col("origin").min()
    )
    assert first_origin_rows["horizon"].to_list() == [1, 2, 3, 4]
    assert first_origin_rows["value"].to_list() == pytest.approx([log(2), None, None, log(2)])


def test_intraday_label_past_early_close_is_null():
    market = Market(symbols=1, interval="1m", calendar="XNYS", start="2024-11-29", days=5, outages=0)
    rows = build_labels(
        next(simulate(market)), "return", 60, Dataset(files=(), interval="1m", calendar="XNYS").trading_calendar
    )
    non_null_rows = rows.filter(pl.col("origin").dt.day() == 29).drop_nulls()
    assert non_null_rows["origin"].max() == parse_utc("2024-11-29 17:00")  # This is noon in New York.


@given(st.sampled_from(sorted(LABEL_TYPES)), st.sampled_from([1, 3, 16, 288]), st.integers(0, 99))
def test_every_label_kind_matches_reference_implementation(kind, horizon, seed):
    bars = next(simulate(Market(symbols=1, days=8, outages=100, seed=seed)))
    rows = build_labels(bars, kind, horizon if kind != "step_return" else 3)
    assert find_first_label_mismatch(LABEL_TYPES[kind](name=kind), rows, bars, CALENDAR_15M, seed) is None


@pytest.mark.parametrize(
    "corruption",
    [
        pl.col("value").shift(),
        pl.col("value") * 100,
        pl.col("value").abs(),
        pl.col("value").exp() - 1,
        pl.col("value").fill_null(0),
    ],
)
def test_reference_implementation_detects_corrupted_labels(corruption):
    bars = next(simulate(Market(symbols=1, days=1, outages=2000)))
    rows = build_labels(bars, "return", 16).with_columns(corruption)
    mismatches = (
        find_first_label_mismatch(LABEL_TYPES["return"](name="return"), rows, bars, CALENDAR_15M, seed)
        for seed in range(3)
    )
    assert "The bars give" in next(filter(None, mismatches))
