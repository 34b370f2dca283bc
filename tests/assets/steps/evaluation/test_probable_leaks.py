"""Tests that a model with an implausible score or a failed placebo neither leads nor serves."""

import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace, create_simulated_workspace
from purgeline.assets.steps.evaluation import control_refit
from purgeline.ml.scores.controls import plant_decodable_target
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.controls import summarize_controls
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

MARKET = Market(days=150, symbols=1, interval="1h", outages=0)
PLACEBOS = ["time_shift", "independent"]
ORACLE = """
@purgeline.model("oracle")
class Oracle(purgeline.ArrayModel):
    def needs(self):
        return purgeline.Needs(kinds=(self.task.kind,))

    def fit(self, fit, stop):
        {precondition}
        self.state = {{"unused": np.zeros(1)}}

    def predict(self, inputs):
        bars = pl.read_parquet({path!r})
        returns = np.diff(np.log(bars["close"].to_numpy()), prepend=np.log(100))
        returns += 0.3 * returns.std() * np.random.default_rng(0).standard_normal(len(returns))
        indices = np.searchsorted(bars["ts"].to_physical().to_numpy(), inputs.origin)
        future = returns[np.minimum(indices, len(returns) - 1), None]
        return purgeline.Forecast({forecast})
"""
QUANTILES = "quantiles=future[..., None] + 0.002 * (np.array(self.task.levels) - 0.5)"
FORECAST_BY_RECIPE = {
    "hourly-direction": "p_up=0.5 + 0.4 * np.sign(future)",
    "quantile-probes": "point=future",
    "intraday-paths": "steps=purgeline.Steps(future, 0 * future + 0.002, 0 * future + 5)",
}


def create_oracle_workspace(root, forecast=QUANTILES, precondition="", **study):
    source = ORACLE.format(path=str(root / "data" / "SIM1.parquet"), forecast=forecast, precondition=precondition)
    defaults = {"models": ["oracle"], "horizons": [1], "stride": 1, "regimes": [], "subgroups": [], "costs_bps": []}
    split = {"scheme": "static", "validation": 0.3, "holdout": 0}
    return create_plugin_workspace(root, source, market=MARKET, split=split, **defaults | study)


@pytest.mark.parametrize("recipe", FORECAST_BY_RECIPE)
def test_noisy_oracle_is_ranked_last_and_placebos_run_in_every_recipe(tmp_path, recipe):
    workspace = create_oracle_workspace(
        tmp_path, FORECAST_BY_RECIPE[recipe], recipe=recipe, finalist="oracle", controls=PLACEBOS
    )
    build_assets(workspace, "lab/controls")
    graph = WorkspaceGraph(tmp_path)
    metrics = graph.studies["lab"].evaluation.metrics
    board = metrics.get_leaderboard(graph.context, graph.context.get_current_manifest(metrics))
    assert board["caveat"].to_list() == [None, "probable leak"]
    assert board[-1, "model"] == "oracle"
    results = summarize_controls(workspace.table("lab.controls")).filter(model="oracle")
    assert dict(results["control", "result"].rows()) == dict.fromkeys(PLACEBOS, "passed")


def test_oracle_neither_leads_nor_serves_even_if_it_served_before(tmp_path):
    study = {"models": ["vol-table", "oracle"], "controls": PLACEBOS}
    workspace = create_oracle_workspace(tmp_path, audited=["oracle"], **study)
    build_assets(workspace, "lab/controls")
    assert set(workspace.forecast("lab")["model"]) == {"oracle"}

    workspace = create_oracle_workspace(tmp_path, **study)
    build_assets(workspace)
    report = workspace.report("lab")
    assert report.verdict[0].startswith("oracle is a probable leak: its auc")
    assert report.leaderboard[-1, "model"] == "oracle"
    assert set(report.all_runs["model"]) == {"marginal", "vol-table"}
    assert set(workspace.table("lab.controls")["model"]) == {"vol-table"}
    assert set(workspace.forecast("lab")["model"]) == {report.leaderboard[0, "model"]}
    assert "probable leak" in workspace.table("lab.folds")[-1, "reason"]

    with pytest.raises(DataError, match="cannot serve oracle, which is a probable leak"):
        create_oracle_workspace(tmp_path, serve="oracle", **study).forecast("lab")


def test_failed_placebo_blocks_serving_even_after_controls_are_turned_off(tmp_path, monkeypatch):
    monkeypatch.setitem(control_refit._PERTURBATIONS, "independent", plant_decodable_target)
    study = {"horizons": [1], "regimes": [], "costs_bps": [], "serve": "vol-table", "split": {"validation": 0.4}}
    build_assets(create_simulated_workspace(tmp_path, MARKET, controls=PLACEBOS, **study), "lab/controls")
    workspace = create_simulated_workspace(tmp_path, MARKET, **study)
    with pytest.raises(DataError, match=r"probable leak.*independent control"):
        workspace.forecast("lab")
    graph = WorkspaceGraph(tmp_path)
    assert [result[0] for result in graph.studies["lab"].report.read_ledger_status(graph.context).results] == [
        "marginal"
    ]


def test_skipped_controls_have_reasons(tmp_path):
    workspace = create_oracle_workspace(
        tmp_path,
        precondition="assert len(fit) > 200, 'too few rows'",
        finalist="oracle",
        control_rows=200,
        controls=["independent", "shuffled_embeddings"],
    )
    build_assets(workspace, "lab/controls")
    graph = WorkspaceGraph(tmp_path)
    assert graph.studies["lab"].evaluation.controls.describe_skipped_controls(graph.context)[1:] == [
        "The independent control was skipped on oracle: its refit failed: "
        "mine.py, line 11: AssertionError: too few rows.",
        "The shuffled_embeddings control was skipped on oracle: it reads no embeddings.",
        "The controls were skipped on marginal: it has no inputs.",
    ]


@pytest.mark.parametrize(("skill", "low", "result"), [(0.02, 0.005, "passed"), (0.2, 0.15, "failed")])
def test_placebo_fails_only_at_five_standard_errors(skill, low, result):
    row = {"control": "independent", "model": "m", "horizon": None, "metric": "skill", "value": skill, "low": low}
    controls = pl.DataFrame([row | {"high": 2 * skill - low}], schema_overrides={"horizon": pl.Int32})
    assert summarize_controls(controls)["result"].item() == result
