import polars as pl
import pytest

from helpers.builders import CALENDAR_15M, make_bar_series
from purgeline.warehouse.audit.alignment import find_first_misalignment
from purgeline.warehouse.features.feature import build_feature_table
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.labels.label import build_label_table
from purgeline.warehouse.labels.returns import ReturnLabel
from purgeline.warehouse.simulation.market import Market, simulate


@pytest.mark.parametrize(
    ("mutation", "expected_message"),
    [
        (pl.col("return_15m"), None),
        (pl.col("return_15m").shift(), "return_15m of SIM1 at 2024-01-01 00:30 is None"),
        (pl.col("return_15m") * 1.000001, "but the label that ends there"),
        (pl.col("origin").reverse(), "not have the same origins"),
    ],
)
def test_misalignment_is_reported_only_when_features_differ_from_labels(mutation, expected_message):
    bar_series = make_bar_series(next(simulate(Market(days=9, outages=200))), before=300, after=3)
    definitions = FEATURE_SETS["microstructure"](CALENDAR_15M)
    labels = build_label_table(bar_series, [ReturnLabel(name="return")], [1, 3], 1)
    error = find_first_misalignment(
        build_feature_table(bar_series, definitions, 1).with_columns(mutation), labels, definitions
    )
    if expected_message:
        assert expected_message in error
    else:
        assert error is None
