import pytest

from helpers.irregular_csv import (
    CONFLICT_HOUR,
    DIVIDEND_HOUR,
    INVALID_OHLC_HOUR,
    NEW_FILE,
    OLD_FILE,
    SYMBOL,
    get_hour_timestamp,
)
from purgeline.warehouse.errors import DataError


def get_dependencies(workspace, hour_index, symbol=SYMBOL):
    trace = workspace.tracer.bar("lab", symbol, get_hour_timestamp(hour_index), "ridge")
    return {group.how: (group.first, group.last, group.forecasts) for group in trace.readers}


def test_bar_dependents_are_exactly_the_forecasts_whose_traces_include_it(irregular_workspace):
    tracer = irregular_workspace.tracer
    dependencies = get_dependencies(irregular_workspace, 730)
    for kind, get_provenance in (("input", lambda trace: trace), ("outcome", lambda trace: trace.outcome)):
        reads = {
            hour_index: get_provenance(tracer.trace("lab", SYMBOL, get_hour_timestamp(hour_index), "ridge")).reads[0]
            for hour_index in (726, 727, 730, 731, 732, 784, 785)
        }
        assert {
            hour_index: read.first <= get_hour_timestamp(730) <= read.last for hour_index, read in reads.items()
        } == {
            hour_index: dependencies[kind][0] <= get_hour_timestamp(hour_index) <= dependencies[kind][1]
            for hour_index in reads
        }
    assert "training" not in dependencies
    assert (
        get_dependencies(irregular_workspace, DIVIDEND_HOUR - 1)["input"]
        == get_dependencies(irregular_workspace, DIVIDEND_HOUR - 1)["training"]
    )


def test_training_bar_affects_every_forecast_unless_only_purged_rows_read_it(irregular_workspace):
    origins = irregular_workspace.table("lab.predictions").filter(model="ridge")["origin"]
    assert get_dependencies(irregular_workspace, 100) == {
        "training": (origins.min(), origins.max(), origins.n_unique())
    }
    # The last training row is 713, and its longest label ends with the bar that opens at 716.
    assert "training" in get_dependencies(irregular_workspace, 716)
    assert "training" not in get_dependencies(irregular_workspace, 717)
    assert get_dependencies(irregular_workspace, 710, "THIN") == {}


def test_bar_trace_lists_source_rows_or_the_cause_of_a_gap(irregular_workspace):
    tracer = irregular_workspace.tracer
    rows = tracer.bar("lab", SYMBOL, get_hour_timestamp(CONFLICT_HOUR)).rows
    assert [(row.file, row.left_out) for row in rows] == [(OLD_FILE, None), (NEW_FILE, "disagrees with another row")]
    gap = tracer.bar("lab", SYMBOL, get_hour_timestamp(INVALID_OHLC_HOUR))
    assert not gap.values
    assert "impossible OHLC" in gap.notes[0]
    with pytest.raises(DataError, match="nearest open at 2024-01-02 00:00 and 2024-01-02 01:00"):
        tracer.bar("lab", SYMBOL, "2024-01-02T00:10")


def test_cross_asset_features_make_other_symbols_depend_on_a_bar(recipe_workspace):
    bar = recipe_workspace.table("ceiling.predictions")["origin"].median().replace(second=0, microsecond=0)
    symbols_by_model = {
        group.model: group.symbols
        for group in recipe_workspace.tracer.bar("ceiling", "SIM2", bar).readers
        if group.how == "input"
    }
    assert symbols_by_model["logistic"] == ("SIM1", "SIM2", "SIM3")
    assert symbols_by_model.get("majority", ("SIM2",)) == ("SIM2",)
