"""Commands that run a workspace as a service."""

from typing import Annotated, Literal

import typer

import purgeline
from purgeline.cli.options import WorkspaceOption

app = typer.Typer()
PortOption = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the service's entry under `ports:`.")]


@app.command("service")
def start_service(
    name: Literal["webserver", "daemon", "mlflow", "explorer"],
    host: Annotated[str, typer.Option(help="The address to listen on. No service has authentication.")] = "127.0.0.1",
    port: PortOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Run one service until it is stopped. The daemon runs the schedules and sensors."""
    from purgeline.services.entry_points import Service, run_service

    run_service(purgeline.open(workspace).root, Service(name), host, port)


@app.command()
def worker(
    gpu: Annotated[bool, typer.Option("--gpu", help="Run only the steps that need the GPU.")] = False,
    concurrency: Annotated[int, typer.Option(min=1, help="Concurrent steps. Each may use every core.")] = 1,
    workspace: WorkspaceOption = None,
) -> None:
    """Run a Celery worker, for a workspace with `executor: celery`."""
    from purgeline.services.entry_points import run_worker

    run_worker(purgeline.open(workspace).root, gpu, concurrency)


@app.command()
def health(
    name: Literal["webserver", "daemon", "mlflow", "explorer", "worker"],
    port: PortOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Exit with status 0 if the service responds on this machine."""
    from purgeline.services.health import require_healthy

    require_healthy(purgeline.open(workspace).root, name, port)
    print(f"The {name} is healthy.")
