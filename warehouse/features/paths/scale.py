"""The volatility scale of recent bars, excluding overnight moves, and features normalised by that scale."""

from functools import cache

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.quantile.scale import compute_log_range
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import DAY

SCALE_BARS = 390
_MIN_RETURN_COUNT = 20
# A constant-price window has a ratio of zero. The floor keeps its log finite, so the feature is not null there.
_MIN_RATIO = 0.1


def _compute_session_returns(bar_series: BarSeries) -> Floats:
    """Return each bar's log return. An intraday bar that follows a closure is measured from its own open."""
    if bar_series.calendar.interval >= DAY:
        return bar_series.returns
    slots = np.arange(bar_series.slots.start, bar_series.slots.stop)
    follows_closure = bar_series.calendar.get_open_times(slots) != bar_series.calendar.get_close_times(slots - 1)
    return np.where(follows_closure, np.log(bar_series["close"] / bar_series["open"]), bar_series.returns)


def _compute_squared_returns(bar_series: BarSeries) -> Floats:
    return np.square(_compute_session_returns(bar_series))


def _compute_filled_squared_returns(bar_series: BarSeries) -> Floats:
    return np.nan_to_num(_compute_squared_returns(bar_series))


def _has_return(bar_series: BarSeries) -> Floats:
    return 1.0 * np.isfinite(_compute_session_returns(bar_series))


def _compute_scale(windows: RollingWindows) -> Floats:
    """Return the RMS return. It requires fewer returns than other means, so that illiquid symbols have a scale."""
    present_fraction = windows.compute_mean(_has_return, SCALE_BARS)
    scale = np.sqrt(windows.compute_mean(_compute_filled_squared_returns, SCALE_BARS) / present_fraction)
    return np.where((np.rint(present_fraction * SCALE_BARS) >= _MIN_RETURN_COUNT) & (scale > 0), scale, np.nan)


LOG_SCALE = Feature(
    "log_scale",
    f"Log of the scale: the root mean square of the returns in the last {SCALE_BARS} bars, if there are "
    f"{_MIN_RETURN_COUNT} or more. An intraday bar that follows a closure is measured from its own open",
    "log of log return",
    SCALE_BARS + 1,
    lambda windows: np.log(_compute_scale(windows)),
)


@cache
def make_rms_ratio_feature(window: int) -> Feature:
    return Feature(
        f"rms_ratio_{window}",
        f"Log of the root mean square return of the last {window} bars over the scale, taken as at least {_MIN_RATIO}",
        "log ratio",
        max(window, SCALE_BARS) + 1,
        lambda windows: np.log(
            np.maximum(
                np.sqrt(windows.compute_mean(_compute_squared_returns, window)) / _compute_scale(windows), _MIN_RATIO
            )
        ),
    )


@cache
def make_range_ratio_feature(window: int) -> Feature:
    return Feature(
        f"range_over_scale_{window}",
        f"Log of the mean log(high / low) of the last {window} bars over the scale, taken as at least {_MIN_RATIO}",
        "log ratio",
        max(window, SCALE_BARS) + 1,
        lambda windows: np.log(
            np.maximum(windows.compute_mean(compute_log_range, window) / _compute_scale(windows), _MIN_RATIO)
        ),
    )


@cache
def make_move_feature(window: int) -> Feature:
    return Feature(
        f"move_{window}",
        f"Return of the last {window} bars, excluding closures, standardized by the scale",
        "standard deviations",
        max(window, SCALE_BARS) + 1,
        lambda windows: (
            windows.compute_mean(_compute_session_returns, window) * np.sqrt(window) / _compute_scale(windows)
        ),
    )


@cache
def make_overnight_gap_feature(session_length: int) -> Feature:
    """Return the overnight gap feature. `session_length` is the length of a regular session, in bars."""

    def compute(windows: RollingWindows) -> Floats:
        bar_series = windows.bar_series
        session_position = windows.bar_series.calendar.get_session_offsets(windows.slots)
        first_bar_indices = windows.indices - np.minimum(session_position, session_length - 1)
        gap = bar_series.returns[first_bar_indices] - np.log(
            bar_series["close"][first_bar_indices] / bar_series["open"][first_bar_indices]
        )
        return np.where(
            session_position < session_length, gap / (_compute_scale(windows) * np.sqrt(session_length)), np.nan
        )

    return Feature(
        "overnight_gap",
        "Return from the last session's close to this one's open, standardized by the scale over a session",
        "standard deviations",
        max(session_length, SCALE_BARS) + 1,
        compute,
    )
