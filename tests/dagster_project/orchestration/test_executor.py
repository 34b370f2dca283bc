"""Run supervision: retries, alerts, killed runs, named jobs and history. The tests share a workspace, in order."""

import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import dagster as dg
import polars as pl
import pytest

from helpers.builders import create_plugin_workspace, edit_bars
from helpers.service_processes import PLUGIN_SOURCE, serve_mock_webhook, update_config
from purgeline.assets.engine import retry_policy
from purgeline.automation.schedules import request_unattended_run
from purgeline.maintenance.history_retention import prune_history
from purgeline.orchestration.dagster_internals import ReconstructableJob, ReconstructableRepository
from purgeline.orchestration.executor import fail_killed_runs
from purgeline.orchestration.launcher import RunFailedError, create_tracker, materialize_steps
from purgeline.orchestration.leases import Lease
from purgeline.resources.dagster_instance import open_instance
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

pytestmark = pytest.mark.slow

# Each fit pops the next word of the file `errors`, and raises the matching exception.
FLAKY = """
@purgeline.model("flaky")
class Flaky(Plain):
    def fit(self, fit, stop):
        errors = pathlib.Path(__file__).with_name("errors")
        first, *rest = errors.read_text().split() or [None]
        errors.write_text(" ".join(rest))
        if first:
            raise {"network": ConnectionResetError, "bug": KeyError, "ctrl-c": KeyboardInterrupt}[first](first)
        super().fit(fit, stop)
"""


@pytest.fixture(scope="module")
def hook():
    with serve_mock_webhook() as server:
        yield server


@pytest.fixture(scope="module")
def root(tmp_path_factory, hook):
    root = tmp_path_factory.mktemp("runs") / "a study"
    create_plugin_workspace(
        root, PLUGIN_SOURCE + FLAKY, market=Market(days=60, symbols=1), models=["flaky"], serve="marginal", costs_bps=[]
    )
    update_config(root, alerts={"webhook": hook.url}, schedule={"nightly": "30 0 * * *"})
    return root


@pytest.fixture(autouse=True)
def reset_environment(monkeypatch, root, hook):
    monkeypatch.setattr(retry_policy, "_BACKOFF_SECONDS", {True: (0, 0, 0), False: (0, 0, 0)})
    monkeypatch.setenv("PURGELINE_WORKSPACE", str(root))
    hook.calls.clear()


def run_assets(root, *names, errors=""):
    (root / "errors").write_text(errors)
    graph = WorkspaceGraph(root)
    return materialize_steps(graph, graph.select_steps(names))


def launch_job(root, job, tags=None, **config):
    """Run `job` on its own executor, as the daemon does."""
    run_config = {"ops": {op: {"config": values} for op, values in config.items()}}
    run_config["loggers"] = {"console": {"config": {"log_level": "CRITICAL"}}}
    with open_instance(root) as instance:
        ReconstructableJob.get_repository_definition.cache_clear()
        ReconstructableJob.get_definition.cache_clear()
        reconstructable_job = ReconstructableRepository.for_module(
            "purgeline.definitions", "defs"
        ).get_reconstructable_job(job)
        return dg.execute_job(reconstructable_job, instance, run_config=run_config, tags=tags)


def test_a_model_bug_is_not_retried_and_does_not_stop_other_models(root, hook):
    with pytest.raises(RunFailedError, match=r"^lab/models/flaky: mine.py, line \d+: KeyError: 'bug'$"):
        run_assets(root, errors="bug unused")
    assert (root / "errors").read_text() == "unused"
    assert WorkspaceGraph(root).context.store.read_manifest("lab/forecasts")
    assert update_config(root).report("lab").leaderboard["model"].to_list() == ["marginal"]
    ((*_, body),) = hook.calls
    assert (body["status"], body["job"]) == ("failed", "run")
    assert ("lab/models/flaky", "fitted") in [(check["asset"], check["check"]) for check in body["checks"]]


def test_an_interruption_shows_no_traceback(root):
    with pytest.raises(RunFailedError, match=r"^The run was interrupted. Run it again to resume.$"):
        run_assets(root, "lab/models/flaky", errors="ctrl-c")
    with open_instance(root) as instance:
        assert fail_killed_runs(WorkspaceGraph(root), instance) == instance.get_run_ids(limit=1)


def test_a_transient_failure_is_retried_three_times(root, hook):
    with pytest.raises(RunFailedError, match="ConnectionResetError"):
        run_assets(root, "lab/models/flaky", errors="network " * 4 + "unused")
    assert (root / "errors").read_text() == "unused"
    assert run_assets(root, "lab/models/flaky", errors="network " * 3).built == ["lab/models/flaky"]
    assert [body["status"] for *_, body in hook.calls] == ["failed"]


def test_named_jobs_rebuild_a_range_and_report_invalid_config(root):
    def get_fingerprints():
        return [block.fingerprint for block in WorkspaceGraph(root).context.store.read_manifest("sim/bars").blocks]

    before = get_fingerprints()
    bars = update_config(root).table("sim.bars")
    assert launch_job(
        root, "rebuild", rebuild_range={"since": "2024-02-01", "until": "2024-02-02", "names": ["sim/bars"]}
    ).success
    assert get_fingerprints() != before
    assert update_config(root).table("sim.bars").equals(bars)
    assert launch_job(root, "gc", collect_garbage={"dry_run": True}).success
    (failure,) = launch_job(root, "rollback", roll_back={"study": "lob"}).get_step_failure_events()
    assert "Did you mean 'lab'" in failure.step_failure_data.user_failure_data.description


