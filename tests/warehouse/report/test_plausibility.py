"""Tests of the ceilings on validation scores."""

import polars as pl
import pytest

from purgeline.warehouse.contracts.study import METRIC_COLUMNS
from purgeline.warehouse.report.plausibility import find_implausible_scores


def is_implausible(target, metric, value, low, row_count, horizon=1, symbol_value=None, is_simulated=False):
    row = {"model": "m", "role": "validation", "target": target, "horizon": horizon, "metric": metric, "n": row_count}
    rows = [row | {"value": value, "low": low}]
    if symbol_value:
        rows.append(row | {"value": symbol_value, "slice": "symbol=A"})
    return "m" in find_implausible_scores(pl.LazyFrame(rows, METRIC_COLUMNS), ["return"], 1, 1, is_simulated)


@pytest.mark.parametrize(
    ("target", "metric", "value", "low", "row_count", "expected"),
    [
        ("return", "balanced_accuracy", 1.0, None, 30, True),
        ("return", "balanced_accuracy", 1.0, None, 10, False),
        ("return", "balanced_accuracy", 0.645, 0.635, 20_000, True),
        ("return", "balanced_accuracy", 0.645, 0.58, 200, False),
        ("return", "balanced_accuracy", 0.57, 0.569, 5_000_000, False),
        ("return", "centre_correlation", 0.6, 0.0, 20_000, False),
        ("return", "r2", 0.6, 0.55, 2000, True),
        ("volatility", "r2", 0.6, 0.55, 2000, False),
        ("volatility", "r2", 0.99, 0.98, 2000, True),
    ],
)
def test_limit_depends_on_target_and_sample_size(target, metric, value, low, row_count, expected):
    assert is_implausible(target, metric, value, low, row_count) == expected


def test_overlapping_outcomes_count_once():
    assert not is_implausible("return", "auc", 1.0, None, 500, horizon=100)


def test_simulation_may_plant_a_stronger_signal():
    assert not is_implausible("return", "balanced_accuracy", 0.68, 0.67, 20_000, is_simulated=True)


def test_volatility_r2_from_differences_between_symbols_is_plausible():
    assert not is_implausible("volatility", "r2", 0.97, 0.96, 20_000, symbol_value=0.5)
