"""Entry points that run a long-running service in the calling process, for `purgeline ui` and Docker Compose."""

import os
import socket
import sys
from collections.abc import Sequence
from enum import StrEnum
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from purgeline.resources import connections, mlflow_paths
from purgeline.resources.mlflow_migration import migrate_postgres
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME
from purgeline.workspace.config import (
    CONFIG_FILENAME,
    LOOPBACK_HOST,
    WORKSPACE_ENV_VAR,
    PortSettings,
    read_workspace_config,
)

_DEFINITIONS_ARGUMENTS = ["--module-name", "purgeline.definitions"]


class Service(StrEnum):
    WEBSERVER = "webserver"
    DAEMON = "daemon"
    MLFLOW = "mlflow"
    EXPLORER = "explorer"

    @property
    def port_key(self) -> str:
        return "dagster" if self is Service.WEBSERVER else self.value

    def get_port(self, ports: PortSettings) -> int:
        return int(getattr(ports, self.port_key))


def run_service(root: Path, service: Service, host: str = LOOPBACK_HOST, port: int | None = None) -> None:
    """Run `service` for the workspace at `root` until it exits. `port` defaults to the configured one."""
    config = read_workspace_config(root)
    shared = config.executor == "celery"
    if service is Service.DAEMON:
        _run_daemon(root, shared)
        return
    port = port or service.get_port(config.ports)
    require_free_port(service, port)
    address_arguments = ["--host", host, "--port", str(port)]
    if service is Service.WEBSERVER:
        _run_webserver(root, shared, address_arguments, f"http://{LOOPBACK_HOST if host == '0.0.0.0' else host}:{port}")
    elif service is Service.MLFLOW:
        _run_mlflow(root, shared, address_arguments)
    else:
        _exec_module(root, "purgeline.explorer", address_arguments)


def run_worker(root: Path, gpu: bool, concurrency: int) -> NoReturn:
    """Replace this process with a Celery worker for the GPU queue if `gpu`, else for the CPU queue."""
    if read_workspace_config(root).executor != "celery":
        raise DataError(
            f"This workspace runs in one process. To use workers, set `executor: celery` in {CONFIG_FILENAME}."
        )
    connections.prepare_postgres()
    connections.require_redis()
    connections.get_mlflow_url()
    queue = "gpu" if gpu else "cpu"
    name = f"{queue}-{os.getpid()}@%h"
    options = ["--queues", queue, "--hostname", name, "--concurrency", str(concurrency), "--loglevel", "info"]
    _exec_module(
        root, "purgeline.orchestration.celery_tasks", ["worker", *options, "--without-gossip", "--without-mingle"]
    )


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK_HOST, port)) == 0


def require_free_port(service: Service, port: int) -> None:
    if is_port_open(port):
        raise DataError(
            f"Port {port} is in use. Stop what uses it, or set `ports: "
            f"{{{service.port_key}: ...}}` in {CONFIG_FILENAME}."
        )


def create_daemon_lock(root: Path) -> FileLock:
    """Return the lock that permits one daemon per workspace. Two daemons would each start every run."""
    return FileLock(root / STATE_DIRECTORY_NAME / "daemon.lock", timeout=2)


def _run_daemon(root: Path, shared: bool) -> None:
    from purgeline.orchestration.alerts import resolve_webhook
    from purgeline.resources.dagster_instance import prepare_dagster_home, set_tick_retention
    from purgeline.services.config_watcher import alert_on_invalid_config
    from purgeline.workspace.graph import WorkspaceGraph

    config = WorkspaceGraph(root).config
    if config.alerts:
        resolve_webhook(config.alerts)
    try:
        acquired_lock = create_daemon_lock(root).acquire()
    except Timeout:
        raise DataError("This workspace already has a daemon, from `purgeline ui` or another service.") from None
    with acquired_lock:
        set_tick_retention(prepare_dagster_home(root, shared), config.retention.history)
        alert_on_invalid_config(root)
        _run_dagster_script(root, shared, "dagster-daemon", ["run"])


def _run_webserver(root: Path, shared: bool, address_arguments: list[str], url: str) -> None:
    from purgeline.services.config_watcher import reload_on_config_change

    reload_on_config_change(root, url)
    _run_dagster_script(root, shared, "dagster-webserver", address_arguments)


def _run_dagster_script(root: Path, shared: bool, script: str, arguments: list[str]) -> None:
    """Run the console `script` in this process, so that the thread that watches the configuration stays alive."""
    from purgeline.resources.dagster_instance import open_instance

    with open_instance(root, shared) as instance:
        os.environ["DAGSTER_HOME"] = instance.root_directory
    _enter_state_directory(root)
    sys.argv = [script, *arguments, *_DEFINITIONS_ARGUMENTS]
    entry_points(group="console_scripts")[script].load()()


def _run_mlflow(root: Path, shared: bool, address_arguments: list[str]) -> NoReturn:
    from purgeline.resources.tracking import MlflowTracker

    local_tracker = MlflowTracker(root / mlflow_paths.MLFLOW_DIRECTORY, ui_url="")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    if shared:
        connections.prepare_postgres()
        migrate_postgres(connections.get_mlflow_database_url(), connections.MLFLOW_SCHEMA)
        allowed_hosts = [LOOPBACK_HOST, "localhost", urlsplit(connections.get_mlflow_url()).hostname]
        os.environ.setdefault("MLFLOW_SERVER_ALLOWED_HOSTS", ",".join(f"{name},{name}:*" for name in allowed_hosts))
        artifact_arguments = [
            "--artifacts-destination",
            str(local_tracker.directory / mlflow_paths.ARTIFACTS_DIRECTORY),
        ]
    else:
        local_tracker.create_client()
        artifact_arguments = ["--no-serve-artifacts"]
    # Passed in the environment, because any user of the machine can read command-line arguments.
    os.environ["MLFLOW_BACKEND_STORE_URI"] = connections.get_mlflow_database_url() if shared else local_tracker.uri
    _exec_module(root, "mlflow", ["server", "--workers", "1", *artifact_arguments, *address_arguments])


def _exec_module(root: Path, module: str, arguments: Sequence[str]) -> NoReturn:
    _enter_state_directory(root)
    os.execv(sys.executable, [sys.executable, "-m", module, *arguments])


def _enter_state_directory(root: Path) -> None:
    """Export the workspace path and change to its state directory.

    Python imports from the current directory, so a service must run in one that contains no user files.
    """
    os.environ[WORKSPACE_ENV_VAR] = str(root)
    (root / STATE_DIRECTORY_NAME).mkdir(exist_ok=True)
    os.chdir(root / STATE_DIRECTORY_NAME)
