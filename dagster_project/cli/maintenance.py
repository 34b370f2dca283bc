"""Commands for integrity checks, recovery and garbage collection."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import purgeline
from purgeline.cli.options import JsonOption, WorkspaceOption

app = typer.Typer()


@app.command()
def verify(as_json: JsonOption = False, workspace: WorkspaceOption = None) -> None:
    """Check the stored files against their hashes. The next run rebuilds corrupt blocks."""
    report = purgeline.open(workspace).verify()
    print(json.dumps(asdict(report)) if as_json else "\n".join(report.format_summary()))
    if report.faults:
        raise typer.Exit(1)


@app.command()
def recover(
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Accept a loss that no replica repairs. Recorded in the ledger.")
    ] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Restore a deleted or truncated lock, ledger or promotion log from its replica."""
    print("\n".join(purgeline.open(workspace).recover(reason)))


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be deleted; delete nothing.")] = False,
    grace: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Keep blocks that were in use this recently, such as 10m.")
    ] = None,
    as_json: JsonOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Delete old run history, and data that no table, record, running job or recent reader references."""
    result = purgeline.open(workspace).gc(dry_run, grace)
    print(json.dumps(asdict(result)) if as_json else "\n".join(result.format_summary()))
