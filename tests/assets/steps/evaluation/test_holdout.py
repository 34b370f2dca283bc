import json
import shutil

import polars as pl
import pytest
import yaml

from helpers.builders import build_assets, configure_workspace, create_simulated_workspace, edit_bars, parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import get_role_scope
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

MODELS = [
    {"name": name, "type": "vol-table", "params": {"buckets": count}} for name, count in (("three", 3), ("five", 5))
]


def spend(workspace, model, study="lab", again=False):
    """As `Workspace.holdout`, without Dagster."""
    build_assets(workspace, f"{study}/predictions")
    graph = WorkspaceGraph(workspace.root)
    graph.get_study_steps(study).evaluation.holdout.open_holdout(graph.context, model, "final check", again)
    build_assets(workspace, f"{study}/holdout")
    return opened(workspace, study)


def opened(workspace, study="lab"):
    rows = workspace.sql(f"SELECT DISTINCT model FROM {study}.predictions WHERE role = 'holdout' ORDER BY model")
    return rows["model"].to_list()


def rewritten(workspace, change):
    file = yaml.safe_load((workspace.root / "purgeline.yaml").read_text())
    change(file)
    return configure_workspace(workspace.root, **file)


def test_no_result_depends_on_the_holdouts_bars_until_it_is_opened(tmp_path):
    workspace = create_simulated_workspace(tmp_path, controls=["independent"])
    build_assets(workspace)
    names = ["predictions", "metrics", "significance", "backtests", "trades", "controls", "fits"]
    before = [workspace.table(f"lab.{name}") for name in names], workspace.report("lab").path.read_bytes()
    start = workspace.sql("SELECT min(origin) FROM lab.splits WHERE role = 'holdout'").item()
    moved = {name: pl.col(name) * (1 + pl.col("ts").dt.minute() / 500) for name in ("open", "high", "low", "close")}
    edit_bars(tmp_path / "data" / "SIM1.parquet", pl.col("ts") >= start - pl.duration(minutes=15), **moved)
    assert "lab/labels" in build_assets(workspace)
    assert all(rows.equals(workspace.table(f"lab.{name}")) for name, rows in zip(names, before[0], strict=True))
    assert workspace.report("lab").path.read_bytes() == before[1]


def test_one_model_and_the_baseline_are_scored_and_a_second_needs_again(tmp_path):
    workspace = create_simulated_workspace(tmp_path, models=MODELS)
    board = workspace.holdout("lab", "three", "<b>final</b> check")
    assert sorted(board["model"]) == opened(workspace) == ["marginal", "three"]

    entry = json.loads((tmp_path / "records" / "ledger.jsonl").read_text().splitlines()[-1])
    assert (entry["kind"], entry["reason"], entry["scope"]["symbols"]) == (
        "opening",
        "<b>final</b> check",
        ["SIM1", "SIM2"],
    )
    assert entry["configuration"]["model"]["params"]["buckets"] == 3
    assert "&lt;b&gt;final" in workspace.report("lab").path.read_text()
    by_hand = workspace.sql("""
        SELECT avg((value BETWEEN q05 AND q95)::INT) FROM lab.predictions
        JOIN lab.labels USING (symbol, origin, target, horizon)
        WHERE role = 'holdout' AND model = 'three' AND horizon = 4""").item()
    scores = workspace.table("lab.metrics").filter(
        pl.col("slice").is_null(), fold=0, role="holdout", model="three", horizon=4
    )
    assert scores.filter(metric="coverage_90")["value"].item() == pytest.approx(by_hand)

    with pytest.raises(DataError, match="--again"):
        spend(workspace, "five")
    assert spend(workspace, "five", again=True) == ["five", "marginal", "three"]
    build_assets(workspace)
    assert (
        workspace.report("lab").verdict[-1]
        == "3 configurations have been tried on these validation rows. The holdout has had 2 reads."
    )


def test_an_opening_belongs_to_the_fingerprint_and_not_to_the_name(tmp_path):
    spend(create_simulated_workspace(tmp_path, models=MODELS[:1]), "three")
    assert spend(create_simulated_workspace(tmp_path, models=[MODELS[0] | {"name": "renamed"}]), "renamed") == [
        "marginal",
        "renamed",
    ]
    edited = create_simulated_workspace(tmp_path, models=[MODELS[1] | {"name": "three"}])
    build_assets(edited, "lab/holdout")
    assert opened(edited) == ["marginal"]
    with pytest.raises(DataError, match="--again"):
        spend(edited, "three")


def test_a_new_name_a_new_lock_and_a_deleted_store_reset_nothing(tmp_path):
    workspace = create_simulated_workspace(tmp_path, models=MODELS)
    spend(workspace, "three")
    shutil.rmtree(tmp_path / ".purgeline")
    (tmp_path / "purgeline.lock").unlink()
    (tmp_path / "records" / "replicas" / "purgeline.lock").unlink()
    workspace.recover("no backup")
    workspace = rewritten(workspace, lambda file: file.update(studies={"fresh": file["studies"]["lab"]}))
    with pytest.raises(DataError, match="opened it for three, marginal of lab: final check"):
        spend(workspace, "five", "fresh")


