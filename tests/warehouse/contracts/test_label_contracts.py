import polars as pl
import pytest

from helpers.builders import make_bar_series
from purgeline.warehouse.contracts.labels import (
    LABEL_TOTALS_CONTRACT,
    build_label_totals_table,
    build_labels_contract,
    count_label_values,
)
from purgeline.warehouse.labels.label import build_label_table
from purgeline.warehouse.labels.returns import ReturnLabel, SignLabel
from purgeline.warehouse.simulation.market import Market, simulate

VALUE = pl.col("value")


def find_contract_violation(label, corruption):
    rows = build_label_table(
        make_bar_series(next(simulate(Market(days=3))), before=1, after=4), [label], [4], 1
    ).with_columns(corruption)
    results = (
        build_labels_contract([label], [4]).check_rows(rows),
        LABEL_TOTALS_CONTRACT.check_rows(build_label_totals_table([label], count_label_values(rows, [label]))),
    )
    return next((result.message for result in results if not result.passed), None)


@pytest.mark.parametrize("label", [ReturnLabel(name="return"), SignLabel(name="up", band_bps=10)])
def test_valid_labels_pass_contracts(label):
    assert find_contract_violation(label, VALUE) is None


@pytest.mark.parametrize(
    ("label", "corruption", "rule"),
    [
        (SignLabel(name="up"), VALUE.abs(), "both directions"),
        (SignLabel(name="up"), VALUE.abs() * 12.5, "holds only the classes"),
        (SignLabel(name="up"), VALUE.clip(0, 1), "both directions"),
        (ReturnLabel(name="return"), VALUE * 1e4, "usual size for their unit"),
        (ReturnLabel(name="return"), VALUE / 0, "finite"),
        (ReturnLabel(name="return"), VALUE * float("nan"), "finite"),
        (ReturnLabel(name="return"), pl.col("origin").alias("ends_at"), "ends after its origin"),
        (ReturnLabel(name="return"), pl.col("origin").reverse(), "in order"),
        (ReturnLabel(name="return"), pl.col("ends_at").shift(), "ends_at is never null"),
        (ReturnLabel(name="return"), pl.col("horizon") + 1, "the study's horizons"),
        (ReturnLabel(name="return"), VALUE.cast(pl.Float32), "Float64"),
    ],
)
def test_corrupted_labels_violate_expected_rule(label, corruption, rule):
    assert rule in find_contract_violation(label, corruption)


def test_violation_message_identifies_first_invalid_row():
    message = find_contract_violation(
        ReturnLabel(name="return"),
        pl.when(pl.int_range(pl.len()) == 4).then(float("inf")).otherwise(VALUE).alias("value"),
    )
    assert "1 of 288 rows" in message
    assert "symbol SIM1, origin 2024-01-01 01:15" in message
