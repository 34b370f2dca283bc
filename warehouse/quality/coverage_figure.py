"""The coverage heatmap, with one row per symbol."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from purgeline.warehouse.quality.coverage import summarize_coverage_by_symbol
from purgeline.warehouse.report.figures.style import FigureSpec, create_figure, truncate_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SYMBOLS = 40
_MAX_COLUMNS = 400
_BIN_EDGES = (0, 1e-9, 0.5, 0.8, 0.95, 1 - 1e-9, 1)
_BIN_LABELS = ("no bars", "under 50%", "50 to 80%", "80 to 95%", "over 95%", "complete")
# Darker is worse, so the scale is legible without colour vision.
_BIN_COLOURS = ("#1a1a1a", "#8c2d04", "#D55E00", "#E69F00", "#8fc7e8", "#dcecf5")


def build_coverage_figure(coverage: pl.DataFrame, dataset_name: str) -> FigureSpec:
    """Return the heatmap of the `coverage` table, titled with `dataset_name`. It is drawn on demand."""
    return FigureSpec(
        "coverage",
        "Coverage",
        "The share of expected bars, by symbol and day.",
        partial(_draw_heatmap, coverage, dataset_name),
    )


def _draw_heatmap(coverage: pl.DataFrame, dataset_name: str) -> Figure:
    """Draw the heatmap. A column of several days shows their minimum, so a missing day is visible in years of data."""
    from matplotlib.colors import BoundaryNorm, ListedColormap
    from matplotlib.patches import Patch

    totals = summarize_coverage_by_symbol(coverage)
    shown = totals.head(_MAX_SYMBOLS).with_row_index("line")
    days = coverage["day"].unique().sort().to_numpy()
    days_per_column = -(-len(days) // _MAX_COLUMNS)
    rows = coverage.join(shown.select("symbol", "line"), "symbol")
    grid = np.full((shown.height, -(-len(days) // days_per_column)), np.nan)
    row_index, day, share = (rows[column].to_numpy() for column in ("line", "day", "coverage"))
    np.fmin.at(grid, (row_index, np.searchsorted(days, day) // days_per_column), share)
    figure, (axes,) = create_figure(1.5 + 0.24 * shown.height)
    edges = np.append(days[::days_per_column], days[-1] + np.timedelta64(1, "D"))
    colours = ListedColormap(_BIN_COLOURS)
    norm = BoundaryNorm(_BIN_EDGES, len(_BIN_COLOURS))
    axes.pcolormesh(edges, np.arange(shown.height + 1), grid, cmap=colours, norm=norm)
    axes.hlines(np.arange(shown.height + 1), edges[0], edges[-1], color="white", linewidth=2)
    labels = [f"{truncate_label(symbol)}  {share:.2%}" for symbol, share in shown.select("symbol", "coverage").rows()]
    axes.set_yticks(np.arange(shown.height) + 0.5, labels)
    axes.invert_yaxis()
    axes.grid(False)
    subset_note = f", for the worst {shown.height} of {totals.height:,} symbols" if shown.height < totals.height else ""
    period_note = "each day" if days_per_column == 1 else f"the worst day in every {days_per_column}"
    axes.set_title(f"{dataset_name}: share of expected bars on {period_note}{subset_note}", loc="left")
    legend_handles = [Patch(color=colour, label=label) for colour, label in zip(_BIN_COLOURS, _BIN_LABELS, strict=True)]
    figure.legend(handles=legend_handles, loc="outside lower center", ncols=len(legend_handles))
    return figure
