"""Compares thirty nightly runs, which include a corrected old bar and a new symbol, with one full rebuild."""

import shutil

import polars as pl
import pytest

import purgeline
from helpers.bar_feed import DAY, WEEKLY, SimulatedFeed
from helpers.builders import build_assets
from purgeline.planning.rebuild_limit import check_rebuild_limit
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.workspace.graph import WorkspaceGraph

pytestmark = pytest.mark.slow

# The runs cross a year boundary, where a new block begins.
MARKET = Market(start="2023-09-25", days=120, interval="30m", symbols=1)
INITIAL_DAYS = 80
CORRECTION_NIGHT = 12
NEW_SYMBOL_NIGHT = 20
WEEK_GAP_NIGHT = 25
ASSETS = ["sim", "lab/promotions", "lab/monitoring", "lab/significance", "lab/holdout"]
# These tables record when events happened, so a rebuild cannot reproduce them.
HISTORY_TABLES = {"lab.forecasts", "lab.folds", "lab.monitoring", "lab.drift"}


def test_nightly_runs_preserve_earlier_predictions_and_match_full_rebuild(tmp_path):
    root = tmp_path / "nightly"
    feed = SimulatedFeed(root, WEEKLY, days=INITIAL_DAYS, market=MARKET, horizons=[2], regimes=[], features=[])
    workspace = feed.workspace
    day = INITIAL_DAYS
    build_assets(workspace, *ASSETS)
    initial_lock = (root / "purgeline.lock").read_text()
    predictions = feed.read_table("predictions")
    issued = None
    for night in range(1, 31):
        day += 7 if night == WEEK_GAP_NIGHT else 1
        if night == CORRECTION_NIGHT:
            path, bars = next(iter(feed.bars.items()))
            is_corrected_bar = pl.col("ts") == feed.start + 20 * DAY
            feed.bars[path] = bars.with_columns(
                pl.col("close", "high") * pl.when(is_corrected_bar).then(1.05).otherwise(1)
            )
        if night == NEW_SYMBOL_NIGHT:
            feed.bars[root / "data" / "SIM2.parquet"] = next(simulate(MARKET.model_copy(update={"first_symbol": 2})))
        feed.advance_to_day(day)
        if night in (1, CORRECTION_NIGHT, NEW_SYMBOL_NIGHT, WEEK_GAP_NIGHT):
            check_rebuild_limit(graph := WorkspaceGraph(root), graph.steps, 0.01)
        built = build_assets(workspace, *ASSETS)
        if night % 7 == 0:
            workspace.gc(grace="0m")

        previous_rows = predictions
        predictions = feed.read_table("predictions")
        assert predictions["origin"].max() == feed.start + day * DAY
        changed = previous_rows.join(predictions, on=previous_rows.columns, how="anti", nulls_equal=True)
        retrained = [key for key in built if "/models/" in key or key == "lab/significance"]
        assert bool(changed.height) == bool(retrained) == (night == CORRECTION_NIGHT), night
        if night == NEW_SYMBOL_NIGHT:
            # The latest block of the first symbol, and both blocks of the new symbol.
            assert built["sim/bars"] == built["lab/features"] == 1 + 2
        previous_rows = issued
        issued = feed.read_table("forecasts")
        assert previous_rows is None or issued.head(previous_rows.height).equals(previous_rows)

    assert (root / "purgeline.lock").read_text() == initial_lock
    assert predictions["fold"].n_unique() == 1 + 6
    assert workspace.verify().faults == []
    rebuilt_root = shutil.copytree(root, tmp_path / "rebuilt", ignore=shutil.ignore_patterns(".purgeline", "records"))
    build_assets(rebuilt_workspace := purgeline.open(rebuilt_root), *ASSETS)
    assert rebuilt_workspace.tables() == workspace.tables()
    assert [
        name
        for name in set(rebuilt_workspace.tables()) - HISTORY_TABLES
        if not rebuilt_workspace.table(name).equals(workspace.table(name))
    ] == []
