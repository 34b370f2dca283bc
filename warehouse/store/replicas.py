"""Replicas of the lock file and of the logs in `records/`, which reveal a loss and repair it.

A replica is written after its original, so a killed process can leave it older than the original, but never newer.
"""

from pathlib import Path

from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME

# One survives the deletion of `.purgeline/`, and the other that of `records/`.
_REPLICA_DIRECTORIES = ("records/replicas", f"{STATE_DIRECTORY_NAME}/replicas")


def read_replicas(workspace: Path, relative_path: str) -> list[bytes]:
    """Return the content of each existing replica of `relative_path`, starting with the one in `records/`."""
    return [content for content in map(read_file, _list_replica_paths(workspace, relative_path)) if content is not None]


def write_replicas(workspace: Path, relative_path: str, content: bytes) -> None:
    """Make `content` that of every replica of `relative_path`. The caller must hold the lock on the original."""
    for path in _list_replica_paths(workspace, relative_path):
        if read_file(path) != content:
            write_file(path, content)


def list_served_studies(workspace: Path) -> list[str]:
    """Return the names of the studies that have a directory in `records/forecasts`, or in a replica of it."""
    directories = [workspace / "records" / "forecasts", *_list_replica_paths(workspace, "records/forecasts")]
    return sorted({path.name for directory in directories for path in directory.glob("*/")})


def _list_replica_paths(workspace: Path, relative_path: str) -> list[Path]:
    return [workspace / directory / relative_path.removeprefix("records/") for directory in _REPLICA_DIRECTORIES]
