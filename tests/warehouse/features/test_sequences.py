"""Bucket features compared with explicitly calculated values."""

from datetime import timedelta
from math import log, sqrt

import numpy as np
import polars as pl
import pytest

from helpers.builders import make_bar_series, make_bars, parse_utc
from purgeline.ml.models.sequences import LOG_RETURN_COLUMNS
from purgeline.warehouse.arrays import to_time_column
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.schedule import load_schedule
from purgeline.warehouse.features.sequences import (
    SEQUENCE_COLUMNS,
    compute_bucket_features,
    find_bucket_ends,
    get_bucket_lookback,
)
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.warehouse.timestamps import MINUTE, to_microseconds

MINUTE_CALENDAR = ContinuousCalendar(MINUTE)


def build_bucket_table(bars, calendar, bucket_size):
    bar_series = make_bar_series(bars, calendar, before=get_bucket_lookback(calendar, bucket_size))
    indices = find_bucket_ends(calendar, bar_series.block_slots, bucket_size) - bar_series.slots.start
    return pl.DataFrame(
        {"origin": to_time_column(bar_series.get_close_times(indices))}
        | compute_bucket_features(bar_series, indices, bucket_size)
    )


def test_missing_bar_counts_as_gap_and_empty_bucket_is_nan():
    closes = [100] * 5 + [101, None, 104, 103, 105] + [None] * 5 + [110] * 5
    opens = [100] * 5 + [100, None, 102, 104, 103] + [None] * 5 + [108] + [110] * 4
    highs = [close and max(close, open_price) + 1 for close, open_price in zip(closes, opens, strict=True)]
    lows = [close and min(close, open_price) for close, open_price in zip(closes, opens, strict=True)]
    bars = make_bars(closes, interval=timedelta(minutes=1), open=opens, high=highs, low=lows)
    _, partial_bucket, empty_bucket, next_bucket = (
        build_bucket_table(bars, MINUTE_CALENDAR, 5).drop("origin").to_dicts()
    )
    returns = [log(101 / 100), log(104 / 102), log(103 / 104), log(105 / 103)]
    expected = {
        "return": sum(returns),
        "gap": log(102 / 101),
        "range": log(106 / 100),
        "upper_wick": log(106 / 105),
        "lower_wick": 0,
        "volatility": sqrt(sum(value**2 for value in returns)),
        "relative_volume": 0,
        "session_trend": sum(returns) / sqrt(sum(value**2 for value in returns)),
        "elapsed": 0,
        "missing": 0.2,
        "after_gap": 1,
        "opens_session": 0,
    }
    assert {name: partial_bucket[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert np.isnan(list(empty_bucket.values())).all()
    assert (next_bucket["return"], next_bucket["gap"], next_bucket["elapsed"]) == pytest.approx(
        (log(110 / 108), log(108 / 105), log(2))
    )


def test_buckets_start_at_session_open_and_early_close_ends_short_bucket():
    market = Market(symbols=1, interval="1m", calendar="XNYS", start=parse_utc("2024-11-27"), days=6, outages=0)
    bars = next(simulate(market))
    calendar = ExchangeCalendar(load_schedule("XNYS"), MINUTE)
    bars = bars.with_columns(
        pl.col("open", "high", "low", "close") * (1 + 0.01 * (pl.col("ts") > parse_utc("2024-12-01")))
    )
    rows = build_bucket_table(bars, calendar, 60).filter(
        pl.col("origin").is_between(parse_utc("2024-11-29"), parse_utc("2024-12-02 16:00"))
    )
    assert rows["origin"].dt.to_string("%d %H:%M").to_list() == [
        "29 15:30",
        "29 16:30",
        "29 17:30",
        "29 18:00",
        "02 15:30",
    ]
    assert rows["opens_session"].to_list() == [1, 0, 0, 0, 1]
    assert rows["missing"].to_list() == [0] * 5
    assert rows["gap"].to_list() == pytest.approx([0, 0, 0, 0, log(1.01)], abs=1e-7)
    assert rows["elapsed"][1:].to_list() == pytest.approx([0, 0, log(0.5), log(69.5)])
    short_bucket_bars = bars.filter(
        pl.col("ts").is_between(parse_utc("2024-11-29 17:30"), parse_utc("2024-11-29 18:00"))
    )
    assert rows[3, "return"] == pytest.approx(log(short_bucket_bars[-1, "close"] / short_bucket_bars[0, "open"]))
    assert to_microseconds(short_bucket_bars[-1, "ts"]) == to_microseconds(rows[3, "origin"]) - MINUTE


def test_only_return_unit_columns_scale_with_volatility():
    low_volatility, high_volatility = (
        build_bucket_table(
            next(simulate(Market(symbols=1, interval="1m", days=2, daily_volatility=volatility))), MINUTE_CALENDAR, 5
        )
        for volatility in (0.01, 0.03)
    )
    scaled_columns = [
        name for name in SEQUENCE_COLUMNS if high_volatility[name].abs().sum() > 2 * low_volatility[name].abs().sum()
    ]
    assert {*scaled_columns, "gap"} == set(LOG_RETURN_COLUMNS)
    assert len(SEQUENCE_COLUMNS) == 15
