"""The warnings about bars that a pinned split leaves out."""

from datetime import timedelta

import polars as pl
import pytest

from helpers.builders import START, build_assets, create_simulated_workspace
from purgeline.assets.steps.inputs.repin import repin_split
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

EARLIER_BARS = "the earlier bars of SIM1, from 2024-01-01 00:00, which came"
IS_LATE = pl.col("ts") >= START + timedelta(days=5)


@pytest.mark.parametrize(
    ("study", "symbol_count", "is_present_at_first", "expected"),
    [
        ({}, 1, IS_LATE, EARLIER_BARS),
        ({"split": {"scheme": "per-symbol"}}, 2, IS_LATE, EARLIER_BARS),
        ({"split": {"scheme": "walk-forward", "folds": 1, "window": "30d"}}, 1, IS_LATE, EARLIER_BARS),
        ({"min_coverage": 0.8}, 2, pl.col("ts").dt.hour() < 12, "SIM1, which reached `min_coverage`"),
        ({}, 2, IS_LATE, None),
        ({"split": {"scheme": "walk-forward", "folds": 1, "window": "4d"}}, 1, IS_LATE, None),
    ],
)
def test_added_history_is_reported_until_a_repin(tmp_path, caplog, study, symbol_count, is_present_at_first, expected):
    market = Market(days=25, symbols=symbol_count, outages=0)
    workspace = create_simulated_workspace(tmp_path, market, stride=1, horizons=[1], **study)
    path = tmp_path / "data" / "SIM1.parquet"
    bars = pl.read_parquet(path)
    bars.filter(is_present_at_first).write_parquet(path)
    build_assets(workspace, "lab/splits")
    bars.write_parquet(path)
    build_assets(workspace, "lab/splits")
    graph = WorkspaceGraph(tmp_path)
    repin_split(graph.context, graph.get_study_steps("lab").tables.splits)
    build_assets(workspace, "lab/splits")
    message = f"lab/splits leaves out {expected} after purgeline.lock was pinned. `purgeline repin lab` adds them."
    assert caplog.messages == ([message] if expected else [])
