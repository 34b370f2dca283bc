"""Fan charts of quantile forecasts with their outcomes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.report.figures.rendering import DeferredFrame
from purgeline.warehouse.report.figures.style import (
    COLOURS,
    GREY,
    FigureSpec,
    add_legend,
    create_figure,
    truncate_label,
)
from purgeline.warehouse.report.leaderboard import select_pooled_scores
from purgeline.warehouse.report.report_inputs import ReportData
from purgeline.warehouse.timestamps import format_duration, format_timestamp

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_ORIGINS = 300
_MAX_BANDS = 3
_WIDTH_QUANTILES = {"Narrow": 0.05, "Typical": 0.5, "Wide": 0.95}


def find_quantile_columns(columns: Iterable[str]) -> list[str]:
    """Return the quantile column names (such as `q05`) among `columns`, in ascending order."""
    return sorted(name for name in columns if name[0] == "q" and name[1:].isdigit())


def draw_fan(axes: Axes, x_values: NDArray[Any], quantiles: Mapping[str, Floats]) -> None:
    """Draw `quantiles`, keyed by column name, as nested bands that darken towards the median."""
    levels = find_quantile_columns(quantiles)
    pairs = list(zip(levels[: len(levels) // 2], levels[::-1], strict=False))
    for depth, (low, high) in enumerate(pairs[:: -(-len(pairs) // _MAX_BANDS) or 1]):
        style: dict[str, Any] = {"color": COLOURS[0], "alpha": 0.18 + 0.12 * depth, "linewidth": 0}
        axes.fill_between(x_values, quantiles[low], quantiles[high], label=f"{low} to {high}", **style)
    if "q50" in quantiles:
        axes.plot(x_values, quantiles["q50"], color=COLOURS[0], linewidth=1.2, label="median")


def iter_fan_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the forecast plots of the best model that forecasts quantiles."""
    scores = report_data.validation_scores.filter(
        pl.col("metric").is_in(["pinball", "crps"]), pl.col("slice").is_null()
    )
    for model in report_data.select_top_models(select_pooled_scores(scores), 1)["model"]:
        rows = report_data.defer_rows([model], cache(partial(report_data.scored, model, True)))
        caption = f"The quantiles of {model} for its last validation origins on one symbol, and the outcomes."
        yield FigureSpec(
            "forecasts",
            "Forecasts and outcomes",
            caption,
            partial(_plot_forecasts_over_time, rows, report_data.interval),
        )
        if scores.filter(pl.col("model") == model)["horizon"].drop_nulls().n_unique() > 1:
            caption = (
                f"Three forecasts of {model}: those at the 5th, 50th and 95th percentile of width on validation. "
                "The selection does not depend on the outcomes."
            )
            yield FigureSpec("fans", "Forecast fans", caption, partial(_plot_fans, rows, report_data.interval))


def _convert_to_display_unit(rows: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    if (target := rows[0, "target"]) != "return":
        return rows, truncate_label(target)
    return rows.with_columns(pl.col("value", *find_quantile_columns(rows.columns)) * 1e4), "Basis points"


def _plot_forecasts_over_time(deferred_rows: DeferredFrame, interval: int) -> Figure:
    rows, unit = _convert_to_display_unit(deferred_rows.read())
    rows = rows.filter(pl.col("horizon") == pl.col("horizon").min()).tail(_MAX_ORIGINS)
    levels = find_quantile_columns(rows.columns)
    figure, (axes,) = create_figure()
    # The x axis is the origin's index rather than time, so that nights and weekends leave no gaps.
    x_values = np.arange(rows.height)
    value = rows["value"].to_numpy()
    draw_fan(axes, x_values, {name: rows[name].to_numpy() for name in levels})
    outside = (value < rows[levels[0]].to_numpy()) | (value > rows[levels[-1]].to_numpy())
    axes.plot(x_values[~outside], value[~outside], ".", color="black", markersize=3, label="outcome")
    axes.plot(x_values[outside], value[outside], "x", color=COLOURS[1], markersize=5, label="outside the band")
    ticks = x_values[:: -(-rows.height // 6)]
    axes.set_xticks(ticks, [format_timestamp(rows[int(tick), "origin"]).replace(" ", "\n") for tick in ticks])
    axes.set_title(
        f"{truncate_label(rows[0, 'symbol'])}, {format_duration(rows[0, 'horizon'] * interval)} ahead (UTC)", loc="left"
    )
    axes.set(ylabel=unit)
    add_legend(figure)
    return figure


def _plot_fans(deferred_rows: DeferredFrame, interval: int) -> Figure:
    rows, unit = _convert_to_display_unit(deferred_rows.read())
    levels = find_quantile_columns(rows.columns)
    width = pl.col(levels[-1]) - pl.col(levels[0])
    longest_horizon = rows.filter(pl.col("horizon") == pl.col("horizon").max())
    origins = (with_outcome if (with_outcome := longest_horizon.drop_nulls("value")).height else longest_horizon).sort(
        width, "origin"
    )["origin"]
    figure, panels = create_figure(3.0, len(_WIDTH_QUANTILES), share_y=True)
    for axes, (title, width_quantile) in zip(panels, _WIDTH_QUANTILES.items(), strict=True):
        origin = origins[int(width_quantile * len(origins))]
        origin_rows = rows.filter(pl.col("origin") == origin).select("horizon", "value", *levels).sort("horizon")
        # A return is zero at its origin.
        initial_values = [0.0] if unit == "Basis points" else []
        lines = {name: np.r_[initial_values, origin_rows[name].to_numpy()] for name in origin_rows.columns}
        axes.axhline(0, color=GREY, linewidth=0.8, visible=unit == "Basis points")
        draw_fan(axes, lines["horizon"], lines)
        axes.plot(lines["horizon"], lines["value"], "o--", color="black", markersize=4, linewidth=1, label="outcome")
        axes.set(title=f"{title}: {format_timestamp(origin)}", xlabel=f"Bars of {format_duration(interval)} ahead")
        axes.locator_params(axis="x", integer=True, nbins=5)
    panels[0].set_ylabel(unit)
    add_legend(figure)
    return figure
