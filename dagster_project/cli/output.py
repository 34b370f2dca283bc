"""Table output for the terminal. Control characters and spreadsheet formulas in user text are escaped."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

    from purgeline.api import StudyReport


def print_table(headings: Sequence[str], cells: Sequence[Sequence[str]], numeric: Sequence[bool]) -> None:
    """Print `cells` under `headings`, right-aligning the `numeric` columns. Values are never truncated."""
    lines = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in line] for line in [headings, *cells]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        padded = (
            cell.rjust(width) if is_numeric else cell.ljust(width)
            for cell, width, is_numeric in zip(line, widths, numeric, strict=True)
        )
        print("  ".join(padded).rstrip())


def print_scores(rows: pl.DataFrame) -> None:
    from purgeline.ml.scores.registry import find_metric
    from purgeline.warehouse.report.formatting import format_score_table

    print_table(*format_score_table(rows, find_metric))


def print_report(study: str, report: StudyReport, all_runs: bool = False) -> None:
    if report.outdated:
        print(f"Warning: this report is out of date. {report.outdated}", file=sys.stderr)
    title = f"{study}: validation leaderboard"
    if all_runs:
        title += " across runs"
    if report.simulated:
        title += " (simulated data)"
    print(title)
    print_scores(report.all_runs if all_runs else report.leaderboard)
    print("", *report.verdict, f"Report: {report.path}", sep="\n")


def print_rows(rows: pl.DataFrame, output_format: str) -> None:
    """Print `rows` in `output_format`, which is `json`, `csv` or `table`."""
    import polars as pl
    import polars.selectors as cs

    from purgeline.warehouse.report.formatting import render_csv_table

    if output_format == "json":
        print(rows.with_columns(cs.decimal().cast(pl.Float64)).write_json())
    elif output_format == "csv":
        sys.stdout.write(render_csv_table(rows))
    else:
        cells = [["" if value is None else str(value) for value in row] for row in rows.iter_rows()]
        print_table(rows.columns, cells, [dtype.is_numeric() for dtype in rows.dtypes])
