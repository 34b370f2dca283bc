"""Calibration plots for quantile forecasts, and reliability diagrams for direction probabilities."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from purgeline.warehouse.report.figures.rendering import DeferredFrame
from purgeline.warehouse.report.figures.style import (
    GREY,
    MAX_SERIES,
    FigureSpec,
    add_legend,
    create_figure,
    draw_lines,
    format_percent_axis,
    get_series_style,
)
from purgeline.warehouse.report.leaderboard import select_pooled_scores
from purgeline.warehouse.report.report_inputs import ReportData

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SCORE_COLUMNS = ("value", "low", "high")
_BIN_COUNT = 10
_MAX_RELIABILITY_MODELS = 3


def iter_quantile_calibration_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the quantile calibration plot, if any model forecasts quantiles."""
    scores = select_pooled_scores(report_data.validation_scores).filter(pl.col("metric").str.starts_with("below_q"))
    if scores.height:
        level = pl.col("metric").str.replace("below_q", "0.").cast(pl.Float64)
        lines = report_data.select_top_models(scores, MAX_SERIES).select("model", *_SCORE_COLUMNS, level=level)
        caption = (
            "The share of outcomes below each quantile, minus its level. Zero is calibrated; a rising line is too "
            f"wide. The band is the 95% interval of {lines[0, 'model']}."
        )
        yield FigureSpec("calibration", "Calibration", caption, partial(_plot_quantile_calibration, lines))


def iter_reliability_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the reliability diagram, if any model other than the baseline forecasts a probability of up."""
    scores = select_pooled_scores(report_data.validation_scores).filter(
        pl.col("metric") == "brier", pl.col("model") != report_data.baselines[0]
    )
    if models := report_data.select_top_models(scores, _MAX_RELIABILITY_MODELS)["model"].to_list():
        bins = report_data.defer_rows(
            models, lambda: pl.concat(_bin_by_decile(report_data.scored(model, False)) for model in models)
        )
        caption = (
            "The observed frequency of up moves, by decile of the forecast probability of up on validation. The "
            "diagonal is calibrated; a flatter line is overconfident."
        )
        yield FigureSpec("reliability", "Calibration of direction", caption, partial(_plot_reliability, bins))


def _bin_by_decile(rows: pl.DataFrame) -> pl.DataFrame:
    decile = (pl.col("p_up").rank("min") - 1) * _BIN_COUNT // pl.len()
    groups = rows.filter(pl.col("value") != 0).group_by("model", decile=decile)
    return groups.agg(pl.col("p_up").mean(), up_rate=(pl.col("value") > 0).mean()).sort("decile")


def _plot_quantile_calibration(scores: pl.DataFrame) -> Figure:
    figure, (axes,) = create_figure()
    axes.axhline(0, color=GREY, linewidth=1)
    draw_lines(axes, scores.with_columns((pl.col(_SCORE_COLUMNS) - pl.col("level")) * 100), "level")
    axes.set(xlabel="Quantile level", ylabel="Observed minus level, points")
    if scores["level"].n_unique() <= 12:
        axes.set_xticks(scores["level"].unique())
    add_legend(figure)
    return figure


def _plot_reliability(bins: DeferredFrame) -> Figure:
    figure, (axes,) = create_figure()
    for index, model_bins in enumerate(bins.read().partition_by("model")):
        axes.plot(model_bins["p_up"], model_bins["up_rate"], label=model_bins[0, "model"], **get_series_style(index))
    axes.axline((0.5, 0.5), slope=1, color=GREY, linewidth=1)
    axes.set(xlabel="Forecast probability of up", ylabel="Observed frequency of up")
    format_percent_axis(axes, "x")
    format_percent_axis(axes)
    add_legend(figure)
    return figure
