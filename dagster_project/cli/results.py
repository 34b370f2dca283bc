"""Commands that read results."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import purgeline
from purgeline.cli.options import JsonOption, ModelOption, StudyArgument, WorkspaceOption
from purgeline.cli.output import print_report, print_rows

app = typer.Typer()


@app.command()
def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL. SHOW ALL TABLES lists the tables.")],
    output_format: Annotated[Literal["table", "csv", "json"], typer.Option("--format")] = "table",
    workspace: WorkspaceOption = None,
) -> None:
    """Query the tables, such as btc.bars or lab.metrics."""
    print_rows(purgeline.open(workspace).sql(query), output_format)


@app.command()
def report(
    study: StudyArgument,
    all_runs: Annotated[
        bool, typer.Option("--all-runs", help="Rank every configuration scored on these rows.")
    ] = False,
    bundle: Annotated[bool, typer.Option("--bundle", help="Also write the evidence bundle, for a paper.")] = False,
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The bundle's directory. Default: bundles/STUDY.")
    ] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Print a study's leaderboard and verdict, and the path of its HTML report."""
    opened_workspace = purgeline.open(workspace)
    print_report(study, opened_workspace.report(study), all_runs)
    if bundle or to:
        print(f"Bundle: {opened_workspace.bundle(study, to)}")


@app.command()
def compare(
    study: StudyArgument,
    a: Annotated[str, typer.Argument(metavar="A")],
    b: Annotated[str, typer.Argument(metavar="B")],
    as_json: JsonOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Test whether model A beats B on the same validation rows, with a paired confidence interval."""
    from purgeline.warehouse.report.formatting import format_score, format_score_interval

    result = purgeline.open(workspace).compare(study, a, b)
    if as_json:
        print(json.dumps(asdict(result) | {"winner": result.winner}))
        return
    print(
        {a: f"{a} beats {b}.", b: f"{b} beats {a}.", None: f"Neither {a} nor {b} is shown to be better."}[result.winner]
    )
    print(f"Loss ({result.loss}) on {result.rows:,} validation rows: {a} {result.loss_a:.5f}, {b} {result.loss_b:.5f}.")
    print(
        f"Skill of {a} over {b}: {format_score('signed_percent', result.skill)}, 95% interval "
        f"{format_score_interval('signed_percent', result.low, result.high)}. Diebold-Mariano p: "
        f"{format_score('p_value', result.p_value)}."
    )
    if result.caveat:
        print(f"Caveat: {result.caveat}.")


@app.command()
def export(
    study: StudyArgument,
    model: ModelOption,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    workspace: WorkspaceOption = None,
) -> None:
    """Export a model for a runtime without Python: a table as JSON, or a network as ONNX."""
    print(*purgeline.open(workspace).export(study, model, to), sep="\n")
