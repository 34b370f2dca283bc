"""`python -m purgeline.explorer`, which `purgeline ui` starts."""

from pathlib import Path
from typing import Annotated

import typer
import uvicorn

from purgeline.explorer.app import create_explorer_app
from purgeline.workspace.config import LOOPBACK_HOST, read_workspace_config, resolve_workspace_root


def main(
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = LOOPBACK_HOST,
    port: Annotated[int | None, typer.Option(help="By default `ports.explorer`.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="An additional allowed Host header value.")] = None,
    workspace: Annotated[
        Path | None,
        typer.Option(
            "--workspace",
            "-w",
            metavar="DIR",
            help="The workspace. Default: PURGELINE_WORKSPACE, or the current directory.",
        ),
    ] = None,
) -> None:
    """Serve the explorer."""
    root = resolve_workspace_root(workspace)
    app = create_explorer_app(root, allow_host or ())
    uvicorn.run(app, host=host, port=port or read_workspace_config(root).ports.explorer, server_header=False, ws="none")


if __name__ == "__main__":
    typer.run(main)
