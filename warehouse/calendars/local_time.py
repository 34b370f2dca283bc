"""Conversions between UTC and local time, both in microseconds since 1970-01-01 00:00 on their own clock."""

import polars as pl

from purgeline.warehouse.arrays import Ints, to_epoch_microseconds, to_time_column
from purgeline.warehouse.timestamps import HOUR


def to_local_times(timestamps: Ints, zone: str) -> Ints:
    """Return the local time in `zone` of each of the UTC `timestamps`."""
    return to_epoch_microseconds(to_time_column(timestamps).dt.convert_time_zone(zone).dt.replace_time_zone(None))


def to_utc_timestamps(local_times: Ints, zone: str) -> Ints:
    """Return the UTC timestamp of each of `local_times` in `zone`.

    A time that occurs twice is the earlier one, and one that daylight saving skips is an hour later.
    """
    exact, an_hour_later = (
        pl.Series(local_times + shift)
        .cast(pl.Datetime("us"))
        .dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        .to_physical()
        for shift in (0, HOUR)
    )
    return exact.fill_null(an_hour_later).fill_null(strategy="backward").to_numpy()


def compute_weekdays(days: Ints) -> Ints:
    """Return the weekday of each of `days` (days since the Unix epoch), where Monday is 0."""
    return (days + 3) % 7  # 1970-01-01 was a Thursday
