"""The paths of MLflow's files in a workspace, and their migration after the workspace is moved or copied."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME

MLFLOW_DIRECTORY = f"{STATE_DIRECTORY_NAME}/mlflow"
DATABASE_FILENAME = "mlflow.db"
ARTIFACTS_DIRECTORY = "artifacts"
_URI_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("experiments", "artifact_location"),
)


def build_sqlite_url(database: Path) -> str:
    """Return the SQLAlchemy URL of the file `database`, whose path may contain `%`, `?` or `#`."""
    return f"sqlite:///{quote(str(database))}"


def relocate_artifact_paths(mlflow_directory: Path) -> None:
    """Point the artifact URIs that the database stored under another workspace path to `mlflow_directory`.

    MLflow makes every local artifact URI absolute and has no interface to change one, so this uses SQL. It writes
    nothing unless the workspace's path has changed.
    """
    database = mlflow_directory / DATABASE_FILENAME
    if not database.exists():
        return
    suffix = f"/{MLFLOW_DIRECTORY}/{ARTIFACTS_DIRECTORY}/"
    current_prefix = f"{(mlflow_directory / ARTIFACTS_DIRECTORY).as_uri()}/"
    # A database that is read-only or locked is left for the next call.
    with suppress(sqlite3.Error), closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        uris = [uri or "" for (uri,) in connection.execute("SELECT artifact_location FROM experiments")]
        for old_prefix in {uri.rpartition(suffix)[0] + suffix for uri in uris if suffix in uri} - {current_prefix}:
            for table, column in _URI_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                    f" WHERE instr({column}, :old) = 1",
                    {"new": current_prefix, "old": old_prefix},
                )
