"""The `trace` command, which queries the lineage of a row, a metric or a bar."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from purgeline.cli.options import JsonOption, StudyArgument, WorkspaceOption
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.role import Role

if TYPE_CHECKING:
    from purgeline.warehouse.store.records import FrozenRecord

app = typer.Typer()
# The options that each query type accepts, besides --model.
_ALLOWED_OPTIONS = {
    "origin": ("symbol", "table", "fold", "horizon", "as_of", "verify"),
    "bar": ("symbol",),
    "metric": ("fold", "horizon", "role", "slice", "baseline", "rows"),
}


def _create_option(metavar: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, show_default=False)


@app.command()
def trace(
    study: StudyArgument,
    origin: Annotated[str | None, _create_option("TIME", "Start from the row whose last bar closes then.")] = None,
    metric: Annotated[str | None, _create_option("NAME", "Start from a metric: its rows, worst first.")] = None,
    bar: Annotated[str | None, _create_option("TIME", "Start from the bar that opens then: list its readers.")] = None,
    model: Annotated[str | None, _create_option("NAME", "One of the study's models.")] = None,
    symbol: Annotated[str | None, _create_option("NAME", "Needed if there are several.")] = None,
    table: Annotated[
        str | None, _create_option("NAME", "predictions (default), forecasts, features, labels or splits.")
    ] = None,
    fold: Annotated[int | None, _create_option("N", "Only this fold.")] = None,
    horizon: Annotated[int | None, _create_option("BARS", "Only this horizon.")] = None,
    as_of: Annotated[str | None, _create_option("TIME", "The last forecast that was issued by then.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Compute the row again from its source rows.")] = False,
    role: Annotated[
        str | None, _create_option("NAME", "For a metric: validation (default), forward or holdout.")
    ] = None,
    slice_filter: Annotated[
        str | None, _create_option("NAME=VALUE", "For a metric: a subgroup, as month=2024-03.", "--slice")
    ] = None,
    baseline: Annotated[str | None, _create_option("NAME", "For a skill: over which model.")] = None,
    rows: Annotated[int | None, _create_option("N", "For a metric: how many rows. Default: 10.")] = None,
    as_json: JsonOption = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Follow a forecast, a metric or any row back to its source rows, or a bar on to the forecasts that read it.

    A time with no offset is UTC. With --verify, the exit status says whether the numbers agree.
    """
    from purgeline.workspace.config import resolve_workspace_root
    from purgeline.workspace.tracing import create_tracer, trace_workspace_row

    root = resolve_workspace_root(workspace)
    query_values = {"origin": origin, "metric": metric, "bar": bar}
    options = {"symbol": symbol, "table": table, "fold": fold, "horizon": horizon, "as_of": as_of, "role": role}
    options |= {"slice": slice_filter, "baseline": baseline, "rows": rows, "verify": verify or None}
    _validate_options([name for name, value in query_values.items() if value is not None] or ["origin"], options)
    if metric is not None:
        limit = 10 if rows is None else rows
        _print_result(
            create_tracer(root).metric(
                study, model, metric, role or Role.VALIDATION, fold, horizon, slice_filter, baseline, limit
            ),
            as_json,
        )
    elif bar is not None:
        _print_result(create_tracer(root).bar(study, symbol, bar, model), as_json)
    else:
        result = trace_workspace_row(
            root, study, symbol, origin, model, table or "predictions", fold, horizon, as_of, verify
        )
        _print_result(result, as_json)
        if result.verification and not result.verification.agrees:
            raise DataError("The stored row and its recomputation disagree.")


def _validate_options(query_types: list[str], options: Mapping[str, object]) -> None:
    if len(query_types) > 1:
        raise DataError("Pass only one of --origin TIME, --metric NAME and --bar TIME.")
    if unsupported := [
        name for name, value in options.items() if value is not None and name not in _ALLOWED_OPTIONS[query_types[0]]
    ]:
        raise DataError(f"--{unsupported[0].replace('_', '-')} cannot be combined with --{query_types[0]}. Remove it.")


def _print_result(result: FrozenRecord, as_json: bool) -> None:
    print(result.model_dump_json(indent=2, ensure_ascii=True) if as_json else result)
