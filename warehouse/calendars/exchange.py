"""The calendar of a market's trading hours, with holidays, half days, lunch breaks and daylight saving time."""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from purgeline.warehouse.arrays import Flags, Ints
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.calendars.local_time import to_local_times
from purgeline.warehouse.calendars.schedule import SessionSchedule, group_sessions_by_week
from purgeline.warehouse.timestamps import DAY, NEVER, WEEK

# Half days are a minority of this many consecutive sessions.
_REGULAR_LENGTH_WINDOW = 21


class ExchangeCalendar(Calendar):
    """Numbers slots through the periods of continuous trading: a session, or each side of its lunch break.

    The last slot of a period is truncated at its close. With `is_clock_grid`, slots count from local midnight, so the
    first is truncated too. At an `interval` of one week, each week is one session. `until` is the timestamp whose
    trading hours give `slots_per_day`.

    Beyond the schedule, slots continue at `interval` so that windows can be padded. No bar is accepted there.
    """

    def __init__(
        self, schedule: SessionSchedule, interval: int, is_clock_grid: bool = False, until: int = NEVER
    ) -> None:
        self.daily_schedule = schedule
        self.schedule = schedule = group_sessions_by_week(schedule) if interval == WEEK else schedule
        self.interval = interval
        self.is_clock_grid = is_clock_grid
        self._until = until

        has_break = (
            (schedule.opens < schedule.break_starts) & (schedule.break_ends < schedule.closes) & (interval < DAY)
        )
        starts = np.concatenate([schedule.opens, schedule.break_ends[has_break]])
        ends = np.concatenate([np.where(has_break, schedule.break_starts, schedule.closes), schedule.closes[has_break]])
        order = np.argsort(starts)
        self._period_starts: Ints = starts[order]
        self._period_ends: Ints = ends[order]
        self._period_grid_starts: Ints = self._period_starts
        if is_clock_grid and interval < DAY:
            self._period_grid_starts = starts[order] - to_local_times(starts[order], schedule.zone) % interval
        self._period_sessions: Ints = np.concatenate([np.arange(len(has_break)), np.flatnonzero(has_break)])[order]
        self._period_slot_counts: Ints = (
            -((self._period_grid_starts - self._period_ends) // interval)
            if interval < DAY
            else np.ones_like(self._period_starts)
        )
        self._period_first_slots: Ints = np.cumsum(self._period_slot_counts) - self._period_slot_counts
        self._session_slot_counts: Ints = np.bincount(self._period_sessions, self._period_slot_counts).astype(np.int64)
        self._session_first_slots: Ints = np.cumsum(self._session_slot_counts) - self._session_slot_counts

    @cached_property
    def sessions_per_week(self) -> int:
        dates = self.schedule.dates
        return -(-int(np.count_nonzero(dates > dates[-1] - 52 * 7 + 3)) // 52)

    @cached_property
    def slots_per_day(self) -> int:
        last = int(_find_floor_indices(self.schedule.opens, np.array([self._until - 1]))[0])
        return int(self._typical_slot_counts[last])

    def get_session_lengths(self, slots: Ints) -> Ints:
        sessions = self._get_sessions(slots)
        return np.maximum(self._typical_slot_counts[sessions], self._session_slot_counts[sessions])

    def get_slots(self, timestamps: Ints) -> Ints:
        period = _find_floor_indices(self._period_starts, timestamps)
        offset = (timestamps - self._period_grid_starts[period]) // self.interval
        capped_offset = np.where(
            period < len(self._period_starts) - 1, np.minimum(offset, self._period_slot_counts[period] - 1), offset
        )
        return self._period_first_slots[period] + capped_offset

    def get_open_times(self, slots: Ints) -> Ints:
        period = _find_floor_indices(self._period_first_slots, slots)
        offset = slots - self._period_first_slots[period]
        return np.where(
            offset == 0, self._period_starts[period], self._period_grid_starts[period] + offset * self.interval
        )

    def get_grid_times(self, slots: Ints) -> Ints:
        period = _find_floor_indices(self._period_first_slots, slots)
        return self._period_grid_starts[period] + (slots - self._period_first_slots[period]) * self.interval

    def get_close_times(self, slots: Ints) -> Ints:
        period = _find_floor_indices(self._period_first_slots, slots)
        is_last = slots == self._period_first_slots[period] + self._period_slot_counts[period] - 1
        return np.where(is_last, self._period_ends[period], self.get_grid_times(slots) + self.interval)

    def get_session_dates(self, slots: Ints) -> Ints:
        return self.schedule.dates[self._get_sessions(slots)]

    def get_session_offsets(self, slots: Ints) -> Ints:
        return slots - self._session_first_slots[self._get_sessions(slots)]

    def is_on_stride(self, slots: Ints, stride: int) -> Flags:
        sessions, remainder = divmod(stride, self.slots_per_day)
        if remainder:
            return np.equal((self.get_session_offsets(slots) + 1) % stride, 0)
        return np.equal(self._count_remaining_slots(slots), 0) & np.equal((self._get_sessions(slots) + 1) % sessions, 0)

    def is_bucket_end(self, slots: Ints, size: int) -> Flags:
        return self.is_on_stride(slots, size) | (
            np.equal(self._count_remaining_slots(slots), 0) & (self.interval < DAY)
        )

    def crosses_session_close(self, slots: Ints, horizon: int) -> Flags:
        is_intraday = horizon < np.minimum(self.get_session_lengths(slots), self.slots_per_day)
        crosses_close = is_intraday & (self._count_remaining_slots(slots) < horizon)
        if self.schedule.is_round_the_clock:
            session_ends = slots + self._count_remaining_slots(slots)
            return crosses_close & (self.get_close_times(session_ends) < self.get_open_times(session_ends + 1))
        return crosses_close

    def get_session_starts(self, slots: range) -> Ints:
        # The slot after the schedule counts as a start, so that the last session has an end.
        starts = np.append(self._session_first_slots, self._session_slot_counts.sum())
        first, last = _find_floor_indices(starts, np.array([slots.start, slots.stop - 1]))
        return starts[first : last + 1]

    def get_first_slots(self, days: Ints) -> Ints:
        """Return the first slot of the last session on or before each of `days` (days since the Unix epoch)."""
        return self._session_first_slots[_find_floor_indices(self.schedule.dates, days)]

    @cached_property
    def _typical_slot_counts(self) -> Ints:
        """The median slot count of the sessions around each, which follows a change of hours but not a half day."""
        padded_counts = np.pad(self._session_slot_counts, _REGULAR_LENGTH_WINDOW // 2, mode="reflect")
        return np.asarray(np.median(sliding_window_view(padded_counts, _REGULAR_LENGTH_WINDOW), axis=1), np.int64)

    def _get_sessions(self, slots: Ints) -> Ints:
        return _find_floor_indices(self._session_first_slots, slots)

    def _count_remaining_slots(self, slots: Ints) -> Ints:
        return self._session_slot_counts[self._get_sessions(slots)] - self.get_session_offsets(slots) - 1


def _find_floor_indices(edges: Ints, values: Ints) -> Ints:
    return np.maximum(np.searchsorted(edges, values, side="right") - 1, 0)
