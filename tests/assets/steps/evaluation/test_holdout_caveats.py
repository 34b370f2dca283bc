"""The caveats of the holdout's refit folds."""

import polars as pl

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

LATE_FEATURE = """
    @purgeline.feature(lookback=0)
    def late(bars):
        return pl.when(pl.col("ts").dt.day() >= 17).then(pl.col("close"))
"""


def test_a_feature_that_only_the_refit_has_values_for_is_no_caveat_on_the_holdout(tmp_path):
    """The validation fit trains until 13 January, and the holdout refit until 25 January."""
    model = {"name": "table", "type": "lightgbm", "features": ["late", "volatility_16"]}
    split = {"scheme": "walk-forward", "folds": 1, "validation": 0.4, "holdout": 0.2}
    study = {"models": [model], "horizons": [1], "levels": [0.5], "stride": 1, "split": split}
    workspace = create_plugin_workspace(tmp_path, LATE_FEATURE, market=Market(days=30, symbols=1), **study)
    build_assets(workspace, "lab/metrics")
    graph = WorkspaceGraph(tmp_path)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "table", "final", again=False)
    build_assets(workspace, "lab/holdout")
    caveats = workspace.table("lab.metrics").filter(model="table").select(pl.col("role").cast(pl.String), "caveat")
    assert set(caveats.rows()) == {("validation", "no value in training for late"), ("holdout", None)}
