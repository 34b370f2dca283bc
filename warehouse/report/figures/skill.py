"""Plots of the ranking metric by horizon, by month and by subgroup."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from purgeline.warehouse.report.figures.style import (
    COLOURS,
    GREY,
    MAX_SERIES,
    FigureSpec,
    add_legend,
    create_figure,
    draw_lines,
    format_percent_axis,
    truncate_label,
)
from purgeline.warehouse.report.report_inputs import ReportData

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LINES = 40
_MAX_PANELS = 4
# The sort key for a `part` column of subgroup names, where those are terciles.
TERCILE_ORDER = pl.col("part").replace_strict({"low": 0, "early": 0, "middle": 1, "high": 2, "late": 2}, default=0)
_SCORE_COLUMNS = ("value", "low", "high")


class ScoreAxis(NamedTuple):
    """The axis of a score. A line is drawn at `no_skill_value`, unless it is None."""

    is_percent: bool
    no_skill_value: float | None


SKILL_AXIS = ScoreAxis(is_percent=True, no_skill_value=0)


def _get_ranking_axis(report_data: ReportData) -> ScoreAxis:
    metric = report_data.ranking_metric
    return ScoreAxis(metric.format in ("percent", "signed_percent"), metric.no_skill_value)


def iter_horizon_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of each model's score and interval, with a panel per horizon."""
    models = report_data.validation_board.drop_nulls(report_data.ranking_metric.name)["model"].head(_MAX_LINES)
    scores = report_data.ranking_scores.filter(pl.col("slice").is_null())
    horizons = select_panel_horizons(scores["horizon"].drop_nulls().unique().sort().to_list())
    titles = (
        {None: "Single steps" if report_data.is_path_study else "All horizons"}
        | {horizon: report_data.format_horizon(horizon) for horizon in horizons}
        if len(horizons) > 1
        else {None: ""}
    )
    panels = [
        models.to_frame()
        .join(scores.filter(pl.col("horizon").eq_missing(horizon)), "model", "left", maintain_order="left")
        .select(*_SCORE_COLUMNS, line="model", panel=pl.lit(title))
        for horizon, title in titles.items()
    ]
    if len(models):
        better_side = "right" if report_data.ranking_metric.higher_is_better else "left"
        caption = f"Validation {report_data.ranking_label}, with 95% intervals. Further {better_side} is better."
        title = "By horizon" if len(titles) > 1 else "By model"
        yield FigureSpec(
            "by_horizon",
            title,
            caption,
            partial(plot_score_intervals, pl.concat(panels), _get_ranking_axis(report_data), None),
        )


def select_panel_horizons(horizons: list[int]) -> list[int]:
    """Return at most `_MAX_PANELS` of the sorted `horizons`, evenly spaced from the shortest to the longest."""
    return sorted(
        {horizons[round(index * (len(horizons) - 1) / (_MAX_PANELS - 1))] for index in range(_MAX_PANELS)}
        if horizons
        else ()
    )


def iter_monthly_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of the best models' scores by month, if validation spans at least two months."""
    scores = report_data.ranking_scores.filter(pl.col("horizon").is_null(), pl.col("slice").str.starts_with("month="))
    # A month with only a day or two has no interval, and would be the noisiest point.
    if (with_interval := scores.drop_nulls("low"))["slice"].n_unique() > 1:
        scores = with_interval
    if scores["slice"].n_unique() < 2:
        return
    lines = report_data.select_top_models(scores, MAX_SERIES).select(
        "model", *_SCORE_COLUMNS, month=pl.col("slice").str.strip_prefix("month=")
    )
    caption = (
        f"Validation {report_data.ranking_label} in each month. The band is the 95% interval of "
        f"{lines[0, 'model']}. The first and last months may be partial."
    )
    yield FigureSpec(
        "by_month", "Over time", caption, partial(_plot_monthly_scores, lines, _get_ranking_axis(report_data))
    )


