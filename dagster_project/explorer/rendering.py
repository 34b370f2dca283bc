"""Template rendering and value formatting. All values are HTML-escaped, and user text in URLs is percent-encoded."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from purgeline.ml.scores.registry import find_metric, list_metrics
from purgeline.warehouse.report.figures.fan_charts import find_quantile_columns
from purgeline.warehouse.report.formatting import (
    FormattedTable,
    format_metric_name,
    format_score,
    format_score_interval,
    format_score_table,
    get_column_format,
)
from purgeline.warehouse.timestamps import format_timestamp

TableRow = Mapping[str, Any]
_BASIS_POINT_TARGETS = ("return", "traded_return", "high_excursion", "low_excursion")
_SIGNIFICANT_DIGITS = 4
_MAX_QUANTILE_COLUMNS = 5


def build_url(*parts: str, **query: object) -> str:
    """Return the URL with the path segments `parts` and the parameters `query`, omitting those that are None."""
    parameters = {
        name: value.astimezone(UTC).isoformat().replace("+00:00", "Z") if isinstance(value, datetime) else value
        for name, value in query.items()
        if value is not None
    }
    path = "/" + "/".join(quote(part, safe="") for part in parts)
    return f"{path}?{urlencode(parameters, safe=':')}" if parameters else path


class LinkedTable(NamedTuple):
    """A formatted table, with a URL or None for each cell."""

    shown: FormattedTable
    links: list[list[str | None]]


def build_linked_table(
    rows: pl.DataFrame, get_cell_url: Callable[[TableRow, str], str | None] = lambda row, column: None
) -> LinkedTable:
    """Format `rows` for display. `get_cell_url(row, column)` returns the cell's link target, or None."""
    columns = [name for name in rows.columns if name != "high"]
    return LinkedTable(
        format_score_table(rows, find_metric),
        [[get_cell_url(row, name) for name in columns] for row in rows.iter_rows(named=True)],
    )


def format_metric_score(metric: str, value: float | None) -> str:
    return format_score(get_column_format(metric, find_metric), value)


def format_metric_interval(metric: str, low: float | None, high: float | None) -> str:
    return format_score_interval(get_column_format(metric, find_metric), low, high)


def _is_in_target_unit(loss_name: str) -> bool:
    """Return whether the traced loss `loss_name` is in the target's unit, as a path model's CRPS is."""
    row_losses = (metric.row_loss for metric in list_metrics() if metric.row_loss)
    return loss_name == "crps" or any(loss.trace_name == loss_name and loss.unit_power == 1 for loss in row_losses)


def format_significant(value: float | None) -> str:
    """Format `value`, of any magnitude, to four significant digits."""
    if value is None or not math.isfinite(value):
        return "null"
    if value == int(value) or abs(value) >= 10**_SIGNIFICANT_DIGITS:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.3e}"
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value)))
    return f"{value:.{decimals}f}" if decimals < 10 else f"{value:.3e}"


def format_forecast_value(value: float | None, name: str, target: str) -> str:
    """Format a forecast, outcome or loss `value` of column `name`, in the unit of the `with_unit` filter."""
    if value is None:
        return ""
    if name == "p_up":
        return f"{value:.1%}"
    if name not in ("point", "outcome", *find_quantile_columns([name])):
        return format_significant(value * (1e4 if target in _BASIS_POINT_TARGETS and _is_in_target_unit(name) else 1))
    return f"{1e4 * value:+,.1f}" if target in _BASIS_POINT_TARGETS else format_significant(value)


def select_value_columns(names: Iterable[str]) -> list[str]:
    """Return the forecast columns among `names` to display, reducing many quantiles to the outer and middle ones."""
    levels = find_quantile_columns(available := list(names))
    if len(levels) > _MAX_QUANTILE_COLUMNS:
        levels = [levels[0], levels[len(levels) // 2], levels[-1]]
    return [name for name in ("point", *levels, "p_up") if name in available]


def _format_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


_TEMPLATES = Environment(
    loader=PackageLoader("purgeline.explorer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "url": build_url,
    "table": build_linked_table,
    "score": format_metric_score,
    "interval": format_metric_interval,
}
_TEMPLATES.filters |= {
    "time": format_timestamp,
    "figure": format_significant,
    "exact": lambda value: "null" if value is None else repr(value).removesuffix(".0"),
    "amount": format_forecast_value,
    "with_unit": lambda target: format_metric_name(target) + (", bps" if target in _BASIS_POINT_TARGETS else ""),
    "value_columns": select_value_columns,
    "commas": "{:,}".format,
    "words": format_metric_name,
    "code": _format_inline_code,
}


def render_page_template(name: str, values: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def read_static_file(name: str) -> str:
    return (files("purgeline.explorer") / "templates" / name).read_text(encoding="utf-8")
