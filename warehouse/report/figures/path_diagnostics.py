"""Plots for a path study: skill by step, PIT histograms, interval coverage and copula skill.

A score with a null horizon is of single steps, and a score with a horizon is of the path up to that horizon.
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from purgeline.warehouse.contracts.paths import INDEPENDENT
from purgeline.warehouse.report.figures.skill import SKILL_AXIS, format_score_axis, plot_score_intervals
from purgeline.warehouse.report.figures.style import (
    COLOURS,
    GREY,
    FigureSpec,
    add_legend,
    create_figure,
    draw_lines,
    format_percent_axis,
    get_series_style,
)
from purgeline.warehouse.report.leaderboard import select_metric_rows
from purgeline.warehouse.report.report_inputs import ReportData

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_MODELS = 3
_SCORE_COLUMNS = ("value", "low", "high")


def _select_unsliced_scores(report_data: ReportData) -> pl.DataFrame:
    return report_data.validation_scores.filter(pl.col("slice").is_null())


def _select_top_models_and_baselines(report_data: ReportData, scores: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return the `scores` of the best `count` models and of the first two baselines, in leaderboard order."""
    models = [*report_data.validation_board["model"].head(count), *report_data.baselines[:2]]
    return report_data.select_top_models(scores.filter(pl.col("model").is_in(models)), len(models))


def iter_step_skill_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of CRPS skill by step, if the study has that metric."""
    baseline = report_data.baselines[0]
    scores = select_metric_rows(_select_unsliced_scores(report_data), "step_crps_skill", baseline).drop_nulls("horizon")
    if (
        lines := _select_top_models_and_baselines(report_data, scores.filter(pl.col("model") != baseline), _MAX_MODELS)
    ).height:
        caption = (
            f"Validation CRPS skill over {baseline} for each step's own return. The band is the 95% interval of "
            f"{lines[0, 'model']}."
        )
        yield FigureSpec(
            "by_step",
            "By step",
            caption,
            partial(_plot_skill_by_step, lines.select("model", "horizon", *_SCORE_COLUMNS)),
        )


def iter_pit_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the probability integral transform (PIT) histograms of single steps and of the longest horizon."""
    scores = _select_unsliced_scores(report_data).filter(pl.col("metric").str.contains(r"^pit_\d+$"))
    if scores.is_empty():
        return
    max_horizon = scores["horizon"].drop_nulls().sort()[-1]
    panel = pl.when(pl.col("horizon").is_null()).then(pl.lit("Single steps"))
    bins = _select_top_models_and_baselines(
        report_data, scores.filter(pl.col("horizon").fill_null(max_horizon) == max_horizon), 1
    ).select(
        "model",
        *_SCORE_COLUMNS,
        start=pl.col("metric").str.strip_prefix("pit_").cast(pl.Int64) / 100,
        panel=panel.otherwise(pl.lit(f"The return over {report_data.format_horizon(max_horizon)}")),
    )
    caption = (
        "The forecast CDF at each outcome. Flat is calibrated; a U is too narrow, and a hump too wide. The bars, "
        f"with 95% intervals, are those of {bins[0, 'model']}. Unchanged prices concentrate at 0.5."
    )
    yield FigureSpec("pit", "Probability integral transform", caption, partial(_plot_pit_histograms, bins))


def iter_interval_coverage_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of central interval coverage by horizon, for a path study."""
    scores = (
        _select_unsliced_scores(report_data).filter(pl.col("metric").str.starts_with("coverage_")).drop_nulls("horizon")
    )
    if report_data.is_path_study and scores.height:
        lines = _select_top_models_and_baselines(report_data, scores, _MAX_MODELS).select(
            "model",
            "horizon",
            *_SCORE_COLUMNS,
            level=pl.col("metric").str.strip_prefix("coverage_").cast(pl.Float64) / 100,
        )
        titles = {horizon: report_data.format_horizon(horizon) for horizon in lines["horizon"].unique().sort()}
        caption = (
            "The empirical coverage of each central interval, by horizon. The grey line is its nominal level, and "
            f"the band the 95% interval of {lines[0, 'model']}."
        )
        yield FigureSpec("path_coverage", "Coverage", caption, partial(_plot_interval_coverage, lines, titles))


def iter_copula_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of skill over independent sampling, if any model has a copula."""
    scores = _select_unsliced_scores(report_data).filter(pl.col("baseline") == INDEPENDENT)
    if scores.is_empty():
        return
    max_horizon = scores["horizon"].drop_nulls().sort()[-1]
    horizon_by_metric = {"energy_skill": None, "variogram_skill": None, "crps_skill": max_horizon}
    panels = [
        report_data.select_top_models(scores.filter(pl.col("horizon").eq_missing(horizon), metric=metric), 20).select(
            *_SCORE_COLUMNS,
            line="model",
            panel=pl.lit(
                f"CRPS of the {report_data.format_horizon(horizon)} return"
                if horizon
                else metric.replace("_skill", " score").capitalize()
            ),
        )
        for metric, horizon in horizon_by_metric.items()
    ]
    caption = (
        "Skill over the same per-step distributions, sampled independently from the same random numbers, with 95% "
        "intervals."
    )
    yield FigureSpec(
        "copula", "The copula", caption, partial(plot_score_intervals, pl.concat(panels), SKILL_AXIS, None, False)
    )


def _plot_skill_by_step(lines: pl.DataFrame) -> Figure:
    figure, (axes,) = create_figure()
    draw_lines(axes, lines, "horizon")
    axes.set(xlabel="Step")
    format_score_axis(axes, SKILL_AXIS, "y")
    add_legend(figure)
    return figure


def _plot_pit_histograms(bins: pl.DataFrame) -> Figure:
    panels = bins.sort(pl.col("panel") != "Single steps", maintain_order=True).partition_by("panel")
    figure, axes_list = create_figure(3.2, len(panels), share_y=True)
    for axes, panel in zip(axes_list, panels, strict=True):
        for index, rows in enumerate(panel.partition_by("model")):
            model_bins = rows.sort("start")
            width = 1 / rows.height
            bin_centers = model_bins["start"].to_numpy() + width / 2
            name = model_bins[0, "model"]
            if index:
                axes.plot(bin_centers, model_bins["value"], label=name, **get_series_style(index))
            else:
                axes.bar(bin_centers, model_bins["value"], 0.92 * width, color=COLOURS[0], alpha=0.35, label=name)
                axes.vlines(
                    bin_centers,
                    model_bins["low"].to_numpy(),
                    model_bins["high"].to_numpy(),
                    color=COLOURS[0],
                    linewidth=1.2,
                )
                axes.axhline(width, color=GREY, linewidth=1)
        axes.set(title=panel[0, "panel"], xlabel="Forecast probability of a lower outcome", xlim=(0, 1))
        format_percent_axis(axes)
    add_legend(figure)
    return figure


def _plot_interval_coverage(lines: pl.DataFrame, titles: dict[int, str]) -> Figure:
    panels = lines.sort("level", maintain_order=True).partition_by("level")
    horizons = list(titles)
    figure, axes_list = create_figure(3.0, len(panels))
    for axes, panel in zip(axes_list, panels, strict=True):
        axes.axhline(panel[0, "level"], color=GREY, linewidth=1)
        draw_lines(axes, panel.with_columns(x=pl.col("horizon").replace_strict(horizons, range(len(horizons)))), "x")
        axes.set_title(f"The {panel[0, 'level']:.0%} interval")
        axes.set_xticks(range(len(horizons)), list(titles.values()))
        format_percent_axis(axes)
    add_legend(figure)
    return figure
