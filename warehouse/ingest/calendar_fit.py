"""Measuring how well a sample of bars fits one calendar, time zone, timestamp convention and grid."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.local_time import to_local_times, to_utc_timestamps
from purgeline.warehouse.calendars.schedule import load_schedule
from purgeline.warehouse.calendars.settings import CustomCalendar
from purgeline.warehouse.ingest.grid import GridAlignment, align_to_grid
from purgeline.warehouse.ingest.settings import parse_timezone
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE

# The first or last bar of a day may be missing by this much, as around the rollover of FX.
_EDGE_TOLERANCE = 10 * MINUTE
_SCHEDULE_MARGIN_DAYS = 21


@dataclass(frozen=True)
class BarSample:
    """One symbol's bars at `interval`, sorted by time. If `is_naive`, `times` are local to an unknown zone."""

    file: str
    interval: int
    is_naive: bool
    times: Ints
    open: Floats
    high: Floats
    low: Floats
    close: Floats
    volume: Floats

    @property
    def has_dates(self) -> bool:
        """Whether the bars are daily or weekly, and `times` hold no time of day."""
        return self.interval >= DAY and not (self.times % DAY).any()

    @property
    def day_range(self) -> tuple[int, int]:
        """The first and last day that a schedule for the sample must cover."""
        first_day, last_day = (self.times[[0, -1]] // DAY).tolist()
        return first_day - _SCHEDULE_MARGIN_DAYS, last_day + _SCHEDULE_MARGIN_DAYS

    def get_timestamps(self, timezone: str | None) -> Ints:
        """Return `times` in UTC, reading naive ones in `timezone`."""
        if not self.is_naive or self.has_dates or timezone is None:
            return self.times
        zone, shift = parse_timezone(timezone)
        return to_utc_timestamps(self.times - shift, zone)


@dataclass(frozen=True)
class Interpretation:
    """Values of the dataset settings that place timestamps on a calendar. `timezone` is None if none is needed."""

    calendar: str | CustomCalendar
    timezone: str | None
    stamp: Literal["open", "close"] = "open"
    grid: Literal["session", "clock"] = "session"


@dataclass(frozen=True)
class CalendarFit:
    """The result of `measure_fit`.

    `missing_count` is the number of empty slots, and `mismatch_count` adds the rejected rows. `is_exact` means that
    the bars keep to the calendar's hours, and reach both ends of them.
    """

    interpretation: Interpretation
    calendar: ExchangeCalendar
    alignment: GridAlignment
    accepted_share: float
    missing_count: int
    mismatch_count: int
    is_exact: bool


def measure_fit(sample: BarSample, interpretation: Interpretation) -> CalendarFit:
    """Return how well `sample` fits `interpretation`."""
    calendar = _create_calendar(interpretation.calendar, sample.day_range, sample.interval, interpretation.grid)
    timestamps = sample.get_timestamps(interpretation.timezone)
    alignment = align_to_grid(timestamps, calendar, interpretation.stamp)
    is_accepted = alignment.is_in_session & alignment.is_on_grid
    slots = np.unique(alignment.slots[is_accepted])
    missing_count = int((np.diff(slots) - 1).sum())
    mismatch_count = int(np.count_nonzero(~is_accepted)) + missing_count
    if sample.interval >= DAY:
        is_exact = is_accepted.mean() >= 0.995 and _has_session_times(timestamps, calendar, interpretation)
    else:
        is_exact = _has_same_hours(timestamps, alignment, calendar)
    return CalendarFit(
        interpretation, calendar, alignment, float(is_accepted.mean()), missing_count, mismatch_count, bool(is_exact)
    )


def _has_session_times(timestamps: Ints, calendar: ExchangeCalendar, interpretation: Interpretation) -> bool:
    """Return whether daily `timestamps` are dates, or the times at which `calendar` opens or closes.

    A date does not show where a custom calendar's day starts, so it fits only an exchange's.
    """
    schedule = calendar.daily_schedule
    is_match = np.isin(timestamps, schedule.opens if interpretation.stamp == "open" else schedule.closes)
    if isinstance(interpretation.calendar, str):
        is_match |= (timestamps % DAY == 0) | (to_local_times(timestamps, schedule.zone) % DAY == 0)
    return bool(is_match.mean() > 0.9)


def _has_same_hours(timestamps: Ints, alignment: GridAlignment, calendar: ExchangeCalendar) -> bool:
    """Return whether nearly all intraday bars are within the hours of `calendar`, and most days reach both ends."""
    schedule = calendar.schedule
    is_accepted = alignment.is_in_session & alignment.is_on_grid
    is_auction = np.isin(timestamps, np.concatenate([schedule.opens, schedule.break_starts, schedule.closes]))
    if (is_accepted | is_auction).mean() < 0.98 or not is_accepted.any():
        return False
    slots = alignment.slots[is_accepted]
    sessions = np.searchsorted(schedule.opens, calendar.get_open_times(slots), side="right") - 1
    first = np.flatnonzero(np.diff(sessions, prepend=-1))
    last = np.r_[first[1:], len(slots)] - 1
    days = sessions[first]
    # A close that is also the next open says nothing about the hours.
    follows_closure = schedule.opens[days] - schedule.closes[days - 1] >= HOUR
    precedes_closure = schedule.opens[np.minimum(days + 1, len(schedule.opens) - 1)] - schedule.closes[days] >= HOUR
    reaches_open = calendar.get_open_times(slots[first]) - schedule.opens[days] <= _EDGE_TOLERANCE
    reaches_close = schedule.closes[days] - calendar.get_close_times(slots[last]) <= _EDGE_TOLERANCE
    return all(
        len(reaches) and reaches.mean() >= 0.5
        for reaches in (reaches_open[follows_closure], reaches_close[precedes_closure])
    )


@cache
def _create_calendar(
    calendar: str | CustomCalendar, day_range: tuple[int, int], interval: int, grid: str
) -> ExchangeCalendar:
    return ExchangeCalendar(load_schedule(calendar, *day_range), interval, is_clock_grid=grid == "clock")
