"""`purgeline init`."""

from typing import Annotated

import typer

from purgeline.cli.options import WorkspaceOption

app = typer.Typer()


@app.command()
def init(
    files: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Your bars. Quote a glob; repeat for more.")
    ] = None,
    binance: Annotated[
        list[str] | None, typer.Option(metavar="SYMBOL", help="Or a symbol to download from Binance; repeat for more.")
    ] = None,
    recipe: Annotated[str, typer.Option(metavar="NAME", help="The study to set up.")] = "quantile-lab",
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A setting of the dataset, such as interval=1h; repeat for more."
        ),
    ] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Inspect your files, or configure a download, and write a commented purgeline.yaml."""
    from purgeline.workspace.config import resolve_workspace_root
    from purgeline.workspace.scaffold import write_workspace

    print(
        "\n".join(
            write_workspace(resolve_workspace_root(workspace), files or [], recipe, binance or [], settings or [])
        )
    )
