"""Pruning of old Dagster and MLflow runs."""

import os
import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import dagster as dg

from purgeline.orchestration.executor import fail_killed_runs
from purgeline.orchestration.launcher import create_tracker, uses_celery
from purgeline.resources.connections import get_mlflow_database_url
from purgeline.resources.dagster_instance import open_instance, prepare_dagster_home
from purgeline.resources.mlflow_paths import ARTIFACTS_DIRECTORY, DATABASE_FILENAME
from purgeline.resources.tracking import MlflowTracker
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.records import Block, Manifest
from purgeline.workspace.graph import WorkspaceGraph

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_FINISHED_STATUSES = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
_DAGSTER_DATABASES = ("history/runs.db", "history/runs/index.db", "schedules/schedules.db")


@dataclass(frozen=True)
class HistoryPruningResult:
    """The counts of deleted runs, and of `emptied` Dagster runs, which keep their record but not their logs.

    `freed` is in bytes. In a dry run it excludes the space that vacuuming the databases would free.
    """

    dagster_runs: int
    emptied: int
    mlflow_runs: int
    freed: int
    dry_run: bool

    def format_summary(self) -> list[str]:
        if not (self.dagster_runs or self.emptied or self.mlflow_runs):
            return []
        logs = f", and the logs of {self.emptied:,} more Dagster runs" if self.emptied else ""
        verb = "Would remove" if self.dry_run else "Removed"
        return [
            f"{verb} {self.dagster_runs:,} Dagster runs and {self.mlflow_runs:,} MLflow runs from the history{logs}."
        ]


def prune_history(
    graph: WorkspaceGraph, older_than: timedelta, retained_run_ids: Collection[str] = (), dry_run: bool = False
) -> HistoryPruningResult:
    """Delete the runs older than `older_than`, except those that a current table or a registered model references.

    The Dagster and MLflow runs in `retained_run_ids` are also retained. Such a Dagster run loses its logs, because
    every nightly run that issued a forecast is among them.
    """
    cutoff = datetime.now(UTC) - older_than
    is_shared = uses_celery(graph)
    home = prepare_dagster_home(graph.root, is_shared)
    tracker = create_tracker(graph)
    current_run_ids = _find_current_run_ids(graph)
    databases = [*(home / name for name in _DAGSTER_DATABASES), tracker.directory / DATABASE_FILENAME]
    databases = [] if is_shared else databases
    database_bytes = _get_size_bytes(databases)
    with open_instance(graph.root, is_shared) as instance:
        if not dry_run:
            fail_killed_runs(graph, instance)
        old_runs = instance.get_runs(dg.RunsFilter(statuses=_FINISHED_STATUSES, updated_before=cutoff))
        old_ids = [run.run_id for run in old_runs if run.run_id not in current_run_ids]
        deleted_ids = [run_id for run_id in old_ids if run_id not in retained_run_ids]
        emptied_ids = [run_id for run_id in old_ids if run_id in retained_run_ids and _find_run_files(home, [run_id])]
        freed_bytes = _get_size_bytes(_find_run_files(home, old_ids))
        if not dry_run:
            for run_id in deleted_ids:
                instance.delete_run(run_id)
            for run_id in emptied_ids:
                instance.event_log_storage.delete_events(run_id)
    artifact_directories = _find_old_mlflow_runs(tracker, cutoff, {*current_run_ids, *retained_run_ids})
    freed_bytes += _get_size_bytes(artifact_directories.values())
    if not dry_run:
        _delete_mlflow_runs(tracker, artifact_directories.keys(), older_than)
        # Deleting a run's events leaves its SQLite file, and creates one if there was none.
        _delete_paths([*artifact_directories.values(), *_find_run_files(home, old_ids)])
        for database in databases:
            _vacuum_database(database)
        freed_bytes += max(0, database_bytes - _get_size_bytes(databases))
    return HistoryPruningResult(len(deleted_ids), len(emptied_ids), len(artifact_directories), freed_bytes, dry_run)


def _find_current_run_ids(graph: WorkspaceGraph) -> set[str]:
    records: list[Manifest | Block] = []
    for manifest in graph.context.store.iter_manifests():
        records += [manifest, *manifest.blocks]
    return {run_id for record in records for run_id in (record.dagster_run_id, record.mlflow_run_id) if run_id}


def _find_run_files(home: Path, run_ids: Iterable[str]) -> list[Path]:
    """Return the op outputs, compute logs and SQLite event logs of the Dagster runs `run_ids`."""
    patterns = [pattern for run_id in run_ids for pattern in (f"storage/{run_id}", f"history/runs/{run_id}.db*")]
    return [path for pattern in patterns for path in home.glob(pattern)]


def _find_old_mlflow_runs(tracker: MlflowTracker, cutoff: datetime, retained_run_ids: set[str]) -> dict[str, Path]:
    """Return the artifact directory, by run ID, of each unreferenced run that Purgeline started before `cutoff`."""
    if not (tracker.is_shared or (tracker.directory / DATABASE_FILENAME).exists()):
        return {}
    client = tracker.client
    retained_run_ids = retained_run_ids | set(_iter_registered_run_ids(client))
    query = f"attributes.start_time < {int(cutoff.timestamp() * 1000)} AND tags.dagster_run_id LIKE '%'"
    return {
        run.info.run_id: tracker.directory / ARTIFACTS_DIRECTORY / experiment.name / run.info.run_id
        for experiment in client.search_experiments()
        for run in _iter_runs(client, experiment.experiment_id, query)
        if run.info.run_id not in retained_run_ids
    }


def _iter_runs(client: MlflowClient, experiment_id: str, query: str) -> Iterator[Run]:
    yield from (page := client.search_runs([experiment_id], query))
    while page.token:
        yield from (page := client.search_runs([experiment_id], query, page_token=page.token))


def _iter_registered_run_ids(client: MlflowClient) -> Iterator[str]:
    pages = [client.search_model_versions()]
    while pages[-1].token:
        pages.append(client.search_model_versions(page_token=pages[-1].token))
    return (version.run_id for page in pages for version in page if version.run_id)


def _delete_mlflow_runs(tracker: MlflowTracker, run_ids: Collection[str], older_than: timedelta) -> None:
    """Mark `run_ids` as deleted, and purge with `mlflow gc` all that was marked more than `older_than` ago.

    `mlflow gc` always purges the user's deleted experiments too, so it must not run without the age limit.
    """
    if not run_ids:
        return
    for run_id in run_ids:
        tracker.client.delete_run(run_id)
    options = ["--older-than", f"{older_than.total_seconds():.0f}s", "--tracking-uri", tracker.uri]
    # The command changes MLflow's global state, so it runs in a subprocess. It takes the backend store from the
    # environment, where other users of the machine cannot read the password.
    result = subprocess.run(
        [sys.executable, "-P", "-m", "mlflow", "gc", *options],
        env=os.environ | {"MLFLOW_TRACKING_URI": get_mlflow_database_url() if tracker.is_shared else tracker.uri},
        cwd=tracker.directory,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise DataError(f"`mlflow gc` exited with status {result.returncode}: {last_line}")


def _delete_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _vacuum_database(database: Path) -> None:
    """Release the free pages of the SQLite `database`. A locked database is left for the next call."""
    if database.exists():
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(database, timeout=30)) as connection:
            if connection.execute("PRAGMA freelist_count").fetchone()[0]:
                connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _get_size_bytes(paths: Iterable[Path]) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())
