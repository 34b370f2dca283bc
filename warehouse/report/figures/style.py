"""The shared Matplotlib style and plotting helpers. Series differ by marker and dash as well as by colour."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

import polars as pl

from purgeline.warehouse.report.formatting import collapse_to_one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The Okabe-Ito palette, which is distinguishable with colour vision deficiency.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#666666"
MAX_SERIES = len(COLOURS)
_MARKERS = "osD^vP"
_DASHES = ("-", "--", "-.", ":", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1)))
_MAX_MARKERS = 20
_MAX_LABEL_LENGTH = 40
_LEGEND_WIDTH_CHARACTERS = 115
_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "date.converter": "concise",
    "timezone": "UTC",
    "text.parse_math": False,
    "text.usetex": False,
    "savefig.dpi": 144,
}
# Matplotlib's rcParams are global to the process.
_RC_PARAMS_LOCK = Lock()


@dataclass(frozen=True)
class FigureSpec:
    """A figure that has not been rendered yet.

    `draw` must be a partial of a module-level function with all of its data as positional arguments, which form the
    cache key.
    """

    name: str
    title: str
    caption: str
    draw: partial[Figure]


@contextmanager
def apply_figure_style() -> Iterator[None]:
    """Apply the shared rcParams for the duration of the context, holding a lock against other threads."""
    import matplotlib

    with _RC_PARAMS_LOCK, matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def create_figure(
    height: float = 3.2, columns: int = 1, share_y: bool = False, rows: int = 1
) -> tuple[Figure, list[Axes]]:
    """Return a figure of `height` inches, and its `rows` by `columns` axes as a flat list."""
    from matplotlib.figure import Figure

    figure = Figure((9, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, sharey=share_y, squeeze=False).flat)


def get_series_style(series_index: int) -> dict[str, Any]:
    """Return the Matplotlib line properties for series number `series_index`."""
    index = series_index % MAX_SERIES
    return {
        "color": COLOURS[index],
        "marker": _MARKERS[index],
        "linestyle": _DASHES[index],
        "markersize": 4.5,
        "linewidth": 1.4,
    }


def draw_lines(axes: Axes, rows: pl.DataFrame, x_column: str) -> None:
    """Plot `value` against `x_column` for each `model`, with a band from `low` to `high` for the first."""
    for index, lines in enumerate(rows.partition_by("model")):
        points = lines.sort(x_column)
        x_values = points[x_column].to_numpy()
        marker_stride = -(-points.height // _MAX_MARKERS)
        axes.plot(
            x_values,
            points["value"],
            label=points[0, "model"],
            markevery=marker_stride,
            zorder=9 - index,
            **get_series_style(index),
        )
        if index == 0:
            axes.fill_between(
                x_values, points["low"].to_numpy(), points["high"].to_numpy(), color=COLOURS[0], alpha=0.15, lw=0
            )


def truncate_label(text: str) -> str:
    """Return `text` on one line, with its middle elided if it is longer than `_MAX_LABEL_LENGTH`."""
    text = collapse_to_one_line(text)
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def format_percent_axis(axes: Axes, axis: str = "y") -> None:
    """Show the ticks of `axis` ("x" or "y"), which are fractions, as percentages."""
    getattr(axes, f"{axis}axis").set_major_formatter(lambda share, _: f"{round(100 * share, 8) + 0:g}%")


def add_legend(figure: Figure) -> None:
    """Add one legend below `figure` for the labelled series of all of its axes."""
    handles = {
        truncate_label(label): handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    widths = [len(label) + 8 for label in handles] or [1]
    column_count = len(widths) if sum(widths) <= _LEGEND_WIDTH_CHARACTERS else _LEGEND_WIDTH_CHARACTERS // max(widths)
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=column_count)
