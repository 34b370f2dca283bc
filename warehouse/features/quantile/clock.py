"""Cyclical time features: sine and cosine encodings of the origin's time, for linear and neural models."""

from collections.abc import Callable
from functools import cache

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds, to_time_column
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import DAY, HOUR


def _compute_weekday(days: Ints) -> Ints:
    return (days + 3) % 7  # 1970-01-01 was a Thursday


def _compute_session_fraction(windows: RollingWindows) -> Floats:
    calendar = windows.bar_series.calendar
    return (calendar.get_session_offsets(windows.slots) + 1) / calendar.get_session_lengths(windows.slots)


def _compute_week_fraction(windows: RollingWindows) -> Floats:
    return (
        _compute_weekday(windows.bar_series.calendar.get_session_dates(windows.slots))
        + _compute_session_fraction(windows)
    ) / 7


def _compute_hour_fraction(windows: RollingWindows) -> Floats:
    return windows.bar_series.get_close_times(windows.indices) % HOUR / HOUR


def _compute_new_york_day_fraction(windows: RollingWindows) -> Floats:
    """Return the elapsed fraction of the day in New York.

    News releases and the stock market open follow New York time, whose UTC offset changes twice a year.
    """
    local_times = to_time_column(windows.bar_series.get_close_times(windows.indices)).dt.convert_time_zone(
        "America/New_York"
    )
    return to_epoch_microseconds(local_times.dt.replace_time_zone(None)) % DAY / DAY


_CYCLES: dict[str, tuple[str, Callable[[RollingWindows], Floats]]] = {
    "hour": ("the hour", _compute_hour_fraction),
    "day": ("the session", _compute_session_fraction),
    "week": ("the week", _compute_week_fraction),
    "new_york": ("the day in New York", _compute_new_york_day_fraction),
}


@cache
def make_cyclical_features(cycle: str, harmonic: int = 1) -> tuple[Feature, ...]:
    """Return the sine and cosine features of `cycle`, with `harmonic` periods per cycle."""
    cycle_text, compute_fraction = _CYCLES[cycle]
    suffix = f"_{harmonic}" if harmonic > 1 else ""
    harmonic_text = f"{harmonic} times " if harmonic > 1 else ""

    def make_feature(function: np.ufunc, name: str) -> Feature:
        return Feature(
            f"{cycle}_{function.__name__}{suffix}",
            f"{name} of 2 pi times {harmonic_text}the elapsed fraction of {cycle_text}",
            "none",
            1,
            lambda windows: function(2 * np.pi * harmonic * compute_fraction(windows)),
            is_time_only=True,
        )

    return make_feature(np.sin, "Sine"), make_feature(np.cos, "Cosine")


def _is_weekend(windows: RollingWindows) -> Floats:
    return 1.0 * (_compute_weekday(windows.bar_series.calendar.get_session_dates(windows.slots)) >= 5)


WEEKEND = Feature("weekend", "1 if the session is a Saturday or a Sunday", "0 or 1", 1, _is_weekend, is_time_only=True)
