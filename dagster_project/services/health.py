"""Health checks for the services on this machine."""

import socket
from pathlib import Path

from purgeline.resources.connections import require_redis
from purgeline.services.entry_points import Service
from purgeline.warehouse.errors import DataError
from purgeline.workspace.config import LOOPBACK_HOST, read_workspace_config

_HEALTH_PATHS = {Service.WEBSERVER: "server_info", Service.MLFLOW: "health", Service.EXPLORER: ""}
_TIMEOUT_SECONDS = 20


def require_healthy(root: Path, name: str, port: int | None = None) -> None:
    """Raise `DataError` unless the service `name` responds. `port` overrides the configured port."""
    config = read_workspace_config(root)
    if name == "worker":
        is_healthy = _is_worker_responding(root)
    elif (service := Service(name)) is Service.DAEMON:
        is_healthy = _has_daemon_heartbeat(root, config.executor == "celery")
    else:
        is_healthy = _is_url_healthy(
            f"http://{LOOPBACK_HOST}:{port or service.get_port(config.ports)}/{_HEALTH_PATHS[service]}"
        )
    if not is_healthy:
        raise DataError(f"The {name} does not respond. Start it, or read its log.")


def _is_url_healthy(url: str) -> bool:
    import requests

    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(url, timeout=_TIMEOUT_SECONDS).ok
        except requests.RequestException:
            return False


def _has_daemon_heartbeat(root: Path, shared: bool) -> bool:
    from purgeline.orchestration.dagster_internals import are_daemons_live
    from purgeline.resources.dagster_instance import open_instance

    with open_instance(root, shared) as instance:
        return are_daemons_live(instance, heartbeat_tolerance_seconds=300)


def _is_worker_responding(root: Path) -> bool:
    require_redis()
    from purgeline.orchestration.celery_tasks import create_celery_app, get_worker_queues

    return any(
        name.endswith(f"@{socket.gethostname()}")
        for name in get_worker_queues(create_celery_app(root), timeout_seconds=5)
    )