def test_a_large_rebuild_stops_a_scheduled_run_but_not_a_manual_one(root, hook):
    (file,) = (root / "data").glob("*.parquet")
    before = update_config(root).table("sim.bars")
    edit_bars(file, pl.lit(True), volume=pl.col("volume") * 2)
    edit_bars(file, pl.int_range(pl.len()) == 5, close=-1.0)
    with open_instance(root) as instance:
        tags = request_unattended_run(instance, "nightly", WorkspaceGraph(root).config.schedule).tags
    stopped = launch_job(root, "nightly", tags)
    assert update_config(root).table("sim.bars").equals(before)
    with open_instance(root) as instance:
        assert instance.get_run_by_id(stopped.run_id).tags["dagster/will_retry"] == "false"
    assert "sim/bars" in run_assets(root, "sim/bars").built
    limit_alert, warning = (body for *_, body in hook.calls)
    assert "start it yourself with `purgeline run`" in limit_alert["failures"][0]
    assert (warning["status"], warning["checks"][0]["check"]) == ("warned", "every_row_kept")


def test_a_run_is_marked_failed_and_reported_only_after_its_process_dies(root, hook):
    with open_instance(root) as instance:
        killed, starting = (
            instance.add_run(dg.DagsterRun("nightly", status=dg.DagsterRunStatus.STARTED)) for _ in "ab"
        )
        lease = Lease(instance.storage_directory(), killed.run_id)
        lock_script = (
            "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", lock_script, lease.lock.lock_file], **pipes) as holder:
            holder.stdout.readline()
            lease.mark_started()
            assert fail_killed_runs(WorkspaceGraph(root), instance) == []
            holder.kill()
        assert [fail_killed_runs(WorkspaceGraph(root), instance) for _ in "ab"] == [[killed.run_id], []]
        assert instance.get_run_by_id(killed.run_id).is_failure
        assert not instance.get_run_by_id(starting.run_id).is_finished
    assert [body["run_id"] for *_, body in hook.calls] == [killed.run_id]


def test_pruning_deletes_old_history_but_retains_referenced_runs(root):
    graph = WorkspaceGraph(root)
    state = root / ".purgeline"
    client = create_tracker(graph).create_client()
    manifests = list(graph.context.store.iter_manifests())
    records = [record for manifest in manifests for record in (manifest, *manifest.blocks)]
    current = {record.dagster_run_id for record in records}
    user_run_id = client.create_run(client.get_experiment_by_name("lab").experiment_id).info.run_id

    def get_database_size():
        return sum(path.stat().st_size for name in ("dagster", "mlflow") for path in (state / name).rglob("*.db"))

    def get_mlflow_run_ids():
        return {
            record.info.run_id
            for record in client.search_runs(
                [record.experiment_id for record in client.search_experiments()], run_view_type=3
            )
        }

    with open_instance(root) as instance:
        runs = instance.get_runs()
    retained_run_id = next(record.run_id for record in runs if record.job_name == "gc")
    before = get_database_size()
    recorded = get_mlflow_run_ids()
    assert prune_history(graph, timedelta(days=1)).format_summary() == []
    planned = prune_history(graph, timedelta(0), {retained_run_id}, dry_run=True)
    assert get_mlflow_run_ids() == recorded
    pruned = prune_history(graph, timedelta(0), {retained_run_id})
    assert (pruned.dagster_runs, pruned.emptied, pruned.mlflow_runs) == (planned.dagster_runs, 1, planned.mlflow_runs)
    assert 0 < planned.freed <= pruned.freed
    assert get_database_size() < before
    assert prune_history(graph, timedelta(0), {retained_run_id}).format_summary() == []

    with open_instance(root) as instance:
        assert set(instance.get_run_ids()) == {
            retained_run_id,
            *current,
            *(record.run_id for record in runs if not record.is_finished),
        }
        assert all(instance.all_logs(record) for record in current)
    assert {path.name for path in (state / "dagster/storage").iterdir()} == current
    registered = client.get_model_version_by_alias("lab", "champion").run_id
    assert {user_run_id, registered, *(record.mlflow_run_id for record in records)} <= get_mlflow_run_ids() < recorded
    assert {path.name for path in state.glob("mlflow/artifacts/*/*")} <= get_mlflow_run_ids()


def test_history_artifacts_and_the_champion_survive_a_move(root, tmp_path):
    moved = Path(shutil.move(root, tmp_path / "100% moved"))
    assert run_assets(moved, "sim/files").reused == ["sim/files"]
    graph = WorkspaceGraph(moved)
    client = create_tracker(graph).create_client()
    report = graph.context.store.read_manifest("lab/report")
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(report.mlflow_run_id)]
    champion = client.get_model_version_by_alias("lab", "champion")
    assert "model/MLmodel" in [artifact.path for artifact in client.list_artifacts(champion.run_id, "model")]
    with open_instance(moved) as instance:
        assert instance.all_logs(report.dagster_run_id)
    assert not root.exists()
