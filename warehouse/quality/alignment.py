"""Detection of timestamps that contradict the declared time zone or open/close convention.

An offset of one bar causes look-ahead bias in everything downstream. Evidence from several days raises an error;
evidence from fewer only warns.
"""

from dataclasses import dataclass

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE, format_duration

_BIN_WIDTH = 30 * MINUTE
# A longer pause is a closure. A shorter one is a lunch break or daily maintenance.
_MAX_PAUSE = 3 * HOUR


@dataclass(frozen=True)
class TimestampMisalignment:
    """Evidence of shifted timestamps. `shift` is how much later the bars appear to open, in microseconds."""

    evidence: str
    shift: int
    is_certain: bool

    def format_message(self, file: str, interval: int, convention: str) -> str:
        """Return the evidence for `file`, and the setting to change given its `interval` and declared `convention`."""
        if self.shift == (interval if convention == "open" else -interval):
            other_convention = "close" if convention == "open" else "open"
            remedy = f"The timestamps appear to mark each bar's {other_convention}: set `stamp: {other_convention}`"
        else:
            direction = "late" if self.shift > 0 else "early"
            offset = format_duration(abs(self.shift))
            remedy = f"The timestamps appear {offset} {direction}: check `timezone:`, `stamp:` and `calendar:`"
        return f"In {file}, {self.evidence}. {remedy}. If the timestamps are correct, set `check_stamps: false`."


def detect_exchange_misalignment(
    opens: Ints, symbol_ids: Ints, volume: Floats, calendar: Calendar, daily_calendar: Calendar
) -> TimestampMisalignment | None:
    """Return evidence that `opens` are shifted against the exchange's hours, or None.

    The arrays hold all rows, in trading hours or not, sorted by symbol and time. `daily_calendar` is `calendar` at an
    interval of one day.
    """
    if (break_shift := _find_lunch_break_shift(opens, calendar)) is not None:
        evidence = "the bars miss both ends of the lunch break by one bar"
        return TimestampMisalignment(evidence, break_shift, is_certain=True) if break_shift else None
    session = _find_nearest_sessions(opens, daily_calendar)
    time_since_open = opens - daily_calendar.get_open_times(session)
    day_ids = np.cumsum((np.diff(symbol_ids, prepend=-1) != 0) | (np.diff(session, prepend=-1) != 0)) - 1
    session_length = int(np.median(daily_calendar.get_close_times(session) - daily_calendar.get_open_times(session)))
    if session_length == DAY:
        # Volume need not peak at an open that no closure precedes.
        return _detect_shifted_sessions(opens, symbol_ids, calendar, daily_calendar)
    return (
        _detect_shifted_sessions(opens, symbol_ids, calendar, daily_calendar)
        or _detect_volume_outside_hours(
            time_since_open, volume, session_length, int(day_ids[-1]) + 1, calendar.interval
        )
        or _detect_shifted_opening_peak(time_since_open, day_ids, volume, calendar.interval)
    )


def detect_continuous_misalignment(opens: Ints, volume: Floats, interval: int) -> TimestampMisalignment | None:
    """Return evidence that `opens` are shifted on a 24/7 market, or None.

    There is no session open to compare with, but files usually hold whole days, and `volume` peaks on the hour.
    """
    if interval < DAY and opens[-1] - opens[0] >= DAY - interval:
        for shift in (interval, -interval):
            if (opens.min() - shift) % DAY == 0 == (opens.max() + interval - shift) % DAY and 2 * interval < DAY:
                return TimestampMisalignment(
                    "the first and the last bar each miss midnight by one bar", shift, is_certain=False
                )
    if interval == MINUTE and len(opens) >= 14 * DAY // MINUTE:
        minute = opens // MINUTE % 60
        mean_log_volume = np.bincount(minute, np.log1p(volume), 60) / np.maximum(np.bincount(minute, minlength=60), 1)
        increase = mean_log_volume - np.roll(mean_log_volume, 1)
        if (peak := int(increase.argmax())) in (1, 59) and increase[peak] > 0.15:
            shift = MINUTE if peak == 1 else -MINUTE
            return TimestampMisalignment(
                f"volume jumps at minute {peak} of the hour, not on the hour", shift, is_certain=False
            )
    return None


def _find_nearest_sessions(timestamps: Ints, daily_calendar: Calendar) -> Ints:
    previous_session = daily_calendar.get_slots(timestamps)
    return previous_session + (
        daily_calendar.get_open_times(previous_session + 1) - timestamps
        < timestamps - daily_calendar.get_close_times(previous_session)
    )


