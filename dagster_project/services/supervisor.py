"""The supervisor behind `purgeline ui`, which runs all services on the loopback interface."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from purgeline.orchestration.alerts import resolve_webhook
from purgeline.services.entry_points import Service, create_daemon_lock, is_port_open, require_free_port
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME
from purgeline.workspace.config import LOOPBACK_HOST
from purgeline.workspace.graph import WorkspaceGraph

_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 15
_DISPLAY_NAMES = {Service.WEBSERVER: "Dagster", Service.MLFLOW: "MLflow", Service.EXPLORER: "Explorer"}


def supervise_services(graph: WorkspaceGraph) -> None:
    """Start the services, print each URL once its port is open, and return on SIGINT, SIGTERM or SIGHUP."""
    pending_ports = {service: service.get_port(graph.config.ports) for service in _DISPLAY_NAMES}
    for service, port in pending_ports.items():
        require_free_port(service, port)
    if graph.config.alerts:
        resolve_webhook(graph.config.alerts)
    services = list(pending_ports)
    # If the lock is taken, a daemon is already running and serves this UI too.
    with suppress(Timeout), create_daemon_lock(graph.root):
        services.append(Service.DAEMON)
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _start_services(graph.root, services) as processes:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            for service, process in processes.items():
                if process.poll() is not None or (service in pending_ports and time.monotonic() > deadline):
                    raise DataError(
                        f"The {service} service is not running. Its log is {_get_log_path(graph.root, service)}."
                    )
                if service in pending_ports and is_port_open(pending_ports[service]):
                    print(
                        f"{_DISPLAY_NAMES[service]:8} http://{LOOPBACK_HOST}:{pending_ports.pop(service)}", flush=True
                    )
            time.sleep(0.2)


def _get_log_path(root: Path, service: Service) -> Path:
    return root / STATE_DIRECTORY_NAME / "logs" / f"{service}.log"


@contextmanager
def _start_services(root: Path, services: list[Service]) -> Iterator[dict[Service, subprocess.Popen[bytes]]]:
    """Start `services`, and stop them on exit.

    Each gets its own process group, because its children can outlive it.
    """
    processes: dict[Service, subprocess.Popen[bytes]] = {}
    try:
        for service in services:
            _get_log_path(root, service).parent.mkdir(parents=True, exist_ok=True)
            with _get_log_path(root, service).open("wb") as log_file:
                processes[service] = subprocess.Popen(
                    [sys.executable, "-m", "purgeline", "service", service, "--workspace", str(root)],
                    cwd=_get_log_path(root, service).parent,
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    start_new_session=True,
                )
        yield processes
    finally:
        try:
            _signal_process_groups(processes.values(), signal.SIGINT)
            deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            while time.monotonic() < deadline and any(process.poll() is None for process in processes.values()):
                time.sleep(0.1)
        finally:
            _signal_process_groups(processes.values(), signal.SIGKILL)


def _signal_process_groups(processes: Iterable[subprocess.Popen[bytes]], signal_number: signal.Signals) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
