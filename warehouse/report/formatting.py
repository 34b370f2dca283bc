"""Formatting of scores and tables, shared by the terminal, Dagster and the report."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import polars as pl
import polars.selectors as cs

from purgeline.warehouse.report.metric_info import MetricFinder, NumberFormat
from purgeline.warehouse.timestamps import format_timestamp

_ACRONYMS = ("crps", "wis", "qlike", "pit", "ks")
_FORMATTERS: dict[NumberFormat, Callable[[float], str]] = {
    "decimal": "{:.4f}".format,
    "small_decimal": lambda value: f"{value:.4f}" if abs(value) >= 0.005 else f"{value:.3g}",
    "percent": "{:.2%}".format,
    "signed_percent": "{:+.2%}".format,
    "p_value": lambda value: f"{value:.3f}" if value >= 0.001 else "<0.001",
    "signed_bps": "{:+.2f}".format,
    "shortest": "{:g}".format,
}
# The formats of columns that are not metrics, such as `p_holm` and `net_bps`. The first pattern that matches applies.
_FORMAT_BY_COLUMN_PATTERN: dict[str, NumberFormat] = {
    "skill": "signed_percent",
    "coverage|accuracy|share": "percent",
    "^p_|_p$": "p_value",
    "^cost_bps$": "shortest",
    "_bps$": "signed_bps",
}


def format_metric_name(metric: str) -> str:
    """Return `metric` with spaces for underscores and its acronyms in upper case."""
    return " ".join(word.upper() if word in _ACRONYMS else word for word in metric.split("_"))


def get_column_format(column: str, find_metric: MetricFinder) -> NumberFormat:
    """Return the format of the metric named `column`, or else that of a table column with this name."""
    if metric := find_metric(column):
        return metric.format
    for pattern, number_format in _FORMAT_BY_COLUMN_PATTERN.items():
        if re.search(pattern, column):
            return number_format
    return "decimal"


def format_score(number_format: NumberFormat, value: float | None) -> str:
    """Format `value` in `number_format`. None is an empty string."""
    return "" if value is None else _FORMATTERS[number_format](value)


def format_score_interval(number_format: NumberFormat, low: float | None, high: float | None) -> str:
    """Format a confidence interval. A `low` of None means that there were too few days for one."""
    if low is None:
        return "too few days"
    return f"{format_score(number_format, low)} to {format_score(number_format, high)}"


def format_table_cell(number_format: NumberFormat, value: object) -> str:
    if isinstance(value, float):
        return format_score(number_format, value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return format_timestamp(value)
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


class FormattedTable(NamedTuple):
    """A table as text. `numeric` has one flag per column."""

    headings: list[str]
    cells: list[list[str]]
    numeric: list[bool]


def format_score_table(rows: pl.DataFrame, find_metric: MetricFinder) -> FormattedTable:
    """Format `rows` as text. The `low` and `high` columns merge into the interval of the preceding column."""
    headings = [name for name in rows.columns if name != "high"]
    score_column = rows.columns[rows.columns.index("low") - 1] if "low" in headings else ""
    formats = {name: get_column_format(name, find_metric) for name in rows.columns}
    cells = [
        [
            ("" if row[score_column] is None else format_score_interval(formats[score_column], row["low"], row["high"]))
            if name == "low"
            else format_table_cell(formats[name], row[name])
            for name in headings
        ]
        for row in rows.iter_rows(named=True)
    ]
    titles = [
        "95% interval" if name == "low" else format_metric_name(name.replace("accuracy_top", "top"))
        for name in headings
    ]
    return FormattedTable(titles, cells, [rows.schema[name].is_numeric() for name in headings])


def collapse_to_one_line(text: str) -> str:
    """Return `text` with each run of whitespace or control characters replaced by one space."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown syntax and autolinks escaped."""
    return re.sub(r"[\\`*_\[\]<>|!&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", collapse_to_one_line(text))


def render_markdown_table(rows: pl.DataFrame, find_metric: MetricFinder) -> str:
    headings, cells, numeric = format_score_table(rows, find_metric)
    lines = [[escape_markdown(cell) for cell in line] for line in [headings, *cells]]
    lines.insert(1, ["--:" if is_numeric else "---" for is_numeric in numeric])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render_csv_table(rows: pl.DataFrame) -> str:
    """Return `rows` as CSV at full precision. Text that a spreadsheet would evaluate gets a leading `'`."""
    formula_pattern = r"^(?:\s*[=+\-@]|[\t\r])"
    nested = [pl.Series(name, map(str, rows[name].to_list())) for name in rows.select(cs.nested()).columns]
    rows = rows.with_columns(*nested, cs.duration().dt.to_string(), (cs.categorical() | cs.enum()).cast(pl.String))
    rows = rows.with_columns(cs.string().str.replace(formula_pattern, "'$0"))
    rows.columns = pl.Series(rows.columns, dtype=pl.String).str.replace(formula_pattern, "'$0").to_list()
    return rows.write_csv()
