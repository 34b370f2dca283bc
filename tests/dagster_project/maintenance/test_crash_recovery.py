"""Recovery from full disks, power loss and concurrent runs. Killed processes are tested in tests/benchmarks."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.builders import build_assets
from purgeline.assets.engine import lifecycle
from purgeline.warehouse.store.disk_space import DiskFullError

pytestmark = pytest.mark.slow


def prepare_publication(lab, key):
    """Build and check the asset `key` without publishing it. Return its manifest and a function that publishes it."""
    graph = lab.graph
    context = graph.context
    step = graph.select_steps([key])[-1]
    planned = lifecycle.plan_step(context, step)
    list(lifecycle.build_missing_blocks(context, step, planned.plans))
    manifest = lifecycle.run_asset_checks(context, step, planned).manifest
    return manifest, lambda: lifecycle.publish_manifest(context, step, manifest, None)


@pytest.mark.parametrize("max_file_size", [100, 100_000])
def test_a_full_disk_raises_without_data_loss_and_the_next_run_resumes(lab, max_file_size):
    lab.write_bars_until("2024-03-02")
    before = lab.read_tables()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
    try:
        with pytest.raises(DiskFullError, match=r"The disk is full.*purgeline gc"):
            lab.build()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert lab.read_tables()["lab.predictions"] == before["lab.predictions"]
    assert (lab.workspace.verify().faults, list(lab.store.scratch_directory.iterdir())) == ([], [])
    assert "lab/predictions" in lab.build()


def test_a_block_zeroed_by_power_loss_is_rebuilt(lab):
    lab.write_bars_until("2024-03-02")
    build_assets(lab.workspace, "sim/files")
    path = lab.store.get_table_paths(prepare_publication(lab, "sim/bars")[0].blocks, "bars")[-1]
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    lab.build()
    assert lab.workspace.verify().faults == []


@pytest.mark.parametrize("key", ["sim/files", "lab/labels"])
def test_a_slower_run_on_older_bars_does_not_publish_over_a_newer_one(lab, key):
    _, publish = prepare_publication(lab, key)
    lab.write_bars_until("2024-03-02")
    lab.build()
    newer = lab.read_tables()
    with pytest.raises(lifecycle.StaleInputError, match="A newer run has published"):
        publish()
    assert (lab.read_tables(), lab.build()) == (newer, {})


def test_a_slower_run_on_older_settings_neither_replaces_nor_retires_a_newer_ones_models(lab):
    older = lab.graph
    lab.configure(seed=1, models=["vol-table", "mean", {"name": "five", "type": "vol-table"}])
    lab.build()
    context = older.context
    step = older.select_steps(["lab/models/mean"])[-1]
    context.store.retire_assets("lab", [older_step.key for older_step in older.steps], step.defined_at)
    with pytest.raises(lifecycle.StaleInputError, match="that version is retained"):
        lifecycle.publish_manifest(
            context, step, lifecycle.run_asset_checks(context, step, lifecycle.plan_step(context, step)).manifest, None
        )
    assert {change.action for change in lab.plan_changes().values()} == {"reuse"}


def test_concurrent_runs_fit_each_model_once_and_publish_atomically(lab):
    lab.write_bars_until("2024-03-05")
    lab.configure(seed=1)
    counts = {lab.workspace.table("lab.predictions").height}
    expected = set(counts)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(lab.build) for _ in range(2)]
        while not all(run.done() for run in runs):
            counts.add(lab.workspace.table("lab.predictions").height)
    assert sum(run.result().get("lab/models/mean", 0) for run in runs) == 1
    assert counts <= expected | {lab.workspace.table("lab.predictions").height}
    assert (lab.build(), lab.workspace.verify().faults) == ({}, [])
