"""The trading calendar interface, and the continuous (24/7) calendar."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from purgeline.warehouse.arrays import Flags, Ints
from purgeline.warehouse.timestamps import DAY


class Calendar(ABC):
    """Numbers the intervals in which a bar can exist. Consecutive slots are consecutive bars, also across closures.

    `interval` is in microseconds, and timestamps are in microseconds since the Unix epoch.
    """

    interval: int

    @property
    @abstractmethod
    def sessions_per_week(self) -> int:
        """The number of sessions in a week without a holiday."""

    @property
    @abstractmethod
    def slots_per_day(self) -> int:
        """The number of slots in a regular session under the latest trading hours."""

    @abstractmethod
    def get_session_lengths(self, slots: Ints) -> Ints:
        """Return the number of slots in a regular session on the date of each of `slots`. A half day is not regular."""

    @abstractmethod
    def get_slots(self, timestamps: Ints) -> Ints:
        """Return the last slot that opens at or before each of `timestamps`."""

    @abstractmethod
    def get_open_times(self, slots: Ints) -> Ints:
        """Return the open timestamp of each of `slots`."""

    @abstractmethod
    def get_close_times(self, slots: Ints) -> Ints:
        """Return the close timestamp of each of `slots`."""

    @abstractmethod
    def get_session_dates(self, slots: Ints) -> Ints:
        """Return the session date of each of `slots`, in days since the Unix epoch."""

    @abstractmethod
    def get_session_offsets(self, slots: Ints) -> Ints:
        """Return the zero-based index of each of `slots` within its session."""

    @abstractmethod
    def is_on_stride(self, slots: Ints, stride: int) -> Flags:
        """Return whether each of `slots` closes on the `stride` grid, counted from the epoch or the session's open."""

    @abstractmethod
    def is_bucket_end(self, slots: Ints, size: int) -> Flags:
        """Return whether each of `slots` ends a bucket of `size` slots. A session's close ends a partial bucket."""

    @abstractmethod
    def crosses_session_close(self, slots: Ints, horizon: int) -> Flags:
        """Return whether an intraday `horizon` from the close of each of `slots` would cross the session's close."""

    @abstractmethod
    def get_session_starts(self, slots: range) -> Ints:
        """Return the first slot of each session that overlaps `slots`."""

    def get_grid_times(self, slots: Ints) -> Ints:
        """Return where each of `slots` would open if it were not truncated: 09:00 for a clock hour from 09:30."""
        return self.get_open_times(slots)

    def get_first_unfinished_open(self, timestamp: int) -> int:
        """Return the open timestamp of the first slot that has not closed by `timestamp`."""
        slot = self.get_slots(np.array([timestamp]))
        return int(self.get_open_times(slot + (self.get_close_times(slot) <= timestamp))[0])

    def select_stride_slots(self, slots: range, stride: int) -> Ints:
        """Return the subset of `slots` that close on the `stride` grid."""
        all_slots = np.arange(slots.start, slots.stop)
        return all_slots[self.is_on_stride(all_slots, stride)]

    def get_slot_range(self, start: int, end: int) -> range:
        """Return the slots that open in `[start, end)`."""
        first, stop = self.get_slots(np.array([start - 1, end - 1])) + 1
        return range(int(first), int(stop))

    def get_origin_bar_span(self, start: int, end: int) -> tuple[int, int]:
        """Return a range of open timestamps that contains the last bar of every origin in `[start, end)`."""
        return start - self.interval, end - 1

    def get_time_span(self, slots: range) -> tuple[int, int]:
        """Return the half-open range of timestamps in which `slots` open."""
        start, end = self.get_open_times(np.array([slots.start, slots.stop]))
        return int(start), int(end)


@dataclass(frozen=True)
class ContinuousCalendar(Calendar):
    """The 24/7 calendar. A session is a UTC day, and horizons may cross its end."""

    interval: int

    @property
    def sessions_per_week(self) -> int:
        return 7

    @property
    def slots_per_day(self) -> int:
        return DAY // self.interval

    def get_session_lengths(self, slots: Ints) -> Ints:
        return np.full_like(slots, self.slots_per_day)

    def get_slots(self, timestamps: Ints) -> Ints:
        return timestamps // self.interval

    def get_open_times(self, slots: Ints) -> Ints:
        return slots * self.interval

    def get_close_times(self, slots: Ints) -> Ints:
        return (slots + 1) * self.interval

    def get_session_dates(self, slots: Ints) -> Ints:
        return slots // self.slots_per_day

    def get_session_offsets(self, slots: Ints) -> Ints:
        return slots % self.slots_per_day

    def is_on_stride(self, slots: Ints, stride: int) -> Flags:
        return np.equal((slots + 1) % stride, 0)

    def select_stride_slots(self, slots: range, stride: int) -> Ints:
        return np.arange(slots.start + (-1 - slots.start) % stride, slots.stop, stride)

    def is_bucket_end(self, slots: Ints, size: int) -> Flags:
        return self.is_on_stride(slots, size)

    def crosses_session_close(self, slots: Ints, horizon: int) -> Flags:
        return np.zeros(len(slots), dtype=np.bool_)

    def get_session_starts(self, slots: range) -> Ints:
        return np.arange(slots.start - slots.start % self.slots_per_day, slots.stop, self.slots_per_day)
