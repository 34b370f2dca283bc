"""Plots of feature importances and training curves."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from purgeline.warehouse.report.figures.style import (
    COLOURS,
    GREY,
    FigureSpec,
    add_legend,
    create_figure,
    format_percent_axis,
    get_series_style,
    truncate_label,
)
from purgeline.warehouse.report.report_inputs import ReportData

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_FEATURES = 15
_MAX_CURVES = 6
_PANELS_PER_ROW = 3
# The top feature is dominant if it has at least this share of the importance, and twice the uniform share.
_DOMINANT_SHARE = 0.25


def iter_importance_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the feature importance plot of the best model that reports importances."""
    if report_data.importances.is_empty():
        return
    model_rows = report_data.select_top_models(report_data.importances, 1)
    shares = model_rows.group_by("feature", maintain_order=True).agg(pl.col("share").mean())
    top = shares.sort("share", "feature", descending=True).head(_MAX_FEATURES)
    caption = (
        f"The most important features of {model_rows[0, 'model']}, as shares of total importance. They explain the "
        "model, not the market."
    )
    yield FigureSpec(
        "importances",
        "Importances",
        " ".join([caption, *describe_dominant_features(report_data.importances)]),
        partial(_plot_importances, top),
    )


def describe_dominant_features(importances: pl.DataFrame) -> list[str]:
    """Return a warning for each model whose top feature in any fold is dominant and encodes time or the symbol."""
    share = pl.col("share")
    top_features = importances.filter(
        (share == share.max()).over("model", "fold"),
        share >= pl.max_horizontal(_DOMINANT_SHARE, 2 / pl.len().over("model", "fold")),
        pl.col("nature") != "market",
    )
    return [
        f"{top['model']} puts {top['share']:.0%} of its importance on {top['feature']}, which identifies the "
        f"{'time' if top['nature'] == 'clock' else 'symbol'}: it may have memorised its training rows."
        for top in top_features.unique("model", maintain_order=True).to_dicts()
    ]


def iter_training_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the training curves of the best models that log losses."""
    if not (loss_columns := [name for name in report_data.training.columns if name.endswith("loss")]):
        return
    logs = report_data.training.filter(pl.col("fold") == pl.col("fold").max().over("model"))
    curves = report_data.select_top_models(logs, _MAX_CURVES).select("model", "step", *loss_columns)
    caption = (
        "The last fold's losses, for the best models that log them. The dotted line marks the lowest loss on the "
        "early-stopping (stop) rows. The fit loss includes any penalties."
    )
    yield FigureSpec("training", "Training", caption, partial(_plot_training_curves, curves))


def _plot_importances(top: pl.DataFrame) -> Figure:
    figure, (axes,) = create_figure(0.8 + 0.22 * top.height)
    axes.barh(
        range(top.height), top["share"], color=COLOURS[0], tick_label=[truncate_label(name) for name in top["feature"]]
    )
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    format_percent_axis(axes, "x")
    return figure


def _plot_training_curves(curves: pl.DataFrame) -> Figure:
    logs = curves.partition_by("model")
    row_count = -(-len(logs) // _PANELS_PER_ROW)
    figure, panels = create_figure(0.5 + 2.2 * row_count, min(_PANELS_PER_ROW, len(logs)), rows=row_count)
    for axes, log in zip(panels, logs, strict=False):
        for index, name in enumerate(log.columns[2:]):
            if (points := log.drop_nulls(name)).height:
                marker_stride = -(-points.height // 12)
                label = name.replace("_", " ")
                axes.plot(points["step"], points[name], label=label, markevery=marker_stride, **get_series_style(index))
                if name == "stop_loss":
                    axes.axvline(points.sort(name)[0, "step"], color=GREY, linestyle=":")
        axes.set(title=truncate_label(log[0, "model"]), xlabel="Epoch")
        axes.locator_params(axis="x", integer=True, nbins=6)
    for axes in panels[len(logs) :]:
        axes.remove()
    add_legend(figure)
    return figure
