"""Validation of durations in days against the session lengths in a study's bars."""

import numpy as np

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.timestamps import DAY, parse_duration, to_microseconds


def require_constant_session_length(
    horizons: tuple[int | str, ...], calendar: Calendar, first_open: int, last_open: int
) -> None:
    """Raise DataError if one of `horizons` is in days, but a session from `first_open` to `last_open` has other hours.

    A horizon is a fixed number of bars, so it would not end at the same time of a later session.
    """
    durations = [horizon for horizon in horizons if isinstance(horizon, str)]
    day_horizons = [horizon for horizon in durations if to_microseconds(parse_duration(horizon)) >= DAY]
    if not day_horizons:
        return
    starts = calendar.get_session_starts(calendar.get_slot_range(first_open, last_open + 1))
    lengths = calendar.get_session_lengths(starts)
    differs = lengths != calendar.slots_per_day
    # A single longer session, such as one that daylight saving extends, is no change of hours.
    changed = np.flatnonzero(differs & np.r_[False, differs[:-1]])
    if not len(changed):
        return
    last_date = np.datetime64(int(calendar.get_session_dates(starts[changed[-1:]])[0]), "D")
    next_date = last_date + np.timedelta64(1, "D")
    raise DataError(
        f"horizons: {day_horizons[0]} counts {calendar.slots_per_day} bars to a day, but the session of {last_date} "
        f"has {lengths[changed[-1]]}: the trading hours changed. Keep to one set of hours with the dataset's "
        f"`until: {next_date}` or `since: {next_date}`, or give the horizons in bars."
    )
