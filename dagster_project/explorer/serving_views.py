"""The live page of a served study: its model versions, issued forecasts and monitoring metrics."""

from base64 import b64encode
from functools import partial
from typing import TYPE_CHECKING

import polars as pl
from starlette.responses import Response

from purgeline.explorer.holdout_filter import HoldoutFilter
from purgeline.explorer.rendering import build_linked_table, select_value_columns
from purgeline.explorer.request_context import RequestContext
from purgeline.warehouse.report.figures.fan_charts import find_quantile_columns
from purgeline.warehouse.report.figures.rendering import render_png
from purgeline.warehouse.report.figures.style import (
    COLOURS,
    GREY,
    FigureSpec,
    add_legend,
    create_figure,
    format_percent_axis,
)
from purgeline.warehouse.serving_records.archive import ServingArchive

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAGE_SIZE = 50
_MAX_DRIFT_FEATURES = 10


def render_live_page(context: RequestContext) -> Response:
    archive = ServingArchive(context.root, context.study)
    key = f"{context.study}/monitoring"
    page = context.get_integer_parameter("page", 1) or 1
    manifest = context.store.read_manifest(key)
    daily_metrics, drift = (context.read_rows(name, context.get_blocks(key)) for name in ("monitoring", "drift"))
    issued = _read_latest_forecasts(context, archive, page * _PAGE_SIZE + 1).slice((page - 1) * _PAGE_SIZE)
    if drift.height:
        drift = drift.sort(pl.col("outside") + pl.col("null"), "feature", descending=True).head(_MAX_DRIFT_FEATURES)
        drift = drift.select("feature", "n", share_null="null", share_outside="outside")
    picture = FigureSpec(
        "live", "Live", "", partial(_draw_monitoring, daily_metrics, find_quantile_columns(issued.columns)[:1])
    )
    return context.render_page(
        "live",
        folds=build_linked_table(archive.read_promotions().to_table().reverse()),
        checks=manifest.verdicts if manifest else {},
        picture=b64encode(render_png(picture)).decode() if daily_metrics.height else None,
        drift=build_linked_table(drift),
        issued=issued.head(_PAGE_SIZE).to_dicts(),
        values=select_value_columns(issued.columns),
        page=page,
        pages=page + (issued.height > _PAGE_SIZE),
    )


def _read_latest_forecasts(context: RequestContext, archive: ServingArchive, count: int) -> pl.DataFrame:
    """Return the `count` forecasts with the latest origins, reading only as many batches as needed.

    Forecasts inside a holdout that was pinned later are excluded.
    """
    holdout_filter = HoldoutFilter(context.root, context.study)
    symbol = context.get_optional_parameter("symbol")
    latest = pl.DataFrame()
    for batch_directory in reversed(archive.list_batch_directories()):
        rows = pl.read_parquet(archive.get_forecasts_path(batch_directory), glob=False)
        rows = rows.filter(pl.col("target") == ("return" if "return" in rows["target"] else rows[0, "target"]))
        outcome_ends = rows.select(pl.col("ends_at").max().over("symbol", "origin")).to_series()
        rows = rows.filter(~holdout_filter.build_mask(outcome_ends), pl.col("symbol") == symbol if symbol else True)
        if latest.height == count and rows.filter(pl.col("origin") >= latest[-1, "origin"]).is_empty():
            break
        combined = pl.concat([latest, rows], how="diagonal")
        latest = combined.sort(-pl.col("origin").to_physical(), "symbol", "horizon", maintain_order=True).head(count)
    return latest


def _draw_monitoring(daily_metrics: pl.DataFrame, lowest_quantile_columns: list[str]) -> Figure:
    has_coverage = daily_metrics["coverage"].is_not_null().any()
    figure, panels = create_figure(2.8, 2 if has_coverage else 1)
    daily = {"skill": 1 - daily_metrics["loss"] / daily_metrics["baseline_loss"], "coverage": daily_metrics["coverage"]}
    for axes, (name, values) in zip(panels, daily.items(), strict=False):
        dates = daily_metrics["day"].to_numpy()
        axes.plot(dates, values.to_numpy(), ".", color=COLOURS[5], markersize=4, label="each day")
        axes.plot(dates, daily_metrics[f"rolling_{name}"].to_numpy(), label="last 30 days", color=COLOURS[0])
        axes.set_title("Skill over the baseline" if name == "skill" else "Coverage of the widest band", loc="left")
        format_percent_axis(axes)
    panels[0].axhline(0, color=GREY, linewidth=1)
    if has_coverage:
        for name in lowest_quantile_columns:
            panels[1].axhline(1 - 2 * float(f"0.{name[1:]}"), color=GREY, linewidth=1)
    add_legend(figure)
    return figure
