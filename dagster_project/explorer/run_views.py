"""The pages that list a study's published runs and compare two of them."""

from collections.abc import Iterator, Mapping

import polars as pl
from starlette.responses import Response

from purgeline.explorer.rendering import build_linked_table, format_metric_interval, format_metric_score
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.run_history import ReportRun, list_report_runs, read_report_run
from purgeline.warehouse.settings import look_up_name

_MAX_LISTED_FILES = 100


def render_runs_page(context: RequestContext) -> Response:
    runs_by_number = {
        number: run
        for number, path in list_report_runs(context.store.root, context.study).items()
        if (run := read_report_run(path))
    }
    if not runs_by_number:
        raise DataError(f"{context.study} has no run to show yet. Make one with `purgeline run {context.study}`.")
    previous_numbers = [None, *runs_by_number]
    rows = [
        (
            number,
            run,
            previous_number,
            _summarize_changes(runs_by_number[previous_number], run) if previous_number else "",
        )
        for previous_number, (number, run) in zip(previous_numbers, runs_by_number.items(), strict=False)
    ]
    names = [
        f"{study}/{number}"
        for study in context.config.studies
        for number in reversed(list_report_runs(context.store.root, study))
    ]
    return context.render_page("runs", lines=rows[::-1], names=names)


def render_comparison_page(context: RequestContext) -> Response:
    run_paths = {
        f"{study}/{number}": path
        for study in context.config.studies
        for number, path in list_report_runs(context.store.root, study).items()
    }
    a, b = (read_report_run(look_up_name(context.get_required_parameter(side), run_paths, "run")) for side in "ab")
    if not a or not b:
        raise DataError(
            f"The record of {context.get_required_parameter('b' if a else 'a')} is damaged. Choose another run."
        )
    files = list(_diff_mappings(a.sources, b.sources))
    assets = [{key.partition("/")[2]: version for key, version in run.assets.items()} for run in (a, b)]
    return context.render_page(
        "compare",
        a=a,
        b=b,
        study=a.study if a.study == b.study else None,
        simulated=a.simulated or b.simulated,
        changes=_summarize_changes(a, b),
        board=build_linked_table(_compare_leaderboards(a, b)),
        settings=list(_diff_mappings(a.settings, b.settings)),
        files=files[:_MAX_LISTED_FILES],
        more_files=len(files[_MAX_LISTED_FILES:]),
        assets=list(_diff_mappings(*assets)),
    )


def _diff_mappings[Value](
    a: Mapping[str, Value], b: Mapping[str, Value]
) -> Iterator[tuple[str, Value | None, Value | None]]:
    return ((name, a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name))


def _summarize_changes(a: ReportRun, b: ReportRun) -> str:
    assets_with_new_code = [
        key
        for key, version_a, version_b in _diff_mappings(a.assets, b.assets)
        if version_a and version_b and version_a.code != version_b.code
    ]
    counts = {
        "setting": len(list(_diff_mappings(a.settings, b.settings))),
        "source file": len(list(_diff_mappings(a.sources, b.sources))),
    }
    parts = [f"{count:,} {noun}{'s' if count > 1 else ''}" for noun, count in counts.items() if count]
    if assets_with_new_code:
        parts.append(f"the code of {len(assets_with_new_code)} asset{'s' if len(assets_with_new_code) > 1 else ''}")
    return ", ".join(parts) or ("only the report" if a != b else "nothing")


def _compare_leaderboards(a: ReportRun, b: ReportRun) -> pl.DataFrame:
    """Return each model's ranking metric in runs `a` and `b`, and the difference if they scored the same rows."""
    scores = [
        {row["model"]: row for row in pl.DataFrame(run.board, infer_schema_length=None).to_dicts()} for run in (a, b)
    ]
    output_rows = []
    for model in scores[1] | scores[0]:
        output_row = {"model": model}
        values = []
        for side, run, row in zip("AB", (a, b), (run_scores.get(model) for run_scores in scores), strict=True):
            text = ""
            if row and (value := row[run.ranked_by]) is not None:
                text = (
                    f"{format_metric_score(run.ranked_by, value)} "
                    f"({format_metric_interval(run.ranked_by, row['low'], row['high'])})"
                )
                values.append(value)
            output_row[f"{side}: {run.ranked_by}"] = text
        if a.contest == b.contest:
            output_row["B less A, points"] = f"{100 * (values[1] - values[0]):+.2f}" if len(values) == 2 else ""
        output_rows.append(output_row)
    return pl.DataFrame(output_rows)