def iter_slice_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plots of the leader's score by regime and by symbol."""
    leader_scores = report_data.ranking_scores.filter(
        pl.col("model") == report_data.leader, pl.col("horizon").is_null()
    )
    parts = pl.col("slice").str.splitn("=", 2).struct.rename_fields(["kind", "part"]).struct.unnest()
    scores = leader_scores.drop_nulls("slice").select(parts, *_SCORE_COLUMNS, panel=pl.lit(""))
    regimes = scores.filter(~pl.col("kind").is_in(["month", "symbol"]))
    regimes = regimes.sort("kind", TERCILE_ORDER, "part").head(_MAX_LINES)
    symbols = scores.filter(pl.col("kind") == "symbol").sort(
        "value", "part", descending=bool(report_data.ranking_metric.higher_is_better)
    )
    symbol_scope = "for each symbol"
    if symbols.height > _MAX_LINES:
        symbol_scope = f"for the best and the worst {_MAX_LINES // 2} of {symbols.height:,} symbols"
        symbols = pl.concat([symbols.head(_MAX_LINES // 2), symbols.tail(_MAX_LINES // 2)])
    for name, lines, scope in (
        (
            "regime",
            regimes.with_columns(line=pl.format("{}: {}", "kind", "part")),
            "by subgroup and by tercile of each regime",
        ),
        ("symbol", symbols.with_columns(line="part"), symbol_scope),
    ):
        if lines.height:
            caption = (
                f"{report_data.leader}: validation {report_data.ranking_label}, {scope}. The dotted line is all rows."
            )
            overall = leader_scores.filter(pl.col("slice").is_null())[0, "value"]
            yield FigureSpec(
                f"by_{name}",
                f"By {name}",
                caption,
                partial(plot_score_intervals, lines, _get_ranking_axis(report_data), overall),
            )


def plot_score_intervals(
    scores: pl.DataFrame, score_axis: ScoreAxis, overall: float | None, share_x: bool = True
) -> Figure:
    """Plot each `value` in `scores` with its interval. Every `panel` must have the same `line` labels.

    `overall` is drawn as a dotted reference line, unless it is None.
    """
    panels = scores.partition_by("panel")
    lines = range(panels[0].height)
    figure, axes = create_figure(0.9 + 0.24 * len(lines), len(panels), share_y=True)
    for panel, panel_scores in zip(axes, panels, strict=True):
        panel.hlines(
            lines, panel_scores["low"].to_numpy(), panel_scores["high"].to_numpy(), color=COLOURS[0], linewidth=1.6
        )
        panel.plot(panel_scores["value"].to_numpy(), lines, "o", color=COLOURS[0], markersize=5)
        if share_x:
            panel.sharex(axes[0])
        panel.set_title(panel_scores[0, "panel"])
        panel.locator_params(axis="x", nbins=3 if len(panels) > 1 else 8)
        format_score_axis(panel, score_axis, "x")
        if overall is not None:
            panel.axvline(overall, color="black", linestyle=":")
    axes[0].set_yticks(lines, [truncate_label(line) for line in panels[0]["line"]])
    axes[0].set_ylim(len(lines) - 0.5, -0.5)
    return figure


def _plot_monthly_scores(scores: pl.DataFrame, score_axis: ScoreAxis) -> Figure:
    figure, (axes,) = create_figure()
    months = scores["month"].unique().sort().to_list()
    draw_lines(axes, scores.with_columns(x=pl.col("month").rank("dense") - 1), "x")
    ticks = range(0, len(months), -(-len(months) // 10))
    axes.set_xticks(ticks, [months[tick] for tick in ticks])
    format_score_axis(axes, score_axis, "y")
    add_legend(figure)
    return figure


def format_score_axis(axes: Axes, score_axis: ScoreAxis, axis: str) -> None:
    """Format `axis` ("x" or "y") as `score_axis` describes."""
    if score_axis.is_percent:
        format_percent_axis(axes, axis)
    if score_axis.no_skill_value is not None:
        draw_line = axes.axvline if axis == "x" else axes.axhline
        draw_line(score_axis.no_skill_value, color=GREY, linewidth=1)
