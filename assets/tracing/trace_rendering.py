"""Text rendering of a row's trace: the value first, then its inputs, down to the source files."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from purgeline.assets.tracing.text_tree import TextNode, align_columns, format_quantity
from purgeline.warehouse.timestamps import format_timestamp

if TYPE_CHECKING:
    from purgeline.assets.tracing.trace_results import (
        AssetRun,
        FeatureTrace,
        FitTrace,
        Provenance,
        SourceRange,
        Trace,
        TraceVerification,
    )

_GAUGE_WIDTH = 11
_MAX_DISPLAYED_STEPS = 8


def render_row_trace(trace: Trace) -> TextNode:
    """Return `trace` as a text tree, omitting empty branches."""
    qualifiers = [trace.model.name] if trace.model and trace.forecasts else []
    qualifiers += [f"{trace.role}, fold {trace.fold}"] if trace.role else []
    qualifiers += [f"issued {trace.issued_at:%Y-%m-%d %H:%M:%S}"] if trace.issued_at else []
    title = f"{trace.study}.{trace.table}: {trace.symbol} at {format_timestamp(trace.origin)} UTC"
    inputs = [
        *_render_features(trace),
        *_render_windows(trace),
        *(_render_provenance(trace) if trace.table not in ("labels", "splits") else ()),
    ]
    roles = align_columns((f"fold {role.fold}", role.role, role.why) for role in trace.roles)
    branches = [
        TextNode("Forecast", _render_forecasts(trace)),
        TextNode(f"Path: {format_quantity(len(trace.steps), 'step')}, each mu + scale * t(df)", _render_steps(trace)),
        TextNode("Roles", roles),
        *([_render_fit(trace.model, "Model")] if trace.model else []),
        TextNode("Known at the origin", inputs),
        TextNode("Outcome", [*_render_labels(trace), *_render_provenance(trace.outcome)]),
        TextNode("Runs", render_runs(trace.runs)),
        *([_render_verification(trace.verification)] if trace.verification else []),
    ]
    notes = map(TextNode, trace.notes)
    if qualifiers:
        title += f" ({'; '.join(qualifiers)})"
    return TextNode(title, [*notes, *(branch for branch in branches if branch.children)])


def format_trace_number(value: float | None) -> str:
    """Format `value` with five significant digits, or as `null`."""
    return "null" if value is None else f"{value:.5g}"


def format_named_values(values: Mapping[str, float | None]) -> list[str]:
    return [f"{name} {format_trace_number(value)}" for name, value in values.items()]


def render_runs(asset_runs: Sequence[AssetRun]) -> list[TextNode]:
    """Return a node for each Dagster run in `asset_runs`, since one run usually builds several assets."""
    runs_by_label: dict[str, list[AssetRun]] = {}
    for run in asset_runs:
        runs_by_label.setdefault(_format_run("Dagster", run.dagster_url or run.dagster_run_id), []).append(run)
    return [
        TextNode(
            dagster_label,
            align_columns(
                (run.asset, _format_run("MLflow", run.mlflow_url or run.mlflow_run_id)) for run in grouped_runs
            ),
        )
        for dagster_label, grouped_runs in runs_by_label.items()
    ]


def _format_run(system: str, run: str | None) -> str:
    return f"{system} {run}" if run else f"no {system} run"


def _render_forecasts(trace: Trace) -> list[TextNode]:
    value_names = dict.fromkeys(name for forecast in trace.forecasts for name in forecast.values)
    loss_names = dict.fromkeys(name for forecast in trace.forecasts for name in forecast.losses)
    rows = [
        [
            f"{forecast.target} in {format_quantity(forecast.horizon, 'bar')}",
            *(format_trace_number(forecast.values[name]) if name in forecast.values else "" for name in value_names),
        ]
        + [format_trace_number(forecast.outcome) if forecast.outcome is not None else ""]
        + [format_trace_number(forecast.losses[name]) if name in forecast.losses else "" for name in loss_names]
        for forecast in trace.forecasts
    ]
    headings = ["", *value_names, "outcome", *loss_names]
    return align_columns([headings, *rows], right_aligned=range(1, len(headings))) if rows else []


def _render_steps(trace: Trace) -> list[TextNode]:
    steps = trace.steps
    displayed_steps = steps if len(steps) <= _MAX_DISPLAYED_STEPS else (*steps[: _MAX_DISPLAYED_STEPS - 1], steps[-1])
    return align_columns(
        (
            f"step {step.step}",
            *format_named_values({"mu": step.mu, "scale": step.scale}),
            f"df {format_trace_number(step.df) if step.df else 'inf'}",
            f"outcome {format_trace_number(step.outcome)}",
        )
        for step in displayed_steps
    )


def _render_fit(fit: FitTrace, title: str) -> TextNode:
    row_count_suffixes = {role: f", {format_quantity(count, 'row')}" for role, count in fit.rows.items()}
    spans = align_columns(
        (
            span.role,
            f"{format_timestamp(span.start)} up to "
            f"{format_timestamp(span.end or span.start)}{row_count_suffixes.get(span.role, '')}",
        )
        for span in fit.training
    )
    parents = (_render_fit(parent, "Parent") for parent in fit.parents)
    return TextNode(
        f"{title} {fit.name}, version {fit.version[:12]}",
        [TextNode(f"{fit.type}: {fit.description}"), *spans, *parents],
    )


def _render_features(trace: Trace) -> Iterator[TextNode]:
    has_percentiles = any(feature.percentile is not None for feature in trace.inputs)
    inputs = sorted(
        trace.inputs,
        key=lambda feature: (
            feature.value is not None,
            -feature.beyond,
            -abs((50 if feature.percentile is None else feature.percentile) - 50),
        ),
    )
    rows = [
        (
            feature.name,
            format_trace_number(feature.value),
            _format_percentile_gauge(feature),
            format_quantity(feature.lookback, "bar"),
            _describe_feature(feature),
        )
        for feature in inputs
    ]
    if rows:
        title = format_quantity(len(rows), "feature")
        if has_percentiles:
            title += " with percentile in training"
            if len(rows) > 1:
                title += ", the most unusual first"
        yield TextNode(title, align_columns(rows, right_aligned=(1, 3)))


def _describe_feature(feature: FeatureTrace) -> str:
    text = feature.definition
    if feature.unit != "none":
        text += f" ({feature.unit})"
    if feature.why_null:
        text += f". Null: {feature.why_null}"
    return text


def _format_percentile_gauge(feature: FeatureTrace) -> str:
    if feature.percentile is None:
        return ""
    marks = ["·"] * _GAUGE_WIDTH
    marks[round(feature.percentile / 100 * (_GAUGE_WIDTH - 1))] = (
        "<>"[feature.percentile > 50] if feature.beyond else "●"
    )
    return f"{''.join(marks)} {feature.percentile:3.0f}"


def _render_windows(trace: Trace) -> Iterator[TextNode]:
    rows = [
        (
            window.name if window.table == "labels" else f"{window.table} {window.name}",
            format_time_range(window.first, window.last),
            window.definition,
        )
        for window in trace.windows
    ]
    if rows:
        yield TextNode("Windows", align_columns(rows))


def _render_labels(trace: Trace) -> Iterator[TextNode]:
    for target in dict.fromkeys(label.target for label in trace.labels):
        target_labels = [label for label in trace.labels if label.target == target]
        rows = [
            (
                format_quantity(label.horizon, "bar"),
                format_trace_number(label.value),
                f"ends {format_timestamp(label.ends_at)}",
                label.note or "",
            )
            for label in (
                target_labels
                if len(target_labels) <= 2 * _MAX_DISPLAYED_STEPS
                else (*target_labels[: _MAX_DISPLAYED_STEPS - 1], target_labels[-1])
            )
        ]
        yield TextNode(
            f"{target}: {target_labels[0].definition} ({target_labels[0].unit})",
            align_columns(rows, right_aligned=(0, 1)),
        )


def _render_provenance(provenance: Provenance) -> Iterator[TextNode]:
    for read_index, read in enumerate(provenance.reads):
        cells = [_format_source_range(source, None) for source in provenance.sources if source.read == read_index]
        cells += [
            _format_source_range(source, source.reason) for source in provenance.left_out if source.read == read_index
        ]
        missing = f", {read.missing:,} missing" if read.missing else ""
        time_range = format_time_range(read.first, read.last)
        text = f"{read.table} of {read.symbol}: {format_quantity(read.rows, 'row')}, {time_range}{missing}"
        yield TextNode(text, align_columns(cells))


def _format_source_range(source: SourceRange, reason: str | None) -> tuple[str, str, str]:
    return format_source_cells(source.file, source.sha256, source.first_row, source.last_row, source.rows, reason)


def format_source_cells(
    file: str, sha256: str, first_row: int, last_row: int, row_count: int, reason: str | None
) -> tuple[str, str, str]:
    """Return the table cells for `row_count` rows of `file`: its name, the row range, and its hash or `reason`."""
    rows = f"row {first_row}" if first_row == last_row else f"rows {first_row} to {last_row}"
    rows = rows if row_count == last_row - first_row + 1 else f"{row_count:,} of {rows}"
    return file, rows, f"left out: {reason}" if reason else f"sha256 {sha256[:16]}"


def format_time_range(first: datetime, last: datetime) -> str:
    """Format the inclusive range from `first` to `last`, as one timestamp if they are equal."""
    return format_timestamp(first) if first == last else f"{format_timestamp(first)} to {format_timestamp(last)}"


def _render_verification(verification: TraceVerification) -> TextNode:
    mismatches = [check for check in verification.checks if not check.agrees]
    lines = align_columns(
        (
            check.name,
            f"stored {format_trace_number(check.stored)}",
            f"recomputed {format_trace_number(check.recomputed)}",
        )
        for check in mismatches
    )
    if verification.files:
        lines.append(TextNode(f"Read again: {', '.join(verification.files)}"))
    lines += [
        TextNode(f"{file} has changed or is missing, so its stored rows were used") for file in verification.retained
    ]
    title = f"DISAGREES: {len(mismatches)} of" if mismatches else "Verified: recomputed, and equal in all"
    return TextNode(
        f"{title} {format_quantity(len(verification.checks), 'number')}", [*lines, *map(TextNode, verification.notes)]
    )
