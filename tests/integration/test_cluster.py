"""Compose's commands run as local processes, on real PostgreSQL and Redis. The tests share one cluster, in order."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import quote

import dagster as dg
import psutil
import pytest
import requests

from helpers.builders import build_assets, create_plugin_workspace, run_cli
from helpers.service_processes import (
    COMPOSE_SERVICES,
    PLUGIN_SOURCE,
    TIMEOUT_SECONDS,
    adapt_compose_command,
    allocate_free_ports,
    build_purgeline_command,
    kill_process_tree,
    run_postgres,
    run_redis,
    start_process,
    update_config,
    wait_until,
)
from purgeline.maintenance.history_retention import prune_history
from purgeline.orchestration.launcher import create_tracker
from purgeline.resources.dagster_instance import open_instance
from purgeline.resources.tracking import TrackingEntry
from purgeline.services.entry_points import is_port_open
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

pytestmark = pytest.mark.slow
STUDY = {
    "models": ["sticky", "accelerated"],
    "serve": "sticky",
    "split": {"scheme": "walk-forward", "folds": 3},
    "costs_bps": [],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    logs = tmp_path_factory.mktemp("logs")
    ports = allocate_free_ports("dagster", "mlflow", "explorer", "postgres", "redis")
    secret = secrets.token_hex(12)
    # The lock is pinned before the last days arrive, so that there are origins to forecast.
    build_assets(
        create_plugin_workspace(root, PLUGIN_SOURCE, market=Market(days=90), dataset={"until": "2024-03-28"}, **STUDY),
        "lab/splits",
    )
    shutil.rmtree(root / ".purgeline")
    create_plugin_workspace(root, PLUGIN_SOURCE, **STUDY)
    # With `device: cuda`, a model's steps go to the GPU queue. This model declares a GPU but does not use one.
    workspace = update_config(root, executor="celery", device="cuda")
    password = f"{secret}@/:%"
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PURGELINE_WORKSPACE", str(root))
        address = f"{quote(password, safe='')}@127.0.0.1"
        patch.setenv("PURGELINE_POSTGRES_URL", f"postgresql://purgeline:{address}:{ports['postgres']}/purgeline")
        patch.setenv("PURGELINE_REDIS_URL", f"redis://:{address}:{ports['redis']}/0")
        patch.setenv("PURGELINE_MLFLOW_URL", f"http://127.0.0.1:{ports['mlflow']}")
        dump = stack.enter_context(run_postgres(ports["postgres"], password))
        stack.enter_context(run_redis(ports["redis"], password, logs))

        def start(name, command=None):
            command = command or adapt_compose_command(COMPOSE_SERVICES[name]["command"], ports)
            return stack.enter_context(start_process(command, logs / f"{name}.log"))

        mlflow = start("mlflow")
        workers = [start(name) for name in ("worker", "worker", "gpu-worker")]
        wait_until(lambda: is_port_open(ports["mlflow"]), mlflow, *workers)
        wait_until(lambda: (logs / "worker.log").read_text().count(" ready.") == 2, *workers)
        yield SimpleNamespace(**locals())


def test_cluster_tables_match_a_single_process_run_when_a_worker_is_killed(cluster, tmp_path):
    root = cluster.root
    shutil.copytree(root, tmp_path / "alone", ignore=shutil.ignore_patterns(".purgeline"))
    (root / "armed").touch()
    run = cluster.start("run", build_purgeline_command("run"))
    wait_until((root / "stuck").exists, run, *cluster.workers)
    worker_pid = psutil.Process(int((root / "stuck").read_text())).ppid()
    (blocked_worker,) = [worker for worker in cluster.workers[:2] if worker.pid == worker_pid]
    # Meanwhile the other worker takes that model's other folds.
    wait_until(lambda: "lab/models/accelerated" in run.log.read_text(), run)
    kill_process_tree(blocked_worker)
    local_workspace = update_config(tmp_path / "alone", executor="in-process", device="cpu")
    build_assets(local_workspace)
    assert run.wait(TIMEOUT_SECONDS) == 0, run.log.read_text()
    assert "Its worker was lost" in run.log.read_text()

    assert cluster.workspace.tables() == local_workspace.tables()
    assert {"lab.predictions", "lab.metrics", "lab.forecasts"} < set(local_workspace.tables())
    for name in local_workspace.tables():
        cluster_table, local_table = (
            workspace.table(name).drop("issued_at", "decided_at", strict=False)
            for workspace in (cluster.workspace, local_workspace)
        )
        assert cluster_table.equals(local_table), name

    with open_instance(root, shared=True) as instance:
        (run_id,) = instance.get_run_ids()
        engine_events = instance.all_logs(run_id, of_type=dg.DagsterEventType.ENGINE_EVENT)
    steps = {}
    for entry in engine_events:
        if worker := entry.dagster_event.engine_event_data.metadata.get("Celery worker"):
            steps.setdefault(worker.value.partition("@")[0], []).append(entry.step_key)
    first, second, gpu = (
        steps[f"{queue}-{process.pid}"] for queue, process in zip(["cpu", "cpu", "gpu"], cluster.workers, strict=True)
    )
    assert all(any("sticky__build" in step for step in step_keys) for step_keys in (first, second))
    assert sum("features__build" in step for step in first + second) == 2
    assert sum("accelerated__build" in step for step in gpu) == 3
    assert not any("accelerated" in step for step in first + second)
    assert not any("sticky" in step or "features" in step for step in gpu)


def test_the_mlflow_server_has_the_runs_their_artifacts_and_the_champion(cluster, tmp_path):
    graph = WorkspaceGraph(cluster.root)
    client = create_tracker(graph).create_client()
    report = graph.context.store.read_manifest("lab/report")
    page = client.download_artifacts(report.mlflow_run_id, "report.html", str(tmp_path))
    assert (tmp_path / page).read_bytes() == cluster.workspace.report("lab").path.read_bytes()
    assert client.get_model_version_by_alias("lab", "champion").tags["model"] == "sticky"
    assert not (cluster.root / ".purgeline/mlflow/mlflow.db").exists()


def test_the_daemon_fires_a_schedule_that_an_edit_adds_and_every_service_is_healthy(cluster):
    services = [cluster.start(name) for name in ("webserver", "explorer")]

    def query_graphql(query):
        return requests.post(f"http://127.0.0.1:{cluster.ports['dagster']}/graphql", json={"query": query}).text

    wait_until(lambda: is_port_open(cluster.ports["dagster"]) and is_port_open(cluster.ports["explorer"]), *services)
    schedules = "{repositoriesOrError {... on RepositoryConnection {nodes {schedules {name cronSchedule}}}}}"
    assert "nightly_schedule" not in query_graphql(schedules)
    update_config(cluster.root, schedule={"nightly": "* * * * *", "timezone": "Asia/Kolkata"})
    services.append(cluster.start("daemon"))
    wait_until(lambda: "nightly_schedule" in query_graphql(schedules), *services)
    (cluster.logs / "instance.log").write_text(query_graphql("{instance {info}}"))
    assert "PostgresRunStorage" in query_graphql("{instance {info}}")

    for name in ("webserver", "explorer", "mlflow", "daemon", "worker"):
        check = adapt_compose_command(COMPOSE_SERVICES[name]["healthcheck"]["test"][2:], cluster.ports)
        wait_until(lambda check=check: subprocess.run(check).returncode == 0, *services)
    with open_instance(cluster.root, shared=True) as instance:
        scheduled = dg.RunsFilter(tags={"dagster/schedule_name": "nightly_schedule"})
        finished_runs = wait_until(lambda: [run for run in instance.get_runs(scheduled) if run.is_finished], *services)
        assert finished_runs[-1].is_success
        assert instance.get_latest_materialization_event(dg.AssetKey(["lab", "forecasts"])).run_id in [
            run.run_id for run in instance.get_runs(scheduled)
        ]
        runs = len(instance.get_run_ids())
    # A worker loads the workspace once for each run, and not for each step.
    loads = (cluster.root / "mine.py.loads").read_text().split()
    (forked,) = psutil.Process(cluster.workers[2].pid).children()
    assert 2 <= loads.count(str(forked.pid)) <= runs + 1
    for service in services:
        kill_process_tree(service)
    assert run_cli("health", "explorer", "--port", cluster.ports["explorer"]).returncode == 1


def test_no_password_is_stored_or_shown(cluster):
    assert cluster.secret not in cluster.dump()
    for path in (*cluster.root.rglob("*"), *cluster.logs.glob("*.log")):
        assert not path.is_file() or cluster.secret.encode() not in path.read_bytes(), path
    for process in psutil.Process().children(recursive=True):
        assert process.status() == psutil.STATUS_ZOMBIE or cluster.secret not in " ".join(process.cmdline())
    for name in ("PURGELINE_POSTGRES_URL", "PURGELINE_REDIS_URL"):
        wrong_url = os.environ[name].replace(cluster.secret, "mistyped")
        failed_process = run_cli("worker", **{name: wrong_url})
        assert f"The service in {name} cannot be used" in failed_process.stderr
        assert "mistyped" not in failed_process.stderr


def test_pruning_deletes_old_history_from_postgres(cluster):
    graph = WorkspaceGraph(cluster.root)
    tracker = create_tracker(graph)
    old = tracker.record_run(TrackingEntry("lab/old", {}, {"dagster_run_id": "none"}, document={"a": 1})).id
    with open_instance(cluster.root, shared=True) as instance:
        run = instance.add_run(dg.DagsterRun("old", status=dg.DagsterRunStatus.SUCCESS))
        instance.report_engine_event("It ran.", run)
    assert (tracker.directory / "artifacts/lab" / old).exists()
    prune_history(graph, timedelta(0))
    database_dump = cluster.dump()
    assert (
        old in database_dump,
        run.run_id in database_dump,
        (tracker.directory / "artifacts/lab" / old).exists(),
    ) == (False,) * 3
    assert tracker.create_client().get_run(graph.context.store.read_manifest("lab/report").mlflow_run_id)