def test_validating_on_another_studys_holdout_is_a_read(tmp_path, caplog):
    workspace = create_simulated_workspace(tmp_path)
    build_assets(workspace)
    workspace = rewritten(
        workspace, lambda file: file["studies"].update(nosy=file["studies"]["lab"] | {"split": {"holdout": 0}})
    )
    build_assets(workspace, "nosy/predictions")
    assert (
        "holdout of lab"
        in WorkspaceGraph(tmp_path).context.store.read_manifest("nosy/predictions").verdicts["seal"].message
    )
    assert "1 read" in workspace.report("lab").outdated
    with pytest.raises(DataError, match="nosy scored some of it as validation"):
        spend(workspace, "vol-table")


def test_forward_rows_inside_another_studys_holdout_are_withheld(tmp_path):
    workspace = create_simulated_workspace(tmp_path, dataset={"until": "2024-02-10"})
    build_assets(workspace, "lab/splits")
    workspace = rewritten(
        create_simulated_workspace(tmp_path), lambda file: file["studies"].update(later=file["studies"]["lab"])
    )
    build_assets(workspace, "later/splits")
    build_assets(workspace, "lab/predictions")
    forward = workspace.table("lab.predictions").filter(role="forward")["origin"]
    assert (forward.min(), forward.max()) == (parse_utc("2024-02-10 00:15"), parse_utc("2024-02-23 20:00"))
    assert spend(workspace, "vol-table", "later") == ["marginal", "vol-table"]


def test_a_walk_forward_holdout_is_refitted_and_shows_no_training_on_it(tmp_path):
    split = {"scheme": "walk-forward", "folds": 2, "validation": 0.2, "holdout": 0.2}
    workspace = create_simulated_workspace(tmp_path, Market(days=100), split=split)
    spend(workspace, "vol-table")
    quantiles = workspace.sql(
        "SELECT DISTINCT fold, q95 FROM lab.predictions "
        "WHERE model = 'marginal' AND symbol = 'SIM1' AND horizon = 1 ORDER BY fold"
    )
    assert quantiles["fold"].to_list() == [0, 1, 2, 3]
    assert quantiles["q95"].n_unique() == 4
    assert workspace.table("lab.fits")["fold"].max() == 1


def test_a_damaged_ledger_stops_the_run_and_is_left_alone(tmp_path):
    workspace = create_simulated_workspace(tmp_path)
    (tmp_path / "records").mkdir()
    (tmp_path / "records" / "ledger.jsonl").write_text('{"kind": "open')
    with pytest.raises(DataError, match=r"Line 1 of records/ledger\.jsonl"):
        build_assets(workspace, "lab/predictions")
    assert (tmp_path / "records" / "ledger.jsonl").read_text() == '{"kind": "open'


def test_other_bars_in_the_holdout_are_another_read_and_later_bars_are_not(tmp_path):
    spend(create_simulated_workspace(tmp_path, dataset={"until": "2024-02-20"}), "vol-table")
    workspace = create_simulated_workspace(tmp_path)
    build_assets(workspace, "lab/holdout")
    assert opened(workspace) == ["marginal", "vol-table"]
    edit_bars(tmp_path / "data" / "SIM1.parquet", pl.col("ts") == parse_utc("2024-02-18"), high=pl.col("high") * 1.01)
    build_assets(workspace, "lab/holdout")
    assert opened(workspace) == []
    with pytest.raises(DataError, match="--again"):
        spend(workspace, "vol-table")


def test_a_later_study_with_default_settings_keeps_the_seal(tmp_path):
    build_assets(create_simulated_workspace(tmp_path, dataset={"until": "2024-02-22"}), "lab/splits")

    def add_hourly(file):
        file["datasets"]["hourly"] = file["datasets"]["sim"] | {"interval": "1h"}
        file["studies"]["later"] = file["studies"]["lab"] | {"dataset": "hourly"}

    workspace = rewritten(create_simulated_workspace(tmp_path), add_hourly)
    build_assets(workspace, "later/predictions")
    assert spend(workspace, "vol-table") == ["marginal", "vol-table"]


def test_a_direction_study_beside_the_lab_keeps_out_of_its_holdout(tmp_path):
    calls = {"recipe": "minute-direction", "dataset": "sim", "models": []}
    workspace = rewritten(
        create_simulated_workspace(tmp_path, models=MODELS, rivals=["five", "three"]),
        lambda file: file["studies"].update(calls=calls),
    )
    build_assets(workspace, "lab/splits", "calls/predictions")
    assert spend(workspace, "marginal") == ["five", "marginal"]


def test_a_new_behavior_version_is_a_new_trial_but_keeps_the_holdout_open_at_no_further_read(tmp_path, monkeypatch):
    workspace = create_simulated_workspace(tmp_path, models=MODELS, stride=4)
    assert spend(workspace, "three") == ["marginal", "three"]
    graph = WorkspaceGraph(tmp_path)
    geometry = read_lock(tmp_path).studies["lab"].geometry
    trial_count = read_ledger(tmp_path).count_tried_configurations(get_role_scope(geometry, "validation"))

    monkeypatch.setattr(graph.get_study_steps("lab").study.models["three"].type, "get_behavior_version", lambda *_: 99)
    build_assets(workspace, "lab/holdout")
    assert opened(workspace) == ["marginal", "three"]
    assert len(read_ledger(tmp_path).describe_holdout_reads(get_role_scope(geometry, "holdout"))) == 1
    assert read_ledger(tmp_path).count_tried_configurations(get_role_scope(geometry, "validation")) == trial_count + 2
