"""Converts a study's horizons, strides and embargo to the units of its calendar, and validates them."""

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.timestamps import DAY, format_duration, parse_duration, to_microseconds


def to_slot_count(length: int | str, calendar: Calendar, setting_path: str) -> int:
    """Return `length` as a number of bars of `calendar`, where a day is one session. `setting_path` prefixes errors."""
    if isinstance(length, int):
        return length
    sessions, remainder = divmod(to_microseconds(parse_duration(length)), max(DAY, calendar.interval))
    if remainder % calendar.interval:
        raise DataError(f"{setting_path}: {length} is not a whole number of {format_duration(calendar.interval)} bars.")
    return sessions * calendar.slots_per_day + remainder // calendar.interval


def validate_exchange_stride(exchange: Calendar, stride: int, shortest_horizon: int) -> None:
    """Raise `DataError` unless `stride` is shorter than a session of `exchange`, or is a whole number of sessions.

    In the second case, `shortest_horizon` must be at least one session. Both are in bars.
    """
    if stride < (session_bars := exchange.slots_per_day):
        return
    if stride % session_bars:
        raise DataError(
            f"stride: a session has {session_bars} bars, but `stride` is {stride}. "
            "Use fewer bars, or whole sessions such as `1d`."
        )
    if shortest_horizon < session_bars:
        raise DataError("stride: every origin is a session's close, which no intraday horizon can follow. Lower it.")


def resolve_embargo(split: SplitSettings, longest_horizon: int) -> int:
    """Return the embargo of `split`, or 0, and raise `DataError` if it is under `longest_horizon`.

    Both are in microseconds.
    """
    if split.embargo is None:
        return 0
    if (embargo := to_microseconds(split.embargo)) < longest_horizon:
        raise DataError(
            f"split.embargo: {format_duration(embargo)} is under the longest horizon, "
            f"{format_duration(longest_horizon)}. "
            "Raise it, or remove the setting."
        )
    return embargo
