"""The lineage pages: the rows behind a metric, the trace of a row, and the readers of a bar."""

import shlex
from typing import get_args

import numpy as np
import polars as pl
from starlette.responses import Response

from purgeline.assets.model_io.kinds.kind_registry import FORECAST_KINDS
from purgeline.assets.tracing.trace_results import Trace, TraceableTable
from purgeline.explorer.candlestick_chart import draw_candle_chart, get_max_horizon
from purgeline.explorer.holdout_filter import HoldoutFilter
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.arrays import to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.holdout_access import compute_outcome_ends
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.timestamps import to_microseconds

_PAGE_SIZE = 25
_TABLES: dict[str, TraceableTable] = {name: name for name in get_args(TraceableTable)}
_MIN_CHART_BARS = 48
_MAX_CHART_BARS = 1500


def render_metric_page(context: RequestContext) -> Response:
    page = context.get_integer_parameter("page", 1) or 1
    breakdown = context.tracer.metric(
        context.study,
        context.get_required_parameter("model"),
        context.get_required_parameter("metric"),
        role=context.get_optional_parameter("role") or Role.VALIDATION,
        fold=context.get_integer_parameter("fold"),
        horizon=context.get_integer_parameter("horizon", 1),
        slice=context.get_optional_parameter("slice"),
        baseline=context.get_optional_parameter("baseline"),
        limit=_PAGE_SIZE,
        offset=(page - 1) * _PAGE_SIZE,
    )
    scores = context.read_scores(breakdown.model).filter(pl.col("role") == breakdown.role)
    horizon_targets = (
        kind.get_horizon_target(name) for name, kind in FORECAST_KINDS.items() if name in scores["target"]
    )
    target = next(horizon_targets, scores[0, "target"])
    caveats = scores.filter(pl.col("fold").eq_missing(breakdown.fold))["caveat"].drop_nulls().head(1)
    return context.render_page(
        "metric",
        breakdown=breakdown,
        target=target,
        caveats=caveats,
        page=page,
        pages=-(-breakdown.total // _PAGE_SIZE),
    )


def render_trace_page(context: RequestContext) -> Response:
    table = look_up_name(context.get_optional_parameter("table") or "predictions", _TABLES, "table")
    row_trace = context.tracer.trace(
        context.study,
        context.get_required_parameter("symbol"),
        context.get_required_parameter("origin"),
        model=context.get_required_parameter("model")
        if table == "predictions"
        else context.get_optional_parameter("model"),
        table=table,
        fold=context.get_integer_parameter("fold"),
        as_of=context.get_optional_parameter("as_of"),
    )
    default_bars, lookback_bars = _get_chart_bar_counts(row_trace)
    bars = min(context.get_integer_parameter("bars", 2) or default_bars, _MAX_CHART_BARS)
    calendar = context.config.datasets[context.resolve_name("dataset", row_trace.dataset)].trading_calendar
    if row_trace.role == Role.FORWARD:
        _require_outside_holdout(context, row_trace, calendar)
    candles = context.tracer.candles(row_trace, before=bars)
    return context.render_page(
        "trace",
        trace=row_trace,
        chart=draw_candle_chart(row_trace, candles, calendar, bars) if candles.height else None,
        bars=bars,
        inputs=sorted(
            row_trace.inputs, key=lambda feature: -abs(50 - (50 if feature.percentile is None else feature.percentile))
        ),
        command=_format_trace_command(row_trace),
        views=sorted({default_bars, min(4 * default_bars, lookback_bars), lookback_bars} - set(range(default_bars))),
        models=list(context.models) if table == "predictions" else [],
    )


def render_bar_page(context: RequestContext) -> Response:
    bar_usage = context.tracer.bar(
        context.study,
        context.get_required_parameter("symbol"),
        context.get_required_parameter("ts"),
        context.get_optional_parameter("model"),
    )
    return context.render_page("bar", bar=bar_usage)


def _require_outside_holdout(context: RequestContext, row_trace: Trace, calendar: Calendar) -> None:
    """Raise `DataError` if a holdout covers `row_trace`, because its candles would reveal the outcome."""
    row = pl.DataFrame(
        {
            "role": [row_trace.role],
            "symbol": [row_trace.symbol],
            "origin": to_time_column(np.array([to_microseconds(row_trace.origin)])),
        }
    )
    outcome_ends = compute_outcome_ends(row["origin"], calendar, get_max_horizon(row_trace))
    if row.filter(HoldoutFilter(context.root, context.study).build_mask(outcome_ends)).height:
        raise DataError("This forecast now lies in a holdout, so it is not shown.")


def _format_trace_command(row_trace: Trace) -> str:
    options = {
        "table": None if row_trace.table == "predictions" else row_trace.table,
        "model": row_trace.model and row_trace.model.name,
        "symbol": row_trace.symbol,
        "origin": row_trace.origin.isoformat(),
        "fold": None if row_trace.issued_at else row_trace.fold,
        "as-of": row_trace.issued_at and row_trace.issued_at.isoformat(),
    }
    arguments = [
        argument for name, value in options.items() if value is not None for argument in (f"--{name}", str(value))
    ]
    return shlex.join(["purgeline", "trace", row_trace.study, *arguments, "--verify"])


def _get_chart_bar_counts(row_trace: Trace) -> tuple[int, int]:
    """Return the default number of bars to draw, and the number that covers the row's whole lookback."""
    lookback = max((span.rows + span.missing for span in row_trace.reads if span.symbol == row_trace.symbol), default=0)
    return min(max(_MIN_CHART_BARS, 4 * get_max_horizon(row_trace)), _MAX_CHART_BARS), min(
        lookback + 2, _MAX_CHART_BARS
    )
