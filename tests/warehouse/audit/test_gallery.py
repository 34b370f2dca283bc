"""Deliberately leaky plugin features, written as typical mistakes. One run must flag all of them and no causal one."""

import re

import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace, create_simulated_workspace, edit_bars, parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market

CLOSE = "pl.col('close')"
RETURN = "pl.col('close').log().diff()"
HOUR = "pl.col('ts').dt.truncate('1h')"
DAY = "pl.col('ts').dt.date()"
NEXT_RETURN = f"{RETURN}.shift(-1)"

LOOK_AHEAD_FEATURES = {
    "one_bar_look_ahead": NEXT_RETURN,
    "forward_return": f"({CLOSE}.shift(-16) / {CLOSE}).log()",
    "next_open": f"pl.col('open').shift(-1) / {CLOSE}.shift(1)",
    "next_volume": "pl.col('volume').shift(-1)",
    "centred_window": f"{RETURN}.rolling_mean(9, center=True, min_samples=1)",
    "whole_sample_z_score": f"({RETURN} - {RETURN}.mean()) / {RETURN}.std()",
    "whole_sample_rank": "pl.col('volume').rank() / pl.col('volume').count()",
    "share_of_the_all_time_high": f"{CLOSE} / {CLOSE}.max()",
    "backward_fill": f"pl.when(pl.col('ts').dt.minute() == 45).then({CLOSE}).backward_fill() / {CLOSE}",
    "backward_filled_warm_up": f"{RETURN}.rolling_std(20).backward_fill()",
    "interpolation": f"pl.when(pl.col('ts').dt.minute() == 0).then({CLOSE}).interpolate() / {CLOSE}",
    "coarse_bar_joined_on_its_open": f"{CLOSE}.last().over({HOUR}) / {CLOSE}",
    "todays_high": f"pl.col('high').max().over({DAY}) / {CLOSE}",
    "share_of_todays_volume": f"pl.col('volume') / pl.col('volume').sum().over({DAY})",
    "look_ahead_at_some_hours": f"pl.when(pl.col('ts').dt.hour() == 13).then({NEXT_RETURN}).otherwise({RETURN})",
    "look_ahead_on_one_bar_a_day": (
        f"pl.when(pl.col('ts').dt.strftime('%H%M') == '0745').then({NEXT_RETURN}).otherwise({RETURN})"
    ),
    "look_ahead_on_sunday_night": (
        f"pl.when(pl.col('ts').dt.strftime('%a%H') == 'Sun22').then({NEXT_RETURN}).otherwise({RETURN})"
    ),
    "look_ahead_at_crashes_only": f"({NEXT_RETURN}.abs() > 0.2).fill_null(False)",
    "next_bar_is_missing": f"{CLOSE}.shift(-1).is_null()",
    "weak_look_ahead": f"{RETURN} + 0.001 * {NEXT_RETURN}.fill_null(0)",
    "reversed_smoothing": f"{RETURN}.fill_null(0).reverse().ewm_mean(span=5).reverse()",
}
EXCESS_LOOKBACK_FEATURES = {
    "window_longer_than_declared": f"{RETURN}.rolling_std(60, min_samples=2)",
    "lag_longer_than_any_warm_up": f"{CLOSE} / {CLOSE}.shift(2000)",
    "slow_ewm_decay": f"{RETURN}.fill_null(0).ewm_mean(span=200)",
    # This also reads the future, but at its extreme value the full history reproduces it.
    "winsorised_on_all_rows": f"{RETURN}.clip({RETURN}.quantile(0.001), {RETURN}.quantile(0.999))",
    "running_total": "pl.col('volume').cum_sum()",
}
CAUSAL_FEATURES = {
    "momentum": f"({CLOSE} / {CLOSE}.shift(24)).log()",
    "trailing_z_score": f"({RETURN} - {RETURN}.rolling_mean(24)) / {RETURN}.rolling_std(24)",
    "forward_fill": f"pl.when(pl.col('ts').dt.minute() == 45).then({CLOSE}).forward_fill(8) / {CLOSE}",
    "high_of_the_hour_so_far": f"pl.col('high').cum_max().over({HOUR}) / {CLOSE}",
    "hour": "pl.col('ts').dt.hour()",
    "fast_ewm_decay": f"{RETURN}.fill_null(0).ewm_mean(span=2)",
    "constant": f"{CLOSE} * 0",
}


@pytest.fixture(scope="module")
def audit_findings(tmp_path_factory):
    """Map each feature that the audit flags to the kind of its violation."""
    expressions = LOOK_AHEAD_FEATURES | EXCESS_LOOKBACK_FEATURES | CAUSAL_FEATURES
    source = "".join(
        f"@purgeline.feature(lookback=24)\ndef {name}(bars): return {expression}\n"
        for name, expression in expressions.items()
    )
    market = Market(symbols=1, days=45, outages=40)
    workspace = create_plugin_workspace(
        tmp_path_factory.mktemp("leaky_features"), source, market=market, extra_features=list(expressions)
    )
    with pytest.raises(DataError, match="The causality check failed") as exception_info:
        build_assets(workspace, "lab/features")
    assert "lab.features" not in workspace.tables()
    pattern = r"(\w+) (reads the future|looks back further than it declared): its value for SIM1 at origin 2024-"
    return dict(re.findall(pattern, str(exception_info.value)))


@pytest.mark.parametrize("name", LOOK_AHEAD_FEATURES)
def test_look_ahead_feature_is_flagged(audit_findings, name):
    assert audit_findings.get(name) == "reads the future"


@pytest.mark.parametrize("name", EXCESS_LOOKBACK_FEATURES)
def test_feature_exceeding_declared_lookback_is_flagged(audit_findings, name):
    assert audit_findings.get(name) == "looks back further than it declared"


def test_causal_features_are_not_flagged(audit_findings):
    assert set(audit_findings) <= {*LOOK_AHEAD_FEATURES, *EXCESS_LOOKBACK_FEATURES}


def test_block_starting_with_constant_prices_passes_audit(tmp_path):
    market = Market(symbols=1, interval="1m", start="2024-03-30", days=3, outages=0)
    workspace = create_simulated_workspace(
        tmp_path, market, {"until": "2024-04-01 01:00"}, recipe="minute-direction", models=[]
    )
    constant_prices = dict.fromkeys(("open", "high", "low", "close"), pl.lit(100.1))
    edit_bars(tmp_path / "data" / "SIM1.parquet", pl.col("ts") >= parse_utc("2024-03-31 23:30"), **constant_prices)
    assert build_assets(workspace, "lab/features")["lab/features"] == 2
