"""The candlestick chart of a trace: its lookback windows, origin, forecast and outcome.

The x axis counts calendar slots from the origin, so a missing bar leaves a gap and a market closure does not.
"""

import math
from base64 import b64encode
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from purgeline.assets.tracing.trace_results import Trace
from purgeline.warehouse.arrays import Floats, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.report.figures.fan_charts import draw_fan, find_quantile_columns
from purgeline.warehouse.report.figures.style import COLOURS, GREY, apply_figure_style, truncate_label
from purgeline.warehouse.timestamps import MINUTE, format_timestamp, to_microseconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 1100
_LEFT_EDGE = 0.065
_RIGHT_EDGE = 0.985
_PRICE_PANEL_HEIGHT = 340
_LANE_HEIGHT = 19
_BOTTOM_MARGIN = 46
_MAX_LANES = 6
_TICK_STEP_MINUTES = (1, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 7200, 14400)
_FOREGROUND_COLOUR = "#1c1c1c"


@dataclass(frozen=True)
class CandleChart:
    """A base64 PNG, with the hover area of each candle.

    Each row of `candles` has the `left` edge of its area, which is `strip` wide. All sizes are in CSS pixels.
    """

    png: str
    width: int
    height: int
    strip: float
    candles: list[dict[str, Any]]


def get_max_horizon(trace: Trace) -> int:
    return max([1, *(forecast.horizon for forecast in trace.forecasts), *(label.horizon for label in trace.labels)])


