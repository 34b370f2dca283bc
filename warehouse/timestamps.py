"""Timestamps and durations as integer microseconds (since the Unix epoch, UTC), with parsing and formatting."""

import re
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
NEVER = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MICROSECONDS_PER_UNIT = {"w": WEEK, "d": DAY, "h": HOUR, "m": MINUTE}


def to_microseconds(value: datetime | timedelta) -> int:
    """Return `value` in microseconds: since the Unix epoch for a datetime, or the length of a timedelta."""
    return (value - _EPOCH if isinstance(value, datetime) else value) // _MICROSECOND


def to_datetime(timestamp: int) -> datetime:
    """Return the UTC datetime of `timestamp`, which is in microseconds since the Unix epoch."""
    return _EPOCH + int(timestamp) * _MICROSECOND


def format_timestamp(timestamp: int | datetime) -> str:
    """Format `timestamp` as `YYYY-MM-DD HH:MM`."""
    return f"{timestamp if isinstance(timestamp, datetime) else to_datetime(timestamp):%Y-%m-%d %H:%M}"


def parse_duration(text: str) -> timedelta:
    """Parse `text` such as `15m`, `4h`, `1d` or `2w`. Raise ValueError if it is malformed or exceeds 100 years."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*(m|min|[hH]|[dD]|[wW])\s*", text)
    if not match or int(match[1]) * _MICROSECONDS_PER_UNIT[match[2][0].lower()] > 36_500 * DAY:
        raise ValueError(f"{text!r} is not a duration. Write it like 15m, 4h, 1d or 2w")
    return int(match[1]) * _MICROSECONDS_PER_UNIT[match[2][0].lower()] * _MICROSECOND


def format_duration(duration: int | timedelta) -> str:
    """Format `duration` (microseconds or a timedelta) in the largest of days, hours and minutes that divides it."""
    duration = to_microseconds(duration) if isinstance(duration, timedelta) else duration
    for unit in "dhm":
        if duration % _MICROSECONDS_PER_UNIT[unit] == 0:
            return f"{duration // _MICROSECONDS_PER_UNIT[unit]}{unit}"
    return f"{duration / SECOND:g}s"


def get_month_index(timestamp: int) -> int:
    """Return the month of `timestamp`, counted from January 1970."""
    utc_datetime = to_datetime(timestamp)
    return (utc_datetime.year - 1970) * 12 + utc_datetime.month - 1


def get_month_start(month_index: int) -> int:
    """Return the first timestamp of the month `month_index`, counted from January 1970."""
    return to_microseconds(datetime(1970 + month_index // 12, month_index % 12 + 1, 1, tzinfo=UTC))
