"""`purgeline demo`."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

import purgeline
from purgeline.cli.output import print_report

app = typer.Typer()


@app.command()
def demo(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("demo"),
    tokens: Annotated[
        bool, typer.Option("--tokens", help="Also download a backbone and build the embedding store.")
    ] = False,
) -> None:
    """Create a workspace with simulated market data, and run it."""
    from purgeline.workspace.demo import write_demo

    write_demo(directory, tokens)
    workspace = purgeline.open(directory)
    workspace.run()
    for study in workspace.studies:
        print_report(study, workspace.report(study))
        print()
    command = "purgeline" if shutil.which("purgeline") else f"{shlex.quote(sys.executable)} -m purgeline"
    print("Next, open a report in a browser, or:")
    for arguments in ("ui", "sql 'FROM lab.metrics LIMIT 5'"):
        print(f"  {command} {arguments} --workspace {shlex.quote(str(directory))}")
