"""Commands that build a workspace's assets."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import purgeline
from purgeline.cli.options import JsonOption, ModelOption, StudyArgument, WorkspaceOption
from purgeline.cli.output import print_scores, print_table

if TYPE_CHECKING:
    from purgeline.planning.dry_run import PlannedChange

app = typer.Typer()
_ACTION_JSON_KEYS = {"build": "built", "may": "may", "fail": "failed", "reuse": "reused"}
_SUMMARY_PHRASES = {"built": "would be built", "may": "may be", "failed": "would fail", "reused": "would be reused"}


@app.command()
def run(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Datasets, studies or asset keys.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be built and why; change nothing.")
    ] = False,
    rebuild: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="FROM UNTIL", help="Rebuild the blocks between two dates, even if up to date."),
    ] = None,
    as_json: JsonOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Materialize the named assets and their upstream assets (default: all)."""
    opened_workspace = purgeline.open(workspace)
    if dry_run:
        _print_changes(opened_workspace.dry_run(*names or (), rebuild=rebuild), as_json)
        return
    result = opened_workspace.run(*names or (), rebuild=rebuild)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"{len(result.built)} built, {len(result.reused)} reused.")
    for key in result.built + result.reused:
        if key.partition("/")[2] == "report":
            print(f"See the result with `purgeline report {key.partition('/')[0]}`.")


def _print_changes(changes: Sequence[PlannedChange], as_json: bool) -> None:
    keys = {
        name: [change.key for change in changes if change.action == action]
        for action, name in _ACTION_JSON_KEYS.items()
    }
    if as_json:
        print(json.dumps(keys | {"assets": [asdict(change) for change in changes]}))
        return
    cells = [
        [
            change.key,
            change.action,
            f"{change.blocks:,} of {change.of:,}" if change.of else "",
            "; ".join(change.reasons),
        ]
        for change in changes
        if change.action != "reuse"
    ]
    if cells:
        print_table(["asset", "action", "blocks", "why"], cells, [False, False, True, False])
    counts = [
        f"{len(keys[name])} {phrase}" for name, phrase in _SUMMARY_PHRASES.items() if keys[name] or name != "failed"
    ]
    print(f"{', '.join(counts)}. Nothing was changed.")


@app.command()
def repin(study: StudyArgument, workspace: WorkspaceOption = None) -> None:
    """Accept changed split settings, and report which rows that exposes."""
    print("\n".join(purgeline.open(workspace).repin(study)))


@app.command()
def holdout(
    study: StudyArgument,
    model: ModelOption,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Recorded in the ledger and in every report.")],
    again: Annotated[bool, typer.Option("--again", help="Open a holdout that has been read before.")] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Evaluate one model on the holdout, and record the access in the ledger."""
    opened_workspace = purgeline.open(workspace)
    leaderboard = opened_workspace.holdout(study, model, reason, again)
    report = opened_workspace.report(study)
    print(f"{study}: holdout{' (simulated data)' if report.simulated else ''}")
    print_scores(leaderboard)
    print("", report.verdict[-1], f"Report: {report.path}", sep="\n")


@app.command()
def ui(workspace: WorkspaceOption = None) -> None:
    """Start Dagster with its schedules, MLflow and the explorer, and print their addresses. Ctrl-C stops them."""
    purgeline.open(workspace).ui()
