"""Watches `purgeline.yaml`, its plugins and their local imports for changes, in long-running services.

The daemon reloads the definitions every minute by itself, and each run loads them when it starts.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread

import requests

from purgeline.orchestration.alerts import AlertEvent, send_alert
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.local_modules import find_local_modules
from purgeline.workspace.config import CONFIG_FILENAME, read_workspace_config
from purgeline.workspace.graph import WorkspaceGraph

CONFIG_POLL_INTERVAL_SECONDS = 2.0
_logger = logging.getLogger("purgeline")


def reload_on_config_change(root: Path, webserver_url: str) -> None:
    """Make the Dagster webserver at `webserver_url` reload whenever the configuration in `root` changes."""

    def reload_workspace() -> None:
        with requests.Session() as session:
            session.trust_env = False
            session.post(
                f"{webserver_url}/graphql", json={"query": "mutation {reloadWorkspace {__typename}}"}, timeout=300
            )

    _watch_config(root, reload_workspace)


def alert_on_invalid_config(root: Path) -> None:
    """Send an alert to the last valid webhook when the configuration becomes invalid, since no schedule runs then."""
    alerts = read_workspace_config(root).alerts

    def validate_config() -> None:
        nonlocal alerts
        try:
            alerts = WorkspaceGraph(root).config.alerts
        except ValueError as error:
            _logger.error(message := f"Nothing will run until the configuration is fixed. {error}")
            send_alert(alerts, root, AlertEvent([message]))

    _watch_config(root, validate_config)


def _watch_config(root: Path, on_change: Callable[[], None]) -> None:
    """Call `on_change`, from a daemon thread, after each change that is stable for two consecutive polls."""

    def poll_forever(handled_mtimes: list[int]) -> None:
        previous_mtimes = handled_mtimes
        while True:
            time.sleep(CONFIG_POLL_INTERVAL_SECONDS)
            if (mtimes := _get_config_mtimes(root)) == previous_mtimes != handled_mtimes:
                try:
                    on_change()
                    handled_mtimes = mtimes
                except Exception as error:
                    _logger.warning("Could not apply a change to %s, will retry: %s", CONFIG_FILENAME, error)
            previous_mtimes = mtimes

    Thread(target=poll_forever, args=(_get_config_mtimes(root),), daemon=True).start()


def _get_config_mtimes(root: Path) -> list[int]:
    mtimes: list[int] = []
    with suppress(DataError, OSError):
        mtimes.append((root / CONFIG_FILENAME).stat().st_mtime_ns)
        for name in read_workspace_config(root).plugins:
            mtimes.extend(path.stat().st_mtime_ns for path in (root / name, *find_local_modules(root / name).values()))
    return mtimes
