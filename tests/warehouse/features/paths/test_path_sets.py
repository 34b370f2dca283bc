from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from helpers.builders import make_bar_series, parse_utc
from purgeline.ml.models.paths.inputs import GLOBAL_FEATURE_NAMES
from purgeline.warehouse.arrays import to_time_column
from purgeline.warehouse.audit.causality import AuditedColumns, CausalityAudit
from purgeline.warehouse.audit.perturbations import InputPerturbations
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.schedule import load_schedule
from purgeline.warehouse.features.feature import build_feature_table, compute_feature_values
from purgeline.warehouse.features.paths.registry import PATH_SETS
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import MINUTE, to_microseconds

NEW_YORK_CALENDAR = ExchangeCalendar(load_schedule("XNYS"), MINUTE)
CONTINUOUS_CALENDAR = ContinuousCalendar(MINUTE)
WARM_UP_BARS = 7801


def build_path_features(calendar):
    return {feature.name: feature for build_set in PATH_SETS.values() for feature in build_set(calendar)}


def make_bars(calendar, start="2024-10-21", end="2024-12-04"):
    """Return random bars on `calendar` in which each session opens 1% above the previous close."""
    span = calendar.get_slot_range(to_microseconds(parse_utc(start)), to_microseconds(parse_utc(end)))
    slots = np.arange(span.start, span.stop)
    rng = np.random.default_rng(0)
    bar_returns = rng.normal(0, 4e-4, len(slots))
    gap = 0.01 * (calendar.get_session_offsets(slots) == 0)
    close = 100 * np.exp(np.cumsum(bar_returns + gap))
    open_price = close * np.exp(-bar_returns)
    prices = {
        "open": open_price,
        "high": np.maximum(open_price, close),
        "low": np.minimum(open_price, close),
        "close": close,
    }
    timestamps = to_time_column(calendar.get_open_times(slots))
    return pl.DataFrame({"symbol": "A", "ts": timestamps} | prices | {"volume": rng.uniform(1, 9, len(slots))})


def build_table(bars, calendar=NEW_YORK_CALENDAR):
    return build_feature_table(
        make_bar_series(bars, calendar, before=WARM_UP_BARS), build_path_features(calendar).values(), 15
    )


def get_row(rows, origin):
    return rows.filter(pl.col("origin") == parse_utc(origin)).row(0, named=True)


def test_feature_sets_have_sizes_and_names_expected_by_models():
    assert len(PATH_SETS["path-origin"](NEW_YORK_CALENDAR)) == 19
    assert tuple(feature.name for feature in PATH_SETS["path-global"](NEW_YORK_CALENDAR)) == GLOBAL_FEATURE_NAMES


def test_values_match_reference_that_excludes_overnight_returns():
    bars = make_bars(NEW_YORK_CALENDAR)
    row = get_row(build_table(bars), "2024-12-03 15:00")
    history = bars.filter(pl.col("ts") < parse_utc("2024-12-03 15:00"))
    returns = np.log(history["close"] / history["open"]).to_numpy()
    scale = np.sqrt(np.mean(returns[-390:] ** 2))
    expected = {
        "log_scale": np.log(scale),
        "rms_ratio_120": np.log(np.sqrt(np.mean(returns[-120:] ** 2)) / scale),
        "range_over_scale_30": np.log(np.abs(returns[-30:]).mean() / scale),
        "move_390": returns[-390:].sum() / scale / np.sqrt(390),
        "overnight_gap": 0.01 / scale / np.sqrt(390),
        "traded_value": np.log10((history["close"] * history["volume"])[-1950:].sum() / 5),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("calendar", "origin", "expected"),
    [
        (NEW_YORK_CALENDAR, "2024-11-27 17:30", (180, 210, 2)),
        (NEW_YORK_CALENDAR, "2024-11-29 17:30", (180, 30, 4)),
        (NEW_YORK_CALENDAR, "2024-11-29 18:00", (210, 0, 4)),
        (CONTINUOUS_CALENDAR, "2024-11-30 23:45", (1425, 15, 5)),
    ],
)
def test_calendar_features_handle_early_close_and_midnight(calendar, origin, expected):
    row = get_row(build_table(make_bars(calendar, "2024-11-26"), calendar), origin)
    assert (row["bars_since_open"], row["bars_to_close"], row["session_weekday"]) == expected


def test_scale_is_defined_for_sparse_bars_and_null_for_constant_prices():
    bars = make_bars(NEW_YORK_CALENDAR, "2024-11-26")
    sparse_row = get_row(build_table(bars.filter(pl.int_range(pl.len()) % 15 > 11)), "2024-12-03 20:00")
    assert np.exp(sparse_row["log_scale"]) == pytest.approx(4e-4, rel=0.25)
    constant_bars = bars.with_columns(pl.lit(5.0).alias(name) for name in ("open", "high", "low", "close"))
    assert build_table(constant_bars)["log_scale"].is_null().all()


@pytest.mark.parametrize(
    ("calendar", "start"), [(NEW_YORK_CALENDAR, "2024-10-21"), (CONTINUOUS_CALENDAR, "2024-11-27")]
)
def test_every_feature_passes_audit_with_missing_bars(calendar, start):
    bars = make_bars(calendar, start).sample(fraction=0.97, seed=0).sort("ts")
    features = build_path_features(calendar)
    bar_series = make_bar_series(bars, calendar, before=WARM_UP_BARS)
    stored = build_feature_table(replace(bar_series, block_slots=bar_series.block_slots[-1170:]), features.values(), 15)
    columns = AuditedColumns(
        lambda bar_series, indices, names: compute_feature_values(
            RollingWindows(bar_series, indices), map(features.get, names)
        ),
        {name: feature.lookback for name, feature in features.items()},
    )
    audit = CausalityAudit(
        columns, stored, InputPerturbations(bars, {}, calendar, WARM_UP_BARS, bar_series.slots.start)
    )
    audit.run(15, 0, probe_time_of_day=True)
    assert audit.probe_count > 5
    assert audit.leaks == {}
