import errno
import os
import time

from helpers.builders import build_assets, configure_workspace
from purgeline.assets.engine import lifecycle

DAY_SECONDS = 86_400


def get_stored_fingerprints(lab):
    return {path.name for path in lab.store.root.glob("blocks/*/*")}


def get_current_fingerprints(lab):
    return {fingerprint for manifest in lab.store.iter_manifests() for fingerprint in manifest.fingerprints}


def backdate_files(lab, seconds):
    for path in lab.store.root.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_replaced_blocks_are_deleted_only_after_the_grace_period(lab):
    backdate_files(lab, DAY_SECONDS)
    lab.write_bars_until("2024-03-02")
    lab.build()
    before = get_stored_fingerprints(lab)
    tables = lab.read_tables()
    records = (lab.root / "records" / "ledger.jsonl").read_bytes()
    assert lab.workspace.gc().waiting > 0
    backdate_files(lab, 3700)
    dry_run_result = lab.workspace.gc(dry_run=True)
    assert get_stored_fingerprints(lab) == before
    result = lab.workspace.gc()
    assert (result.removed, result.freed) == (dry_run_result.removed, dry_run_result.freed)
    assert result.removed["blocks"] == len(before - get_current_fingerprints(lab)) > 0
    assert get_stored_fingerprints(lab) == get_current_fingerprints(lab)
    assert (lab.read_tables(), lab.build(), (lab.root / "records" / "ledger.jsonl").read_bytes()) == (
        tables,
        {},
        records,
    )


def test_ancestors_of_current_blocks_are_retained(lab):
    input_fingerprints = lab.store.read_manifest("sim/files").fingerprints
    lab.write_bars_until("2024-03-02")
    build_assets(lab.workspace, "sim/files")
    lab.workspace.gc(grace="0m")
    assert input_fingerprints.isdisjoint(get_current_fingerprints(lab))
    assert input_fingerprints <= get_stored_fingerprints(lab)


def test_blocks_and_checkpoints_of_a_running_job_are_retained_until_its_claim_expires(lab):
    lab.configure(seed=1)
    graph = lab.graph
    context = graph.context
    (finished_fit, running_fit) = list(graph.get_study_steps("lab").predictions.fits.values())[:2]
    (built,), (started,) = (lifecycle.plan_step(context, fit).plans for fit in (finished_fit, running_fit))
    list(lifecycle.build_missing_blocks(context, finished_fit, [built]))
    (checkpoint_directory := context.store.get_checkpoint_directory(started.fingerprint)).mkdir(parents=True)
    (scratch_directory := context.store.scratch_directory / "abandoned").mkdir()
    backdate_files(lab, 13 * DAY_SECONDS)
    lab.workspace.gc(grace="0m")
    assert (context.store.has_block(built.fingerprint), checkpoint_directory.exists(), scratch_directory.exists()) == (
        True,
        True,
        False,
    )
    backdate_files(lab, 91 * DAY_SECONDS)
    lab.workspace.gc()
    assert get_stored_fingerprints(lab) == get_current_fingerprints(lab)
    assert {path.relative_to(context.store.root).parts[0] for path in context.store.root.glob("*/*")} <= {
        "blocks",
        "manifests",
        "claims",
        "replicas",
    }


def test_blocks_scored_by_a_holdout_access_are_retained(lab):
    build_assets(lab.workspace, "lab/holdout")
    lab.graph.get_study_steps("lab").evaluation.holdout.open_holdout(lab.graph.context, "mean", "final", again=False)
    build_assets(lab.workspace, "lab/holdout")
    holdout_fingerprints = (
        lab.store.read_manifest("lab/holdout").fingerprints | lab.store.read_manifest("lab/models/mean").fingerprints
    )
    lab.configure(seed=1)
    build_assets(lab.workspace, "lab/holdout", "lab/metrics")
    lab.workspace.gc(grace="0m")
    assert holdout_fingerprints.isdisjoint(get_current_fingerprints(lab))
    assert holdout_fingerprints <= get_stored_fingerprints(lab)


def test_a_removed_study_is_deleted_and_its_lock_entry_retained(lab):
    lock = (lab.root / "purgeline.lock").read_text()
    configure_workspace(lab.root, datasets={"sim": {"files": "data/*.parquet", "interval": "30m"}}).gc(grace="0m")
    assert [key for key in lab.store.list_published_keys() if key.startswith("lab/")] == []
    assert (get_stored_fingerprints(lab), (lab.root / "purgeline.lock").read_text()) == (
        get_current_fingerprints(lab),
        lock,
    )


def test_a_full_disk_frees_blocks_and_skips_the_run_history(lab, monkeypatch):
    def raise_disk_full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    lab.write_bars_until("2024-03-02")
    lab.build()
    (lab.store.root / "dagster").mkdir(exist_ok=True)
    monkeypatch.setattr("purgeline.maintenance.history_retention.open_instance", raise_disk_full)
    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    result = lab.workspace.gc(grace="0m")
    assert result.removed["blocks"] > 0
    assert get_stored_fingerprints(lab) == get_current_fingerprints(lab)
    assert "history was not pruned" in result.history[0]
