"""Alignment of timestamps to the calendar grid, and inference of a file's bar interval."""

from dataclasses import dataclass

import numpy as np

from purgeline.warehouse.arrays import Flags, Ints
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.local_time import to_local_times
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.timestamps import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    WEEK,
    format_duration,
    format_timestamp,
    to_microseconds,
)


@dataclass(frozen=True)
class GridAlignment:
    """For each timestamp: its bar's open, its slot, and whether it is in trading hours and on the grid."""

    opens: Ints
    slots: Ints
    is_in_session: Flags
    is_on_grid: Flags


def align_to_grid(timestamps: Ints, calendar: Calendar, convention: str) -> GridAlignment:
    """Align `timestamps` to `calendar`. `convention` says whether they mark a bar's "open" or its "close"."""
    if convention == "close":
        # Round up to a whole second, because some vendors use the last millisecond of a bar as its timestamp.
        timestamps = -(-timestamps // SECOND) * SECOND
    if isinstance(calendar, ExchangeCalendar) and calendar.interval >= DAY:
        return _align_dated_bars(timestamps, calendar, convention)
    if convention == "open":
        slots = calendar.get_slots(timestamps)
        if isinstance(calendar, ExchangeCalendar) and calendar.is_clock_grid:
            # On the clock grid, vendors stamp the bar from 09:30 to 10:00 with either 09:30 or 09:00.
            is_next_slot = timestamps == calendar.get_grid_times(slots + 1)
            is_next_slot &= timestamps >= calendar.get_close_times(slots)
            slots = slots + is_next_slot
            timestamps = np.where(is_next_slot, calendar.get_open_times(slots), timestamps)
        return GridAlignment(
            timestamps,
            slots,
            timestamps < calendar.get_close_times(slots),
            timestamps == calendar.get_open_times(slots),
        )
    slots = calendar.get_slots(timestamps - 1)
    opens = calendar.get_open_times(slots)
    closes = calendar.get_close_times(slots)
    is_on_grid = (timestamps == closes) | (timestamps == opens + calendar.interval)
    return GridAlignment(
        np.where(is_on_grid, opens, timestamps - calendar.interval),
        slots,
        is_on_grid | (timestamps < closes),
        is_on_grid,
    )


def _align_dated_bars(timestamps: Ints, calendar: ExchangeCalendar, convention: str) -> GridAlignment:
    """Assign each daily or weekly bar to a slot by its date.

    A weekly bar is dated on or before its first session, or with the "close" `convention` on or after its last. A
    timestamp that matches no slot is off the grid rather than outside hours, because all dates may be a day early.
    """
    daily_calendar = calendar if calendar.interval == DAY else ExchangeCalendar(calendar.daily_schedule, DAY)
    days, is_on_grid = _find_bar_dates(timestamps, daily_calendar, convention)
    slots = daily_calendar.get_first_slots(days)
    if calendar.interval == DAY:
        is_on_grid &= calendar.get_session_dates(slots) == days
    elif convention == "open":
        opens = daily_calendar.get_open_times(slots + (daily_calendar.get_session_dates(slots) < days))
        slots = calendar.get_slots(opens)
        is_on_grid &= calendar.get_open_times(slots) == opens
    else:
        is_week_close = timestamps == calendar.get_close_times(calendar.get_slots(timestamps - 1))
        closes = np.where(is_week_close, timestamps, daily_calendar.get_close_times(slots))
        slots = calendar.get_slots(closes - 1)
        is_on_grid &= calendar.get_close_times(slots) == closes
    return GridAlignment(
        np.where(is_on_grid, calendar.get_open_times(slots), timestamps), slots, np.ones_like(is_on_grid), is_on_grid
    )


def _find_bar_dates(timestamps: Ints, calendar: ExchangeCalendar, convention: str) -> tuple[Ints, Flags]:
    """Return the date of each bar, and whether its timestamp identifies one on the daily `calendar`.

    The date is that of a UTC midnight, else of the enclosing session, else the local one. Where sessions last a whole
    day, a timestamp within one belongs to a bar that spans two, so only a midnight or a session's boundary is valid.
    """
    schedule = calendar.schedule
    local_times = to_local_times(timestamps, schedule.zone)
    is_utc_midnight = timestamps % DAY == 0
    if schedule.is_round_the_clock:
        slots = calendar.get_slots(timestamps - (convention == "close"))
        boundaries = calendar.get_close_times(slots) if convention == "close" else calendar.get_open_times(slots)
        is_in_session = timestamps == boundaries
        is_valid = is_in_session | is_utc_midnight | (local_times % DAY == 0)
    else:
        slots = calendar.get_slots(timestamps)
        is_in_session = timestamps <= calendar.get_close_times(slots)
        is_valid = np.ones_like(is_in_session)
    days = np.where(is_in_session, calendar.get_session_dates(slots), local_times // DAY)
    return np.where(is_utc_midnight, timestamps // DAY, days), is_valid


def require_calendar_coverage(file: str, opens: Ints, dataset: Dataset) -> None:
    """Raise DataError if one of `opens` in `file` lies outside the dates whose sessions the calendar knows."""
    if not isinstance(calendar := dataset.trading_calendar, ExchangeCalendar):
        return
    schedule = calendar.daily_schedule
    first_date, last_date = (np.datetime64(day, "D") for day in (int(schedule.dates[0]), schedule.last_day))
    if opens.min() < min(schedule.opens[0], schedule.dates[0] * DAY):
        timestamp = int(opens.min())
        remedy = f"Set `since: {first_date}`"
    elif opens.max() >= max(schedule.closes[-1], (schedule.last_day + 1) * DAY):
        timestamp = int(opens.max())
        remedy = f"Upgrade exchange_calendars, set `until: {last_date + np.timedelta64(1, 'D')}`"
    else:
        return
    raise DataError(
        f"{file} has a bar at {format_timestamp(timestamp)} UTC, but the calendar {dataset.calendar} covers only "
        f"{first_date} to {last_date}. {remedy}, or give the hours as a custom calendar, like "
        f'`calendar: {{timezone: {schedule.zone}, open: "09:30", close: "15:00", days: mon-fri}}`.'
    )


def infer_clock_grid(file: str, timestamps: Ints, interval: int, dataset: Dataset) -> bool:
    """Return whether the bars of `file` at `interval` start on the clock, rather than count from the session's open.

    Raise DataError if they do, and cannot give the bars of `dataset`.
    """
    if interval >= DAY or not isinstance(dataset.trading_calendar, ExchangeCalendar):
        return False
    counts = {}
    for is_clock_grid in (False, True):
        alignment = align_to_grid(timestamps[:100_000], dataset.get_calendar(interval, is_clock_grid), dataset.stamp)
        counts[is_clock_grid] = np.count_nonzero(alignment.is_on_grid & alignment.is_in_session)
    is_declared = dataset.grid == "clock"
    if counts[not is_declared] <= 1.2 * counts[is_declared]:
        return is_declared
    if to_microseconds(dataset.interval) < DAY:
        found, grid = ("count from the session's open", "session") if is_declared else ("start on the clock", "clock")
        raise DataError(f"The {format_duration(interval)} bars of {file} {found}. Set `grid: {grid}`.")
    return not is_declared


def compute_time_steps(timestamps: Ints, symbol_ids: Ints) -> Ints:
    """Return the positive differences between consecutive `timestamps` with equal `symbol_ids`.

    A difference within an hour of a day or a week counts as exactly that, which cancels daylight saving transitions.
    """
    steps = np.diff(timestamps)
    steps = steps[(steps > 0) & (np.diff(symbol_ids) == 0)]
    for length in (DAY, WEEK):
        steps = np.where(np.abs(steps - length) <= HOUR, length, steps)
    return steps


def find_modal_step(steps: Ints) -> tuple[int, int]:
    """Return the most frequent of `steps` and its count. A tie goes to the shorter step."""
    lengths, counts = np.unique(steps[:100_000], return_counts=True)
    return int(lengths[counts.argmax()]), int(counts.max())


def infer_file_interval(file: str, timestamps: Ints, symbol_ids: Ints, dataset: Dataset) -> int:
    """Return the bar interval of `file` in microseconds: that of `dataset`, unless `timestamps` clearly differ.

    Raise DataError if the file's bars cannot be resampled to the dataset's interval.
    """
    declared_interval = to_microseconds(dataset.interval)
    steps = compute_time_steps(timestamps, symbol_ids)[:100_000]
    if dataset.file_interval or not len(steps):
        return to_microseconds(dataset.file_interval or dataset.interval)
    step, count = find_modal_step(steps)
    is_regular = 2 * count >= len(steps)
    # Many symbols on two days, such as a Friday and a Monday, repeat a single step, which is not evidence.
    if (
        step > declared_interval
        and is_regular
        and count >= 4
        and len(np.unique(timestamps[:100_000])) > 4
        and np.mean(steps <= declared_interval) < 0.02
    ):
        raise DataError(
            f"{file} has a bar every {format_duration(step)}, "
            f"which cannot give {format_duration(declared_interval)} bars. "
            f"{_suggest_interval(step)}. "
            f"If they are sparse {format_duration(declared_interval)} bars, set `file_interval:`."
        )
    if (
        step >= declared_interval
        or np.mean(steps % declared_interval == 0) > 0.5
        or np.mean(timestamps % declared_interval == 0) > 2 / 3
    ):
        return declared_interval
    if not is_regular or count < 4:
        # Illiquid symbols have irregular steps.
        common_divisor = int(np.gcd.reduce(steps, initial=declared_interval))
        step = common_divisor if common_divisor % MINUTE == 0 else step
    if declared_interval % step or step % SECOND:
        raise DataError(
            f"{file} has a bar every {format_duration(step)}, "
            f"which does not divide {format_duration(declared_interval)}. "
            f"{_suggest_interval(step)}. If the bars are sparse, declare their interval with `file_interval:`."
        )
    return step


def _suggest_interval(step: int) -> str:
    """Return advice for bars that are `step` microseconds apart. It names only an `interval` that is valid."""
    if step == WEEK:
        return "Set `interval: 1w`"
    if DAY % step or step % SECOND:
        return "An interval must divide a day or be 1w, so check the file's timestamps"
    return f"Set `interval: {format_duration(int(np.lcm(step, MINUTE)))}`"
