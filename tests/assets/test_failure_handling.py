"""Tests that the failure of one model does not stop the others."""

import pytest

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.assets.engine import lifecycle
from purgeline.orchestration.launcher import RunFailedError
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

MODEL_SOURCE = """
@purgeline.model("mean")
class Mean(purgeline.ArrayModel):
    def fit(self, fit, stop):
        self.state = {{"mean": np.nanmean(fit.target, axis=0) + 1 // {divisor} * 0}}
    def predict(self, inputs):
        return purgeline.Forecast(point=np.tile(self.state["mean"], (len(inputs), 1)))
"""


def test_failed_model_fails_run_while_other_models_are_reported(tmp_path):
    def make_workspace(divisor):
        study = {"models": ["vol-table", "mean"], "horizons": [1], "regimes": [], "costs_bps": [0]}
        return create_plugin_workspace(
            tmp_path, MODEL_SOURCE.format(divisor=divisor), market=Market(symbols=1, days=60), **study
        )

    build_assets(make_workspace(1), "lab/metrics")
    with pytest.raises(RunFailedError, match=r"lab/models/mean: mine.py, line \d: ZeroDivisionError"):
        (workspace := make_workspace(0)).run()
    report = workspace.report("lab")
    assert sorted(report.leaderboard["model"]) == ["marginal", "vol-table"]
    assert report.verdict[0].startswith("mean failed")
    for table in ("predictions", "metrics", "backtests"):
        assert "mean" not in workspace.table(f"lab.{table}")["model"]
    graph = WorkspaceGraph(tmp_path)
    with pytest.raises(lifecycle.StaleInputError, match="lab/models/mean failed"):
        lifecycle.require_current(graph.context, [graph.get_study_steps("lab").predictions.fits["mean"]])

    assert build_assets(make_workspace(1), "lab/metrics") == {}
    assert "mean" in workspace.table("lab.metrics")["model"]
