import json
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from helpers.bar_feed import DAY, KEYS, QUANTILES, SimulatedFeed
from helpers.builders import build_assets, edit_bars, run_cli
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.simulation.market import Market

ADAPTIVE = {"name": "adaptive", "type": "adaptive-head", "params": {"epochs": 2}}


def assert_same_quantiles(live, batch):
    assert live.height
    actual, expected = (rows.select(*KEYS, *QUANTILES).sort(KEYS) for rows in (live, batch))
    assert_frame_equal(actual, expected, rel_tol=1e-5, abs_tol=1e-9)


@pytest.mark.parametrize("model", [{"name": "lightgbm"}, ADAPTIVE], ids=["features", "past outcomes"])
def test_live_forecast_matches_batch_forecast(tmp_path, model):
    feed = SimulatedFeed(tmp_path, models=[model], serve=model["name"], stride=4, days=60)
    build_assets(feed.workspace, "lab/metrics")
    latest = feed.advance_to_day(63.25)
    live = feed.workspace.forecast("lab")
    assert live["origin"].unique().to_list() == [latest]
    assert feed.read_table("features")["origin"].max() < latest

    build_assets(feed.workspace, "lab/predictions")
    assert_same_quantiles(live, feed.read_table("predictions").filter(model=model["name"], origin=latest))


def test_off_stride_live_forecast_matches_study_with_unit_stride(tmp_path):
    feed = SimulatedFeed(tmp_path / "sparse", stride=4)
    dense = SimulatedFeed(tmp_path / "dense", stride=1, fit_stride=4)
    for current_feed in (feed, dense):
        build_assets(current_feed.workspace, "lab/metrics")
        latest = current_feed.advance_to_day(61 + 1 / 96)
    live = feed.workspace.forecast("lab")
    build_assets(dense.workspace, "lab/predictions")
    batch = dense.read_table("predictions").filter(model="vol-table", origin=latest).sort(KEYS)
    assert live["origin"].unique().to_list() == [latest]
    assert live.sort(KEYS)["q95"].to_list() == pytest.approx(batch["q95"].to_list(), rel=0.1)


def test_forecast_command_warns_of_stale_bars_and_issues_origin_once(tmp_path):
    feed = SimulatedFeed(tmp_path)
    build_assets(feed.workspace, "lab/metrics")
    text_result = run_cli("forecast", "lab", cwd=tmp_path)
    json_result = run_cli("forecast", "lab", "--json", cwd=tmp_path)
    assert "are stale: the latest closed at 2024-03-01 00:00 UTC" in text_result.stderr
    assert "vol-table, version 1" in text_result.stdout
    rows = json.loads(json_result.stdout)
    assert {(row["stale"], row["late"], row["outcome_known"]) for row in rows} == {(True, True, False)}
    assert len(rows) == feed.read_table("forecasts").height == 2 * 3


def test_bars_are_stale_only_after_next_bar_closes(tmp_path, monkeypatch, caplog):
    feed = SimulatedFeed(tmp_path)
    build_assets(feed.workspace, "lab/metrics")
    for minutes, stale in ((14, False), (15, True)):
        now = int((feed.anchor + timedelta(minutes=minutes)).timestamp() * 1e6)
        monkeypatch.setattr("purgeline.assets.steps.serving.live_forecast.get_current_timestamp", lambda now=now: now)
        assert feed.workspace.forecast("lab")["stale"].unique().to_list() == [stale]
        assert ("stale" in caplog.text) == stale


def test_nightly_runs_issue_each_origin_once_and_never_rewrite_it(tmp_path):
    feed = SimulatedFeed(tmp_path, market=Market(days=100, outages=0))
    feed.run_nightly(60)
    feed.run_nightly(61)
    first = feed.read_table("forecasts")
    assert first.height == 2 * 96 * 3
    assert first["issued_at"].min() > datetime.now(UTC) - DAY
    # The bars end with the day, so an outcome was known if its horizon ended by then.
    assert first["outcome_known"].to_list() == (first["ends_at"] <= feed.anchor + DAY).to_list()
    assert (~first["outcome_known"]).sum() == 2 * (1 + 4 + 16)

    for path, rows in feed.bars.items():
        spike = pl.when(pl.col("ts") == feed.anchor + DAY / 2).then(1.05).otherwise(1)
        feed.bars[path] = rows.with_columns(pl.col("close", "high") * spike)
    feed.run_nightly(62)
    issued = feed.read_table("forecasts")
    assert issued.height == 2 * first.height
    assert_frame_equal(issued.head(first.height), first)
    batch = feed.read_table("predictions").filter(model="vol-table", role="forward")
    assert_same_quantiles(issued.tail(first.height), batch.filter(pl.col("origin") > feed.anchor + DAY))
    with pytest.raises(AssertionError):
        assert_same_quantiles(first, batch.filter(pl.col("origin") <= feed.anchor + DAY))
    assert feed.run_nightly(62) == {}