def draw_candle_chart(trace: Trace, candles: pl.DataFrame, calendar: Calendar, bars_before: int) -> CandleChart:
    """Draw `trace` over `candles`, showing `bars_before` bars before its origin."""
    from matplotlib.figure import Figure

    origin_slot = int(calendar.get_slots(np.array([to_microseconds(trace.origin) - 1]))[0])

    def get_start_offset(first: datetime) -> int:
        return int(calendar.get_slots(np.array([to_microseconds(first)]))[0]) - origin_slot - 1

    positions = calendar.get_slots(to_epoch_microseconds(candles["ts"])) - origin_slot - 0.5
    bars_after = max(positions.max() + 0.5, get_max_horizon(trace))
    x_limits = -bars_before - 0.5, bars_after + max(2.2, 0.03 * bars_before)
    windows = [(get_start_offset(feature.first), feature.name) for feature in trace.inputs]
    lanes = _assign_lanes(
        windows, [(get_start_offset(window.first), f"{window.table} {window.name}") for window in trace.windows]
    )
    height = _PRICE_PANEL_HEIGHT + _LANE_HEIGHT * max(1, len(lanes)) + _BOTTOM_MARGIN + 30
    buffer = BytesIO()
    with apply_figure_style():
        figure = Figure((_WIDTH / 100, height / 100))
        grid_options = {
            "left": _LEFT_EDGE,
            "right": _RIGHT_EDGE,
            "top": 1 - 30 / height,
            "bottom": _BOTTOM_MARGIN / height,
            "hspace": 0.04,
        }
        ratios = _PRICE_PANEL_HEIGHT, _LANE_HEIGHT * max(1, len(lanes))
        price_axes, lookback_axes = figure.subplots(2, sharex=True, height_ratios=ratios, gridspec_kw=grid_options)
        if lanes:
            price_axes.axvspan(lanes[0][0], 0, color=COLOURS[4], alpha=0.09, linewidth=0, label="lookback")
        _draw_candles(price_axes, positions, candles)
        if (past_candles := candles.filter(positions < 0)).height:
            _draw_forecast(price_axes, trace, past_candles[-1, "close"])
        _draw_lookback_lanes(lookback_axes, lanes, x_limits[0])
        price_axes.axvline(0, color=_FOREGROUND_COLOUR, linewidth=1.1, linestyle="--", label="origin")
        lookback_axes.axvline(0, color=_FOREGROUND_COLOUR, linewidth=1.1, linestyle="--")
        step = _choose_tick_step((x_limits[1] - x_limits[0]) / 9, calendar.interval)
        ticks = np.arange(-(bars_before // step) * step, x_limits[1], step).astype(np.int64)
        lookback_axes.set_xticks(
            ticks,
            [
                format_timestamp(timestamp).replace(" ", "\n")
                for timestamp in calendar.get_close_times(ticks + origin_slot)
            ],
        )
        lookback_axes.set_xlim(x_limits)
        figure.legend(*price_axes.get_legend_handles_labels(), loc="upper right", ncols=8, handlelength=2)
        figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    slot_width = _WIDTH * (_RIGHT_EDGE - _LEFT_EDGE) / (x_limits[1] - x_limits[0])
    positioned_candles = candles.with_columns(
        left=np.round(_WIDTH * _LEFT_EDGE + (positions - 0.5 - x_limits[0]) * slot_width, 2)
    )
    return CandleChart(
        b64encode(buffer.getvalue()).decode(), _WIDTH, height, round(slot_width, 2), positioned_candles.to_dicts()
    )


def _choose_tick_step(min_step: float, interval: int) -> int:
    """Return a tick spacing of at least `min_step` bars that is a round duration, if there is one."""
    steps = (minutes * MINUTE // interval for minutes in _TICK_STEP_MINUTES if minutes * MINUTE % interval == 0)
    return next((step for step in steps if step >= min_step), math.ceil(min_step))


def _draw_candles(axes: Axes, positions: Floats, candles: pl.DataFrame) -> None:
    """Draw rising candles hollow and falling candles filled. Candles after the origin are grey."""
    from matplotlib.collections import PolyCollection

    opens, highs, lows, closes = (candles[name].to_numpy() for name in ("open", "high", "low", "close"))
    edge_colours = np.where(positions < 0, _FOREGROUND_COLOUR, "#8a8a8a")
    line_width = 0.9 if len(positions) < 300 else 0.4
    corners = np.array(
        [[positions - 0.33, opens], [positions + 0.33, opens], [positions + 0.33, closes], [positions - 0.33, closes]]
    )
    axes.vlines(positions, lows, highs, colors=list(edge_colours), linewidth=line_width, zorder=2)
    face_colours = np.where(closes >= opens, "white", edge_colours)
    bodies = PolyCollection(
        list(corners.transpose(2, 0, 1)), facecolors=face_colours, edgecolors=edge_colours, lw=line_width, zorder=2.5
    )
    axes.add_collection(bodies)
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-5, 7))
    axes.tick_params(axis="x", length=0)
    axes.margins(y=0.08)


def _draw_forecast(axes: Axes, trace: Trace, close: float) -> None:
    """Draw the forecast and realized returns as the prices that they imply from `close`."""
    forecasts = sorted(trace.forecasts, key=lambda forecast: (forecast.target == "return", forecast.horizon))
    if returns := [forecast for forecast in forecasts if forecast.target == "return"]:
        positions = np.array([0, *(forecast.horizon for forecast in returns)])
        lines = {
            name: close * np.exp([0, *(forecast.values[name] for forecast in returns)]) for name in returns[0].values
        }
        draw_fan(axes, positions, lines)
        if "point" in lines and not find_quantile_columns(lines):
            axes.plot(positions, lines["point"], "s-", color=COLOURS[0], markersize=4, label="point forecast", zorder=4)
    for forecast in forecasts[-1:]:
        if (up_probability := forecast.values.get("p_up")) is not None and not find_quantile_columns(forecast.values):
            marker = "^" if up_probability >= 0.5 else "v"
            label = f"probability of up: {up_probability:.1%}"
            axes.plot(
                forecast.horizon + 1.2, close, marker, color=COLOURS[0], mec="white", ms=11, label=label, zorder=4
            )
    outcomes = [
        (label.horizon, label.value) for label in trace.labels if label.target == "return" and label.value is not None
    ]
    if outcomes:
        horizons, values = np.array(outcomes).T
        axes.plot(horizons, close * np.exp(values), "D", color=COLOURS[1], mec="white", ms=7, label="outcome", zorder=5)


def _assign_lanes(features: list[tuple[int, str]], windows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Return (start offset, label) for each lookback lane, longest first.

    If there are too many lookbacks, features with similar ones share a lane.
    """
    starts = sorted({start for start, _ in features})
    edges = starts[:: -(-len(starts) // _MAX_LANES) or 1]
    features_by_lane: dict[int, list[tuple[int, str]]] = defaultdict(list)
    for start, name in sorted(features):
        features_by_lane[max(edge for edge in edges if edge <= start)].append((start, name))
    lanes = [(start, f"{truncate_label(name)}: {-start:,} bars") for start, name in sorted(windows)[:_MAX_LANES]]
    for start, lane_features in features_by_lane.items():
        names = truncate_label(lane_features[0][1])
        if len(lane_features) > 1:
            names += f" and {len(lane_features) - 1} more"
        qualifier = "up to " if lane_features[-1][0] != start else ""
        unit = "bar" if start == -1 else "bars"
        lanes.append((start, f"{names}: {qualifier}{-start:,} {unit}"))
    return sorted(lanes)


def _draw_lookback_lanes(axes: Axes, lanes: list[tuple[int, str]], left_limit: float) -> None:
    for index, (start, text) in enumerate(lanes):
        axes.barh(index, -start, 0.78, start, color=COLOURS[4], alpha=0.45)
        is_clipped = start < left_limit
        is_label_inside = start < left_limit / 3
        text_style: dict[str, Any] = {"textcoords": "offset points", "va": "center", "size": 8.5}
        text_style |= {"xytext": (4, 0)} if is_label_inside else {"xytext": (-4, 0), "ha": "right"}
        axes.annotate(f"◀ {text}" if is_clipped else text, (max(start, left_limit), index), **text_style)
    if not lanes:
        axes.text(0.005, 0.5, "No feature is read.", transform=axes.transAxes, va="center", size=8.5, color=GREY)
    axes.set(yticks=[], ylim=(max(1, len(lanes)) - 0.4, -0.6))
    axes.set_ylabel("reads", rotation=0, ha="right", va="center", color=GREY)
    axes.spines["left"].set_visible(False)
    axes.grid(False)
