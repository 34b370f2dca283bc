import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, create_simulated_workspace
from purgeline.ml.scores import catalog
from purgeline.ml.scores.losses import RowLoss, get_forecast_location
from purgeline.ml.scores.metric import make_mean_metric
from purgeline.ml.scores.registry import find_metric
from purgeline.warehouse.report.formatting import format_score_table


def compute_absolute_error(inputs):
    location = get_forecast_location(inputs.forecast, inputs.levels)
    return None if location is None else np.abs(inputs.truth - location)


@pytest.fixture
def mae_metric():
    metric = make_mean_metric("mae", RowLoss("absolute error", compute_absolute_error), "percent")
    catalog.METRICS.append(metric)
    yield
    catalog.METRICS.remove(metric)


def test_registered_lower_is_better_metric_ranks_tests_formats_and_traces(tmp_path, mae_metric):
    workspace = create_simulated_workspace(tmp_path, ranking={"by": "mae", "beside": ["mae", "pinball"]}, horizons=[4])
    build_assets(workspace, "lab/report")
    rows = (
        workspace.table("lab.predictions")
        .filter(role="validation")
        .join(workspace.table("lab.labels"), ["symbol", "origin", "target", "horizon"])
        .with_columns(error=(pl.col("value") - pl.col("q50")).abs())
        .drop_nulls("error")
    )
    expected = dict(rows.group_by("model").agg(pl.mean("error")).sort("error").rows())
    assert len(set(expected.values())) > 1

    report = workspace.report("lab")
    for table in (report.leaderboard, report.all_runs):
        assert table["model"].to_list() == list(expected)
        assert table["mae"].to_list() == pytest.approx(list(expected.values()))
        assert ((table["low"] < table["mae"]) & (table["mae"] < table["high"])).all()
    assert report.leaderboard.columns == ["model", "mae", "low", "high", "pinball", "rows"]
    best_score = f"{min(expected.values()):.2%}"
    assert format_score_table(report.leaderboard, find_metric).cells[0][1] == best_score
    assert f">{best_score}<" in (tmp_path / ".purgeline/reports/lab.html").read_text()

    (test,) = workspace.table("lab.significance").filter(model="vol-table", baseline="marginal").to_dicts()
    assert test["loss"] == "absolute error"
    assert test["skill"] == pytest.approx(1 - expected["vol-table"] / expected["marginal"])

    trace = workspace.tracer.metric("lab", "vol-table", "mae", limit=3)
    worst = rows.filter(model="vol-table").sort("error", descending=True).head(3)
    assert trace.loss == "absolute error"
    assert [(row.symbol, row.origin) for row in trace.rows] == worst.select("symbol", "origin").rows()
