"""Time-of-session and weekday features, encoded as plain numbers for tree models."""

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.rolling_windows import RollingWindows


def _compute_session_fraction(windows: RollingWindows) -> Floats:
    calendar = windows.bar_series.calendar
    return (calendar.get_session_offsets(windows.slots) + 1) / calendar.get_session_lengths(windows.slots)


def _compute_weekday(windows: RollingWindows) -> Floats:
    return (windows.bar_series.calendar.get_session_dates(windows.slots) + 3.0) % 7  # 1970-01-01 was a Thursday


SESSION_TIME_FEATURES = (
    Feature(
        "session_gone",
        "Elapsed fraction of a regular session at the origin",
        "0 to 1",
        1,
        _compute_session_fraction,
        is_time_only=True,
    ),
    Feature(
        "session_weekday",
        "The session's day of the week, from Monday",
        "0 to 6",
        1,
        _compute_weekday,
        is_time_only=True,
    ),
)
