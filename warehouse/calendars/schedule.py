"""Session schedules: the date, open, lunch break and close of every session of a calendar."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from purgeline.warehouse.arrays import Ints
from purgeline.warehouse.calendars.local_time import compute_weekdays, to_utc_timestamps
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN, CustomCalendar
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE

if TYPE_CHECKING:
    import exchange_calendars

# The bounds are fixed, because the library's defaults depend on today's date and daily strides count from the first.
_FIRST_DAY = 0
_LAST_DAY = int(np.datetime64("2045-12-31").astype(np.int64))


@dataclass(frozen=True, eq=False)
class SessionSchedule:
    """The sessions from `first_day` to `last_day`. Dates are days, and times microseconds, since the Unix epoch.

    A session without a lunch break has a `break_starts` before its open. If `is_round_the_clock`, sessions last a
    whole day, so a close that is also the next open does not interrupt trading.
    """

    zone: str
    first_day: int
    last_day: int
    dates: Ints
    opens: Ints
    break_starts: Ints
    break_ends: Ints
    closes: Ints
    is_round_the_clock: bool = False


@cache
def load_schedule(
    calendar: str | CustomCalendar, first_day: int = _FIRST_DAY, last_day: int = _LAST_DAY
) -> SessionSchedule:
    """Return the schedule of `calendar`, for as much of `first_day` to `last_day` as it covers."""
    if calendar == ALWAYS_OPEN:
        calendar = CustomCalendar(timezone="UTC", open="00:00")
    if isinstance(calendar, CustomCalendar):
        return _build_custom_schedule(calendar, first_day, last_day)
    calendar_class = get_exchange_class(calendar)
    first_day, last_day = clip_to_exchange_bounds(calendar_class, first_day, last_day)
    exchange = calendar_class(str(np.datetime64(first_day, "D")), str(np.datetime64(last_day, "D")))
    dates = exchange.schedule.index.to_numpy().astype("datetime64[D]").astype(np.int64)
    opens, break_starts, break_ends, closes = (
        exchange.schedule[name].to_numpy("datetime64[us]").astype(np.int64)
        for name in ("open", "break_start", "break_end", "close")
    )
    return SessionSchedule(str(exchange.tz), first_day, last_day, dates, opens, break_starts, break_ends, closes)


@cache
def get_exchange_class(code: str) -> type[exchange_calendars.ExchangeCalendar]:
    """Return the class of exchange `code`, which has its time zone, hours and bounds."""
    import exchange_calendars

    if calendar_class := list_exchange_classes().get(code):
        return calendar_class
    # Only the class is needed, so request one month that every calendar covers.
    return type(exchange_calendars.get_calendar(code, "2022-02-01", "2022-02-28"))


@cache
def list_exchange_classes() -> dict[str, type[exchange_calendars.ExchangeCalendar]]:
    """Return the class of each exchange by its code, without the cost of building a schedule."""
    import exchange_calendars

    classes = [exchange_calendars.ExchangeCalendar]
    for calendar_class in classes:
        classes += calendar_class.__subclasses__()
    classes_by_name = {calendar_class.name: calendar_class for calendar_class in reversed(classes)}
    codes = exchange_calendars.get_calendar_names(include_aliases=False)
    return {code: classes_by_name[code] for code in codes if code.isalpha() and code in classes_by_name}


def list_session_lengths(code: str) -> list[int]:
    """Return the microseconds from each regular opening time that exchange `code` has had to each closing time."""
    exchange = get_exchange_class(code)
    if isinstance(exchange.open_times, property) or isinstance(exchange.close_times, property):
        exchange = exchange("2022-02-01", "2022-02-28")
    opens, closes = (
        [time.hour * HOUR + time.minute * MINUTE for _, time in times]
        for times in (exchange.open_times, exchange.close_times)
    )
    return [(close - open_time) % DAY for open_time in opens for close in closes]


def clip_to_exchange_bounds(
    calendar_class: type[exchange_calendars.ExchangeCalendar], first_day: int, last_day: int
) -> tuple[int, int]:
    """Return `first_day` and `last_day`, limited to the dates whose holidays `calendar_class` knows."""
    if bound := calendar_class.bound_min():
        first_day = max(first_day, int(np.datetime64(bound.date()).astype(np.int64)))
    if bound := calendar_class.bound_max():
        last_day = min(last_day, int(np.datetime64(bound.date()).astype(np.int64)))
    return first_day, last_day


def group_sessions_by_week(schedule: SessionSchedule) -> SessionSchedule:
    """Return a schedule with one session for each week of `schedule`, dated by its first day of trading.

    A week starts on Monday, or on Sunday if the market regularly trades on Sundays but not on Saturdays.
    """
    day_counts = np.bincount(compute_weekdays(schedule.dates), minlength=7)
    starts_on_sunday = day_counts[6] - day_counts[5] > 52
    weeks = (schedule.dates + (4 if starts_on_sunday else 3)) // 7
    first = np.flatnonzero(np.diff(weeks, prepend=weeks[0] - 1))
    last = np.r_[first[1:], len(weeks)] - 1
    no_breaks = schedule.opens[first] - 1
    return replace(
        schedule,
        dates=schedule.dates[first],
        opens=schedule.opens[first],
        break_starts=no_breaks,
        break_ends=no_breaks,
        closes=schedule.closes[last],
    )


def _build_custom_schedule(calendar: CustomCalendar, first_day: int, last_day: int) -> SessionSchedule:
    """Return the sessions of `calendar`, each dated by its midpoint, so that one from Sunday 17:00 is Monday's."""
    dates = np.arange(first_day, last_day + 1)
    if calendar.holidays:
        exchange = load_schedule(calendar.holidays, first_day, last_day)
        dates = exchange.dates
        first_day = exchange.first_day
        last_day = exchange.last_day
    open_days = dates - (calendar.open_offset + calendar.session_length // 2) // DAY
    is_open = np.isin(compute_weekdays(open_days), calendar.weekdays)
    local_opens = open_days[is_open] * DAY + calendar.open_offset
    opens = to_utc_timestamps(local_opens, calendar.timezone)
    closes = to_utc_timestamps(local_opens + calendar.session_length, calendar.timezone)
    is_round_the_clock = calendar.session_length == DAY
    return SessionSchedule(
        calendar.timezone, first_day, last_day, dates[is_open], opens, opens - 1, opens - 1, closes, is_round_the_clock
    )
