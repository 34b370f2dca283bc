"""The resource that locates a workspace's data."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WarehouseResource:
    """The workspace directory `path`, with its source files, lock file and block store.

    `asset_keys` lists all its assets, and `explorer` is the explorer's URL. These are not run configuration, because
    Dagster would store that and reuse it after the workspace has moved or changed.
    """

    path: Path
    asset_keys: list[str]
    explorer: str