def test_served_model_stays_pinned_when_better_model_is_added(tmp_path):
    feed = SimulatedFeed(tmp_path, top={"schedule": {"nightly": "0 1 * * *"}}, serve=None, models=["marginal"])
    feed.run_nightly(60)
    feed.update_study(models=["vol-table"])
    feed.run_nightly(61)
    scores = feed.read_table("metrics").filter(
        pl.col("slice").is_null(), metric="pinball", role="validation", horizon=1
    )
    assert scores.sort("value")[0, "model"] == "vol-table"
    assert read_lock(tmp_path).studies["lab"].serve == "marginal"
    assert feed.read_table("forecasts")["model"].unique().to_list() == ["marginal"]


def test_invalid_new_bar_blocks_forecast(tmp_path):
    feed = SimulatedFeed(tmp_path)
    build_assets(feed.workspace, "lab/metrics")
    feed.advance_to_day(70)
    edit_bars(next(iter(feed.bars)), pl.col("ts") >= feed.anchor, close=-1.0)
    with pytest.raises(DataError, match="check failed"):
        feed.workspace.forecast("lab")
    assert "lab.forecasts" not in feed.workspace.tables()


def test_no_forecast_is_issued_inside_another_studys_holdout(tmp_path):
    feed = SimulatedFeed(tmp_path, days=80)
    build_assets(feed.workspace, "lab/metrics")
    (tmp_path / "purgeline.lock").write_text((tmp_path / "purgeline.lock").read_text().replace("  lab:", "  older:"))
    feed.advance_to_day(60)
    feed.update_study(split={"holdout": 0.1})
    feed.run_nightly(60)
    feed.run_nightly(75)
    assert feed.read_table("forecasts")["ends_at"].max() <= feed.start + 72 * DAY
    with pytest.raises(DataError, match="sealed holdout"):
        feed.workspace.forecast("lab")


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({}, "has not been built. Run `purgeline run lab` first"),
        ({"serve": None, "split": {"scheme": "unpurged"}}, "trains on times that it scores"),
        ({"serve": False}, "serve: false"),
        ({"serve": "vol-tabel"}, "Did you mean 'vol-table'"),
    ],
)
def test_forecast_raises_for_unservable_study(tmp_path, study, message):
    with pytest.raises(DataError, match=message):
        SimulatedFeed(tmp_path, **study).workspace.forecast("lab")


def test_forecast_raises_after_feature_code_changes(tmp_path):
    source = """
        @purgeline.feature(lookback=2)
        def change(bars):
            return bars["close"].diff()
    """
    feed = SimulatedFeed(
        tmp_path, source=source, models=["lightgbm"], serve="lightgbm", extra_features=["change"], stride=16
    )
    build_assets(feed.workspace, "lab/metrics")
    feed.workspace.forecast("lab")
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace(".diff()", ".pct_change()"))
    with pytest.raises(DataError, match="lab/features is older than its settings, code or inputs"):
        feed.workspace.forecast("lab")


def test_horizon_past_session_close_logs_warning(tmp_path, caplog):
    market = Market(days=100, calendar="XNYS", outages=0)
    feed = SimulatedFeed(tmp_path, market=market, horizons=[1, 4], dataset={"timezone": "UTC"})
    build_assets(feed.workspace, "lab/metrics")
    feed.advance_to_day(62.25)  # Monday, half an hour before the close
    feed.workspace.forecast("lab")
    assert "closes before the 4-bar horizon ends" in caplog.text


def test_forecast_batch_archives_each_row_of_multi_symbol_file_once(tmp_path):
    feed = SimulatedFeed(tmp_path, market=Market(days=100, symbols=3, outages=0))
    build_assets(feed.workspace, "lab/metrics")
    day = pl.concat(feed.bars.values()).filter(pl.col("ts").is_between(feed.anchor, feed.anchor + DAY, "left"))
    day.write_parquet(tmp_path / "data" / "day.parquet")
    feed.workspace.forecast("lab")
    archived_bars = pl.concat(map(pl.read_parquet, (tmp_path / "records" / "bars").rglob("*.parquet")), how="diagonal")
    assert archived_bars.filter(file="data/day.parquet").height == day.height
