import shutil
from copy import copy
from datetime import timedelta

import polars as pl
import pytest
import yaml

from helpers.bar_feed import DAY, WEEKLY, SimulatedFeed
from helpers.builders import build_assets, configure_workspace, edit_bars
from helpers.irregular_csv import copy_workspace
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.archived_lineage import split_into_aligned_chunks
from purgeline.warehouse.lock import edit_study_pins, read_lock
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.splits.split_plan import Fold, RolePeriod


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    feed = SimulatedFeed(tmp_path_factory.mktemp("served"), WEEKLY, days=30, market=Market(days=50), stride=4)
    feed.run_nightly(30)
    feed.run_nightly(31)
    return feed


def test_issued_forecast_traces_to_original_bars_after_a_correction(served, tmp_path):
    workspace = copy_workspace(served.workspace, tmp_path)
    query = {"table": "forecasts", "symbol": "SIM2", "origin": served.anchor + DAY / 2}
    stored = served.read_table("forecasts").filter(symbol="SIM2", origin=query["origin"])
    original = workspace.trace("lab", verify=True, **query)
    bars = served.workspace.table("sim.bars")
    assert [forecast.values["q95"] for forecast in original.forecasts] == stored["q95"].to_list()
    assert (original.issued_at, original.verification.agrees, original.verification.retained) == (
        stored[0, "issued_at"],
        True,
        (),
    )
    assert original.labels

    (source,) = original.sources
    edit_bars(workspace.root / source.file, pl.col("ts") == original.reads[0].last, close=pl.col("high"))
    build_assets(workspace, "lab/monitoring")
    assert (
        workspace.trace("lab", **query | {"table": "features"}).features["volatility_96"]
        != original.features["volatility_96"]
    )
    shutil.rmtree(workspace.root / ".purgeline")
    retraced = workspace.trace("lab", verify=True, **query)
    assert (retraced.inputs, retraced.reads, retraced.sources, retraced.model) == (
        original.inputs,
        original.reads,
        original.sources,
        original.model,
    )
    assert (retraced.verification.agrees, retraced.verification.retained) == (True, (source.file,))
    candle = workspace.tracer.candles(retraced, before=1).row(0, named=True)
    assert candle["close"] == bars.filter(symbol="SIM2", ts=original.reads[0].last)["close"].item()
    (row,) = workspace.tracer.source_rows("sim", source.file, candle["row"], sha256=source.sha256)
    assert row.values["close"] == candle["close"]


def test_as_of_selects_the_batch_and_an_off_stride_live_forecast_verifies(served, tmp_path):
    feed = copy(served)
    feed.workspace = workspace = copy_workspace(served.workspace, tmp_path)
    feed.bars = {workspace.root / "data" / path.name: rows for path, rows in served.bars.items()}
    origin = feed.advance_to_day(31 + 1 / 96)
    workspace.forecast("lab")
    live = workspace.trace("lab", table="forecasts", symbol="SIM1", origin=origin, verify=True)
    assert (live.verification.agrees, live.reads[0].rows + live.reads[0].missing) == (True, 97)
    with pytest.raises(DataError, match=r"by then\. Its first came at"):
        workspace.trace(
            "lab", table="forecasts", symbol="SIM1", origin=origin, as_of=live.issued_at - timedelta(seconds=2)
        )
    for as_of, expected_origin in (
        (live.issued_at, origin),
        (live.issued_at - timedelta.resolution, served.anchor + DAY),
    ):
        assert workspace.tracer.trace("lab", "SIM1", None, as_of=as_of).origin == expected_origin
    with pytest.raises(DataError, match="Nearest origins"):
        workspace.trace("lab", table="forecasts", symbol="SIM1", origin=origin + DAY)

    feed.run_nightly(45, refit=True)
    refit = feed.read_table("predictions").filter(pl.col("fold") > 0).row(-1, named=True)
    trace = workspace.trace("lab", model=refit["model"], symbol=refit["symbol"], origin=refit["origin"], verify=True)
    assert (trace.fold, trace.verification.agrees) == (refit["fold"], True)
    assert trace.model.training[1].end > live.model.training[1].end
    readers = workspace.tracer.bar("lab", "SIM1", origin - timedelta(minutes=15)).readers
    assert next(group.first for group in readers if (group.table, group.how) == ("forecasts", "input")) == origin


def test_forward_metric_is_hidden_if_only_its_labels_reach_into_a_holdout(served, tmp_path):
    workspace = copy_workspace(served.workspace, tmp_path)
    build_assets(workspace, "lab/metrics")
    assert workspace.tracer.metric("lab", "vol-table", "pinball", role="forward").rows
    start = workspace.table("lab.predictions")["origin"].max() + timedelta(minutes=15)
    fold = Fold(number=0, periods=(RolePeriod(role="holdout", start=start, end=start + DAY),))
    with edit_study_pins(workspace.root, "later") as pins:
        pins.geometry = read_lock(workspace.root).studies["lab"].geometry.model_copy(update={"folds": (fold,)})
    with pytest.raises(DataError, match="sealed holdout"):
        workspace.tracer.metric("lab", "vol-table", "pinball", role="forward")


def test_holdout_pinned_over_forward_rows_hides_their_losses(served, tmp_path):
    workspace = copy_workspace(served.workspace, tmp_path)
    query = {"symbol": "SIM1", "origin": served.anchor + DAY / 2, "model": "vol-table"}
    build_assets(workspace, "lab/metrics")
    assert workspace.trace("lab", **query).forecasts[0].losses
    settings = yaml.safe_load((workspace.root / "purgeline.yaml").read_text())
    settings["studies"]["later"] = settings["studies"]["lab"] | {"split": {"holdout": 0.1}}
    build_assets(configure_workspace(workspace.root, **settings), "later/splits")
    issued = workspace.trace("lab", table="forecasts", **query)
    assert [(forecast.outcome, forecast.losses) for forecast in issued.forecasts] == [(None, {})] * 3
    assert (issued.labels, issued.outcome.reads) == ((), ())
    with pytest.raises(DataError, match="sealed holdout"):
        workspace.trace("lab", **query)
    with pytest.raises(DataError, match="sealed holdout"):
        workspace.tracer.metric("lab", "vol-table", "pinball", role="forward")


def test_consecutive_forecast_batches_share_most_chunks():
    chunk_sets = [set(split_into_aligned_chunks(range(start, start + 7000))) for start in range(10**6, 10**6 + 1000)]
    for start, chunks in zip(range(10**6, 10**6 + 1000), chunk_sets, strict=True):
        assert sum(map(len, chunks)) == 7000 + start % 8
        assert (min(chunk.start for chunk in chunks), max(chunk.stop for chunk in chunks)) == (
            start - start % 8,
            start + 7000,
        )
    assert len(set.union(*chunk_sets)) < 1400