def _find_lunch_break_shift(opens: Ints, calendar: Calendar) -> int | None:
    """Return how much later than the lunch break `opens` pause, if most days agree on 0 or one bar, else None.

    Unlike the session's open and close, both ends of the break together are not blurred by auction rows.
    """
    interval = calendar.interval
    pauses = np.flatnonzero((np.diff(opens) > interval) & (np.diff(opens) <= _MAX_PAUSE + interval))
    slots = calendar.get_slots((opens[pauses] + interval + opens[pauses + 1]) // 2)
    last_opens = calendar.get_open_times(slots)
    next_opens = calendar.get_open_times(slots + 1)
    is_break = (next_opens - last_opens > interval) & (next_opens - last_opens <= _MAX_PAUSE + interval)
    is_break &= calendar.get_session_offsets(slots + 1) > 0
    for shift in (0, interval, -interval):
        matches = is_break & (opens[pauses] == last_opens + shift) & (opens[pauses + 1] == next_opens + shift)
        if matches.sum() >= max(2, 0.8 * is_break.sum()):
            return shift
    return None


def _detect_shifted_sessions(
    opens: Ints, symbol_ids: Ints, calendar: Calendar, daily_calendar: Calendar
) -> TimestampMisalignment | None:
    """Detect runs of bars that are exactly as long as the time between two closures but do not start at its open.

    That time is a session, or a week of them on a market that trades overnight.
    """
    breaks = np.flatnonzero((np.diff(symbol_ids) != 0) | (np.diff(opens) > _MAX_PAUSE + calendar.interval)) + 1
    first = opens[np.r_[0, breaks]]
    last = opens[np.r_[breaks - 1, -1]]
    middle_sessions = _find_nearest_sessions((first + last) // 2, daily_calendar)
    sessions = np.arange(middle_sessions.min() - 7, middle_sessions.max() + 8)
    pauses = daily_calendar.get_open_times(sessions) - daily_calendar.get_close_times(sessions - 1)
    run_starts = np.r_[sessions[0], sessions[pauses > _MAX_PAUSE], sessions[-1]]
    runs = np.searchsorted(run_starts, middle_sessions, side="right")
    start = daily_calendar.get_open_times(run_starts[runs - 1])
    end = daily_calendar.get_close_times(run_starts[runs] - 1)
    last_open = calendar.get_open_times(calendar.get_slots(end - 1))
    # On the clock grid, a shifted first bar may be stamped as if it were not truncated.
    start = np.where(last - first == last_open - start, start, calendar.get_grid_times(calendar.get_slots(start)))
    length = last_open - start
    shifts = (first - start)[(last - first == length) & (first != start) & (length > 0)]
    # An illiquid symbol has such days by chance, but not with a consistent shift.
    unique_shifts, counts = np.unique(shifts, return_counts=True)
    if not len(shifts) or counts.max() < 0.2 * len(first):
        return None
    unit, period = ("weeks", "trading week") if np.median(length) > DAY else ("days", "session")
    evidence = f"{len(shifts):,} of {len(first):,} {unit} are as long as a {period} but do not start at its open"
    return TimestampMisalignment(
        evidence, int(unique_shifts[counts.argmax()]), is_certain=bool(counts.max() >= min(2, len(first)))
    )


def _detect_volume_outside_hours(
    time_since_open: Ints, volume: Floats, session_length: int, day_count: int, interval: int
) -> TimestampMisalignment | None:
    """Detect that nearly all volume falls in a shifted window of `session_length`, including the closing auction."""
    bin_count = DAY // _BIN_WIDTH
    profile = np.bincount(time_since_open // _BIN_WIDTH % bin_count, volume, bin_count)
    if interval > HOUR or not profile.sum() or session_length > DAY // 2:
        return None
    volume_share = (
        np.array([np.roll(profile, -offset)[: session_length // _BIN_WIDTH + 1].sum() for offset in range(bin_count)])
        / profile.sum()
    )
    best_bin = bin_count - 1 - int(volume_share[::-1].argmax())
    is_open_inactive = profile[0] < 0.1 * profile[best_bin]
    if volume_share[best_bin] < 0.85 or volume_share[best_bin] - volume_share[0] < (0.04 if is_open_inactive else 0.12):
        return None
    evidence = f"{1 - volume_share[0]:.0%} of the volume lies outside trading hours"
    return TimestampMisalignment(
        evidence, ((best_bin + bin_count // 2) % bin_count - bin_count // 2) * _BIN_WIDTH, is_certain=day_count >= 5
    )


def _detect_shifted_opening_peak(
    time_since_open: Ints, day_ids: Ints, volume: Floats, interval: int
) -> TimestampMisalignment | None:
    """Detect an opening volume peak that is one bar off. A session's first bar trades more than the adjacent ones."""
    if interval > 30 * MINUTE:
        return None
    before, first, after = (
        np.bincount(day_ids, volume * (time_since_open == offset * interval), day_ids[-1] + 1) for offset in (-1, 0, 1)
    )
    day_count = int(np.count_nonzero(before + first + after))
    aligned_day_count = int(np.sum(first > np.maximum(before, after)))
    # Without pre-market trading, a peak in the second bar only indicates a delayed opening auction.
    is_late = (after > 2 * np.maximum(before, first)) & ((before > 0) | (first == 0))
    for shift, peaks in ((interval, is_late), (-interval, before > 1.25 * np.maximum(first, after))):
        if peaks.sum() > max(day_count / 2, 4 * aligned_day_count):
            side = "after" if shift > 0 else "before"
            evidence = f"volume peaks one bar {side} the open on {peaks.sum():,} of {day_count:,} days"
            return TimestampMisalignment(evidence, shift, is_certain=day_count >= 5)
    return None
