"""The plot of backtest returns against transaction cost."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from purgeline.warehouse.contracts.evaluation import ALWAYS_LONG
from purgeline.warehouse.report.figures.skill import select_panel_horizons
from purgeline.warehouse.report.figures.style import (
    GREY,
    MAX_SERIES,
    FigureSpec,
    add_legend,
    create_figure,
    get_series_style,
)
from purgeline.warehouse.report.report_inputs import ReportData
from purgeline.warehouse.timestamps import format_timestamp

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def iter_cost_figures(report_data: ReportData) -> Iterator[FigureSpec]:
    """Yield the plot of total net return by round-trip cost, if the study has backtests."""
    if (backtests := report_data.backtests).is_empty():
        return
    titles = {
        horizon: report_data.format_horizon(horizon)
        for horizon in select_panel_horizons(backtests["horizon"].unique().sort().to_list())
    }
    selected = pl.concat(
        [report_data.select_top_models(backtests, MAX_SERIES), backtests.filter(pl.col("model") == ALWAYS_LONG)]
    )
    totals = selected.select("model", "horizon", "cost_bps", pl.col("net_bps", "low", "high") * pl.col("trades") / 100)
    caption = (
        "One position at a time in each symbol, from the next bar's open for the full horizon, with any funding "
        "paid. Returns are simple, and costs are charged on changes of position. "
        "For each cost, a confidence threshold is chosen on validation before "
        f"{format_timestamp(backtests[0, 'start'])}, and only later rows are traded. Bars are the 95% intervals of "
        f"{totals[0, 'model']}; the table is per trade."
    )
    yield FigureSpec("costs", "After costs", caption, partial(_plot_cost_curves, totals, titles))


def _plot_cost_curves(totals: pl.DataFrame, titles: dict[int, str]) -> Figure:
    figure, panels = create_figure(3.2, len(titles))
    for axes, (horizon, title) in zip(panels, titles.items(), strict=True):
        axes.axhline(0, color="black", linewidth=0.8)
        for index, model_rows in enumerate(totals.partition_by("model")):
            model = model_rows[0, "model"]
            points = model_rows.filter(pl.col("horizon") == horizon)
            style = {"color": GREY, "linestyle": ":"} if model == ALWAYS_LONG else get_series_style(index)
            axes.plot(points["cost_bps"], points["net_bps"].fill_null(0), label=model, **style)
            if index == 0:
                low = points["low"].to_numpy()
                high = points["high"].to_numpy()
                axes.vlines(points["cost_bps"], low, high, color=style["color"], alpha=0.4, linewidth=4)
        axes.set(title=title, xlabel="Round-trip cost, bps", xticks=totals["cost_bps"].unique())
        axes.set_yscale("symlog", linthresh=10)
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("Sum of net returns, % (log scale)")
    add_legend(figure)
    return figure
