"""Text rendering of metric traces and bar traces."""

import shlex
from itertools import groupby
from typing import TYPE_CHECKING

from purgeline.assets.tracing.text_tree import TextNode, align_columns, format_quantity
from purgeline.assets.tracing.trace_rendering import (
    format_source_cells,
    format_time_range,
    format_trace_number,
    render_runs,
)
from purgeline.warehouse.timestamps import format_timestamp

if TYPE_CHECKING:
    from purgeline.assets.tracing.query_results import BarTrace, DependentForecasts, MetricTrace

_DEPENDENCY_TITLES = {"input": "As an input", "outcome": "In the outcome", "training": "Through training"}
_MAX_LISTED_SYMBOLS = 4


def render_metric_trace(trace: MetricTrace) -> TextNode:
    """Return `trace` as a text tree, with the command that traces its worst row."""
    scope = [trace.role]
    scope += (f"{name} {value}" for name in ("fold", "horizon") if (value := getattr(trace, name)) is not None)
    scope += filter(None, [trace.slice, trace.baseline and f"over {trace.baseline}"])
    means = f"mean {format_trace_number(trace.mean_loss)}"
    if trace.mean_baseline_loss is not None:
        means += f", and {format_trace_number(trace.mean_baseline_loss)} for {trace.baseline}"
    branches = [TextNode(f"{format_quantity(trace.total, 'prediction')}. Loss: {trace.loss}; {means}")]
    if trace.rows:
        worst = trace.rows[0]
        command = ["purgeline", "trace", trace.study, "--model", trace.model, f"--symbol={worst.symbol}"]
        branches += [
            _render_scored_rows(trace),
            TextNode(f"Next: {shlex.join(command)} --origin {worst.origin:%Y-%m-%dT%H:%M}"),
        ]
    title = f"{trace.study}.metrics: {trace.metric} of {trace.model} is {format_trace_number(trace.value)}"
    if trace.low is not None:
        title += f", 95% interval {format_trace_number(trace.low)} to {format_trace_number(trace.high)}"
    return TextNode(f"{title} ({', '.join(scope)})", [*branches, TextNode("Runs", render_runs([trace.run]))])


def _render_scored_rows(trace: MetricTrace) -> TextNode:
    has_baseline = trace.mean_baseline_loss is not None
    baseline_heading = str(trace.baseline) if has_baseline else ""
    headings = ["symbol", "origin", "fold", "loss", baseline_heading, "horizon", *trace.rows[0].values, "outcome"]
    cells = [
        [
            row.symbol,
            format_timestamp(row.origin),
            str(row.fold),
            format_trace_number(row.loss),
            format_trace_number(row.baseline_loss) if has_baseline else "",
            str(row.horizon),
            *map(format_trace_number, (*row.values.values(), row.outcome)),
        ]
        for row in trace.rows
    ]
    title = f"Worst first, against {trace.baseline}" if has_baseline else "Worst first"
    return TextNode(title, align_columns([headings, *cells], range(2, len(headings))))


def render_bar_trace(trace: BarTrace) -> TextNode:
    """Return `trace` as a text tree: the bar's values, its source rows, and its dependent forecasts."""
    rows = []
    for (file, sha256, reason), file_rows in groupby(trace.rows, lambda row: (row.file, row.sha256, row.left_out)):
        row_numbers = [row.row for row in file_rows]
        rows.append(format_source_cells(file, sha256, min(row_numbers), max(row_numbers), len(row_numbers), reason))
    dependency_nodes = [
        TextNode(
            title,
            align_columns(
                (_format_dependent_forecasts(group) for group in trace.readers if group.how == how), right_aligned=[2]
            )
            or [TextNode("No forecast")],
        )
        for how, title in _DEPENDENCY_TITLES.items()
    ]
    branches = [TextNode(note) for note in trace.notes]
    if trace.values:
        text = ", ".join(f"{name} {value:.10g}" for name, value in trace.values.items() if value is not None)
        branches.append(TextNode(text, align_columns(rows)))
    title = f"{trace.dataset}.bars: {trace.symbol} at {format_timestamp(trace.ts)} UTC, as {trace.study} reads it"
    return TextNode(title, [*branches, *dependency_nodes])


def _format_dependent_forecasts(group: DependentForecasts) -> list[str]:
    symbols = (
        ", ".join(group.symbols)
        if len(group.symbols) <= _MAX_LISTED_SYMBOLS
        else format_quantity(len(group.symbols), "symbol")
    )
    return [
        group.model,
        f"{'issued' if group.table == 'forecasts' else group.role}, fold {group.fold}",
        format_quantity(group.forecasts, "forecast"),
        format_time_range(group.first, group.last),
        symbols,
    ]
