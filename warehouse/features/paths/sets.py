"""Feature sets for the path baselines, the global token, the calendar and the evaluation subgroups."""

import numpy as np

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.direction.clock import SESSION_TIME_FEATURES
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.paths.scale import (
    LOG_SCALE,
    make_move_feature,
    make_overnight_gap_feature,
    make_range_ratio_feature,
    make_rms_ratio_feature,
)
from purgeline.warehouse.features.quantile.clock import make_cyclical_features
from purgeline.warehouse.features.quantile.scale import make_relative_volume_feature
from purgeline.warehouse.features.rolling_windows import RollingWindows

_WEEK_BARS = 1950
_MONTH_BARS = 7800


def _count_bars_since_open(windows: RollingWindows) -> Floats:
    return windows.bar_series.calendar.get_session_offsets(windows.slots) + 1.0


def _count_bars_to_close(windows: RollingWindows) -> Floats:
    calendar = windows.bar_series.calendar
    slots = windows.bar_series.slots
    starts = calendar.get_session_starts(range(slots.start, slots.stop + 3 * calendar.slots_per_day))
    return np.asarray(starts[np.searchsorted(starts, windows.slots, side="right")] - windows.slots - 1.0)


_CALENDAR_FEATURES = (
    Feature(
        "bars_since_open", "Bars of the session that have closed", "bars", 1, _count_bars_since_open, is_time_only=True
    ),
    Feature(
        "bars_to_close",
        "Bars left in the session, by its published schedule",
        "bars",
        1,
        _count_bars_to_close,
        is_time_only=True,
    ),
    *(feature for feature in SESSION_TIME_FEATURES if feature.name == "session_weekday"),
)


def _compute_notional(bar_series: BarSeries) -> Floats:
    return np.nan_to_num(bar_series["close"] * bar_series["volume"])


def _is_present(bar_series: BarSeries) -> Floats:
    return 1.0 * np.isfinite(bar_series["close"])


def _compute_log_traded_value(windows: RollingWindows) -> Floats:
    """Return log10 of traded value per session, averaged over present bars so a new listing does not look illiquid."""
    per_bar = windows.compute_mean(_compute_notional, _WEEK_BARS) / windows.compute_mean(_is_present, _WEEK_BARS)
    return np.log10(per_bar * windows.bar_series.calendar.get_session_lengths(windows.slots))


_TRADED_VALUE = Feature(
    "traded_value",
    f"Log, to base 10, of close times volume in a session, at the mean rate of the last {_WEEK_BARS} bars",
    "log of the quote currency",
    _WEEK_BARS,
    _compute_log_traded_value,
    reads=("levels",),
)


def build_calendar_features(calendar: Calendar) -> list[Feature]:
    return list(_CALENDAR_FEATURES)


def build_origin_features(calendar: Calendar) -> list[Feature]:
    return [
        LOG_SCALE,
        *map(make_rms_ratio_feature, (5, 30, 120, _WEEK_BARS, _MONTH_BARS)),
        *map(make_range_ratio_feature, (5, 30)),
        *map(make_move_feature, (1, 5, 30, 390)),
        *(make_relative_volume_feature(*lengths) for lengths in ((5, 390), (30, _WEEK_BARS), (390, _MONTH_BARS))),
        make_overnight_gap_feature(calendar.slots_per_day),
        *_CALENDAR_FEATURES,
    ]


def build_global_features(calendar: Calendar) -> list[Feature]:
    return [
        LOG_SCALE,
        make_overnight_gap_feature(calendar.slots_per_day),
        *make_cyclical_features("day"),
        _CALENDAR_FEATURES[-1],
        *map(make_rms_ratio_feature, (30, 120, _WEEK_BARS)),
        make_relative_volume_feature(30, _WEEK_BARS),
    ]


def build_subgroup_features(calendar: Calendar) -> list[Feature]:
    return [LOG_SCALE, _TRADED_VALUE]
