"""Commands that issue forecasts, refit models and roll back the serving version."""

from typing import TYPE_CHECKING, Annotated

import typer

import purgeline
from purgeline.cli.options import JsonOption, StudyArgument, WorkspaceOption
from purgeline.cli.output import print_rows

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()
_MAX_DISPLAYED_FOLDS = 10


@app.command()
def forecast(study: StudyArgument, as_json: JsonOption = False, workspace: WorkspaceOption = None) -> None:
    """Issue and record a forecast from the latest complete bar."""
    import polars.selectors as cs

    rows = purgeline.open(workspace).forecast(study)
    if as_json:
        print_rows(rows, "json")
        return
    versions = ", ".join(map(str, rows["version"].unique().sort()))
    print(f"{study}: {rows[0, 'model']}, version {versions}. Times are UTC, and returns are log returns.")
    displayed_rows = rows.select("symbol", "origin", "target", "horizon", "ends_at", cs.float())
    print_rows(_format_timestamps(displayed_rows.with_columns(cs.float().round_sig_figs(4))), "table")


@app.command()
def refit(study: StudyArgument, workspace: WorkspaceOption = None) -> None:
    """Fit the forward folds that are due, and promote each that passes its evaluation."""
    _print_folds(purgeline.open(workspace).refit(study))


@app.command()
def rollback(
    study: StudyArgument,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Default: the previously served version.")] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Serve from an earlier fit, until a later refit is promoted."""
    _print_folds(purgeline.open(workspace).rollback(study, to))


def _print_folds(folds: pl.DataFrame) -> None:
    displayed_rows = folds.filter(
        (folds["version"] > folds.height - _MAX_DISPLAYED_FOLDS) | (folds["state"] == "serving")
    )
    print_rows(_format_timestamps(displayed_rows.drop("trained_from", "decided_at")), "table")


def _format_timestamps(rows: pl.DataFrame) -> pl.DataFrame:
    import polars.selectors as cs

    return rows.with_columns(cs.datetime().dt.to_string("%Y-%m-%d %H:%M"))
