import numpy as np
import polars as pl
import pytest

from purgeline.warehouse.errors import DataError

# Maps a metric name pattern to its formula in the mean losses of the model and of the baseline.
METRIC_FORMULAS = {
    "pinball|mse|brier|crps|energy": lambda loss, baseline_loss: loss,
    r"accuracy|accuracy_all_rows|coverage_\d+": lambda loss, baseline_loss: 1 - loss,
    "(pinball|brier|crps|energy|step_crps)_skill": lambda loss, baseline_loss: 1 - loss / baseline_loss,
    "accuracy_gain": lambda loss, baseline_loss: baseline_loss - loss,
}
METRIC_KEY_COLUMNS = ["model", "metric", "role", "fold", "horizon", "slice", "baseline"]


@pytest.mark.parametrize("study", ["lab", "probes", "minute", "hourly", "paths"])
def test_mean_row_loss_reproduces_the_metric(recipe_workspace, study):
    tracer = recipe_workspace.tracer
    scores = recipe_workspace.table(f"{study}.metrics").sample(fraction=1, shuffle=True, seed=0)
    for pattern, formula in METRIC_FORMULAS.items():
        matching_scores = scores.filter(pl.col("metric").str.contains(f"^({pattern})$"))
        for row in matching_scores.unique(
            ["metric", pl.col("horizon").is_null()], keep="first", maintain_order=True
        ).to_dicts():
            trace = tracer.metric(study, **{name: row[name] for name in METRIC_KEY_COLUMNS})
            assert formula(trace.mean_loss, trace.mean_baseline_loss) == pytest.approx(row["value"], abs=1e-6), row
            assert (trace.total, trace.value) == (row["n"], row["value"]), row


def test_every_metric_traces_to_a_prediction(recipe_workspace):
    tracer = recipe_workspace.tracer
    for study in ("lab", "minute", "paths"):
        for row in (
            recipe_workspace.table(f"{study}.metrics").unique("metric", keep="last", maintain_order=True).to_dicts()
        ):
            assert len(tracer.metric(study, **{name: row[name] for name in METRIC_KEY_COLUMNS}, limit=1).rows) == 1, row


def test_rows_are_sorted_by_descending_loss(recipe_workspace):
    rows = recipe_workspace.table("lab.predictions").filter(model="vol-table", horizon=4, symbol="SIM2")
    rows = rows.join(recipe_workspace.table("lab.labels"), ["symbol", "origin", "target", "horizon"]).drop_nulls(
        "value"
    )
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    errors = rows.select("value").to_numpy() - rows.select("q05", "q25", "q50", "q75", "q95").to_numpy()
    rows = rows.with_columns(loss=np.maximum(levels * errors, (levels - 1) * errors).mean(axis=1))
    expected = rows.sort("loss", descending=True)[2:7].select("origin", "q95", "value").rows()
    trace = recipe_workspace.tracer.metric(
        "lab", "vol-table", "pinball", horizon=4, slice="symbol=SIM2", limit=5, offset=2
    )
    assert [(row.origin, row.values["q95"], row.outcome) for row in trace.rows] == expected
    assert not recipe_workspace.tracer.metric("lab", "vol-table", "pinball", offset=10**30).rows


def test_unknown_metric_key_raises_with_valid_values(recipe_workspace):
    for query, expected_message in (
        ({"metric": "pinbal"}, "mean 'pinball'"),
        ({"horizon": 7}, "1, 4, 16"),
        ({"slice": "symbol=SIM"}, "SIM"),
    ):
        with pytest.raises(DataError, match=expected_message):
            recipe_workspace.tracer.metric("lab", "vol-table", **({"metric": "pinball"} | query))
