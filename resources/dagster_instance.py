"""The workspace's Dagster instance, shared by the CLI, the UI and the schedules."""

import math
import shutil
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import dagster as dg
import yaml
from filelock import FileLock
from platformdirs import user_cache_path

from purgeline.resources.connections import POSTGRES_URL_ENV_VAR, prepare_postgres
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME

# Runs with this tag execute one at a time. Untagged runs are not counted, so they cannot block the queue.
SERIAL_RUN_TAG = "purgeline/in_turn"
# Dagster's default for sensors, which skip most of their ticks.
_MAX_SKIPPED_TICK_DAYS = 7
# Dagster puts its home directory, unescaped, into SQLite URLs and glob patterns.
_UNSAFE_CHARACTERS = frozenset("%?*[")
_INSTANCE_SETTINGS: dict[str, object] = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "python_logs": {"python_log_level": "INFO"},
    "concurrency": {
        "runs": {"max_concurrent_runs": -1, "tag_concurrency_limits": [{"key": SERIAL_RUN_TAG, "limit": 1}]}
    },
    "run_monitoring": {"enabled": True, "start_timeout_seconds": 600},
    # Steps retry their own transient failures. A whole run is retried only if it was interrupted.
    "run_retries": {"enabled": True, "retry_on_asset_or_op_failure": False},
}


def prepare_dagster_home(workspace: Path, shared: bool = False) -> Path:
    """Write `dagster.yaml`, preserving keys that the user added, and return the Dagster home directory.

    A `shared` instance stores its history in PostgreSQL.
    """
    home = workspace / STATE_DIRECTORY_NAME / ("dagster-shared" if shared else "dagster")
    storage = {"storage": {"postgres": {"postgres_url": {"env": POSTGRES_URL_ENV_VAR}}}} if shared else {}
    _update_settings(home, _INSTANCE_SETTINGS | storage)
    return home


def set_tick_retention(home: Path, retention: timedelta) -> None:
    """Configure the daemon of the instance at `home` to purge ticks older than `retention`, rounded up to days."""
    days = max(1, math.ceil(retention / timedelta(days=1)))
    sensor_days = {"started": days, "success": days, "failure": days, "skipped": min(days, _MAX_SKIPPED_TICK_DAYS)}
    policies = {"schedule": {"purge_after_days": days}, "sensor": {"purge_after_days": sensor_days}}
    _update_settings(home, {"retention": policies})


def _update_settings(home: Path, settings: dict[str, object]) -> None:
    config_path = home / "dagster.yaml"
    existing_settings = (yaml.safe_load(config_path.read_bytes()) if config_path.exists() else None) or {}
    if existing_settings | settings != existing_settings:
        write_file(config_path, yaml.safe_dump(existing_settings | settings))


def open_instance(workspace: Path, shared: bool = False) -> dg.DagsterInstance:
    """Open the Dagster instance of `workspace`, creating its tables under a lock so that processes do not race."""
    home = prepare_dagster_home(workspace, shared)
    home = home if shared else _get_or_create_safe_path(home)
    with FileLock(home / "create.lock"):
        if shared:
            prepare_postgres()
        elif not (home / "history").exists():
            _create_databases(home)
        return dg.DagsterInstance.from_config(str(home))


def _get_or_create_safe_path(home: Path) -> Path:
    """Return `home`, or a symbolic link to it in the user's cache if it has any of `_UNSAFE_CHARACTERS`."""
    if _UNSAFE_CHARACTERS.isdisjoint(str(home)):
        return home
    link = user_cache_path("purgeline") / "dagster-homes" / compute_digest(str(home))
    if not _UNSAFE_CHARACTERS.isdisjoint(str(link)):
        raise DataError(f"Dagster cannot use a path with %, ?, * or [. Move {home}, or set XDG_CACHE_HOME.")
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(home.absolute(), target_is_directory=True)
    return link


def _create_databases(home: Path) -> None:
    """Create the SQLite databases in a temporary directory, so that a killed process leaves none incomplete."""
    with TemporaryDirectory(prefix=".", dir=home) as temporary_directory:
        shutil.copy(home / "dagster.yaml", temporary_directory)
        with dg.DagsterInstance.from_config(temporary_directory) as instance:
            instance.get_runs_count()
        shutil.rmtree(home / "schedules", ignore_errors=True)
        for name in ("schedules", "history"):
            Path(temporary_directory, name).rename(home / name)
