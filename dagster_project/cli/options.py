"""Options and arguments shared by several commands."""

from pathlib import Path
from typing import Annotated

import typer

WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        "--workspace",
        "-w",
        metavar="DIR",
        help="The workspace. Default: PURGELINE_WORKSPACE, or the current directory.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A study's name in purgeline.yaml.")]
ModelOption = Annotated[str, typer.Option(metavar="NAME", help="One of the study's models.")]
