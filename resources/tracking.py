"""MLflow: one run for every materialization, in an experiment named after the dataset or study."""

import json
import logging
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from filelock import FileLock

from purgeline.resources.connections import get_mlflow_url
from purgeline.resources.mlflow_migration import migrate_sqlite
from purgeline.resources.mlflow_paths import (
    ARTIFACTS_DIRECTORY,
    DATABASE_FILENAME,
    build_sqlite_url,
    relocate_artifact_paths,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

# Holds, for each study, a digest of the promotions that were last mirrored to the model registry.
REGISTRY_SYNC_DIRECTORY = "registered"
_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 5000
# Without this tag, MLflow's UI opens an experiment on its language-model pages.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


@dataclass(frozen=True)
class TrackingEntry:
    asset: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    artifacts: Sequence[Path] = ()
    document: Mapping[str, object] | None = None
    failure: str | None = None


@dataclass(frozen=True)
class TrackedRun:
    id: str
    url: str


@dataclass(frozen=True)
class MlflowTracker:
    """Records runs through MLflow's client, which is imported on first use.

    `directory` holds the artifacts, and the SQLite database unless the tracker `is_shared` through a server. Links to
    runs start with `ui_url`.
    """

    directory: Path
    ui_url: str
    is_shared: bool = False

    @property
    def uri(self) -> str:
        return get_mlflow_url() if self.is_shared else build_sqlite_url(self.directory / DATABASE_FILENAME)

    @cached_property
    def client(self) -> MlflowClient:
        """The client that all calls of this tracker share."""
        return self.create_client()

    def create_client(self) -> MlflowClient:
        """Return a new client, after creating, migrating or relocating the local database as required."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # Dagster retries the step and shows each attempt. The client's default retries take minutes and log nothing.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        with self._create_lock():
            if not self.is_shared:
                if not (self.directory / DATABASE_FILENAME).exists():
                    self._create_database()
                migrate_sqlite(self.directory / DATABASE_FILENAME)
            relocate_artifact_paths(self.directory)
            return MlflowClient(self.uri, self.uri)

    def record_run(self, entry: TrackingEntry) -> TrackedRun:
        """Record `entry` as a terminated run, in the experiment named by the first part of its asset key."""
        client = self.client
        from mlflow.entities import Metric, Param

        experiment_id = self._get_or_create_experiment(entry.asset.partition("/")[0])
        time_ms = int(time.time() * 1000)
        tags = dict(entry.tags) | ({} if entry.failure is None else {"failure": entry.failure})
        run_id = client.create_run(experiment_id, time_ms, _sanitize_items(tags), entry.asset).info.run_id
        points = [(key, 0, value) for key, value in entry.metrics.items()]
        points += [(key, int(step), value) for key, curve in entry.curves.items() for step, value in curve]
        client.log_batch(
            run_id,
            [Metric(_sanitize_key(key), value, time_ms, step) for key, step, value in points],
            [Param(key, value) for key, value in _sanitize_items(entry.params).items()],
        )
        for path in entry.artifacts:
            client.log_artifact(run_id, str(path))
        if entry.document:
            client.log_text(run_id, json.dumps(entry.document, indent=2, default=str), "materialization.json")
        client.set_terminated(run_id, "FINISHED" if entry.failure is None else "FAILED", time_ms)
        url = f"{self.ui_url}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"
        return TrackedRun(run_id, url)

    def _get_or_create_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`, which is restored if it was deleted."""
        client = self.client
        with self._create_lock():
            if not (experiment := client.get_experiment_by_name(name)):
                local_uri = (self.directory / ARTIFACTS_DIRECTORY / name).as_uri()
                artifact_uri = f"mlflow-artifacts:/{name}" if self.is_shared else local_uri
                return client.create_experiment(name, artifact_uri, _EXPERIMENT_TAGS)
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return str(experiment.experiment_id)

    def _create_database(self) -> None:
        """Create the database in a temporary directory, because MLflow cannot open a partly migrated one."""
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        shutil.rmtree(self.directory / REGISTRY_SYNC_DIRECTORY, ignore_errors=True)
        artifact_uri = (self.directory / ARTIFACTS_DIRECTORY).as_uri()
        with TemporaryDirectory(prefix=".", dir=self.directory) as temporary_directory:
            database = Path(temporary_directory, DATABASE_FILENAME)
            SqlAlchemyStore(build_sqlite_url(database), artifact_uri).engine.dispose()
            # The file keeps this mode, in which a commit syncs once and the UI's reads do not block it.
            with closing(sqlite3.connect(database)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
            database.rename(self.directory / DATABASE_FILENAME)
        # MLflow caches one engine per URI, whose connections may be open on a database that was since deleted.
        SqlAlchemyStore(self.uri, artifact_uri).engine.dispose()

    def _create_lock(self) -> FileLock:
        """Return the inter-process lock that serializes the creation of the database and of experiments."""
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / "create.lock")


def _sanitize_items(items: Mapping[str, str]) -> dict[str, str]:
    return {_sanitize_key(key): value[:_MAX_VALUE_LENGTH] for key, value in items.items()}


def _sanitize_key(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)[:_MAX_KEY_LENGTH]
