"""The timeline plot of a split's folds and roles."""

from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from purgeline.warehouse.report.figures.style import COLOURS, FigureSpec, add_legend, create_figure
from purgeline.warehouse.role import Role

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROLE_STYLES = {
    Role.FIT: (COLOURS[0], ""),
    Role.STOP: (COLOURS[5], "..."),
    Role.VALIDATION: (COLOURS[4], "///"),
    Role.HOLDOUT: ("#999999", "xxx"),
}


def build_timeline_figure(periods: pl.DataFrame) -> FigureSpec:
    """Return the timeline of `periods`, which has `fold`, `role`, `start` and `end` columns."""
    spans = periods.filter(pl.col("role").is_in(list(_ROLE_STYLES))).select("fold", "role", "start", "end")
    caption = "Roles are in chronological order. Rows whose labels reach the next role are purged."
    return FigureSpec("timeline", "The split", caption, partial(_plot_timeline, spans))


def _plot_timeline(spans: pl.DataFrame) -> Figure:
    folds = spans["fold"].unique().sort().to_list()
    figure, (axes,) = create_figure(min(8, 1.0 + 0.3 * len(folds)))
    for role, (colour, hatch) in _ROLE_STYLES.items():
        if (role_spans := spans.filter(pl.col("role") == role)).height:
            starts = role_spans["start"].to_numpy()
            ends = role_spans["end"].to_numpy()
            axes.barh(
                role_spans["fold"], ends - starts, 0.7, starts, color=colour, hatch=hatch, edgecolor="white", label=role
            )
    labelled_folds = folds[:: -(-len(folds) // 24)]
    axes.set_yticks(labelled_folds, [f"fold {fold}" for fold in labelled_folds])
    axes.invert_yaxis()
    axes.grid(False)
    add_legend(figure)
    return figure
