"""Split schemes: computation of dated folds from a study's `split:` and the time range of its bars."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

import numpy as np

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import InsufficientHistoryError
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.splits.split_plan import Fold, RolePeriod, SplitRole
from purgeline.warehouse.timestamps import (
    DAY,
    format_timestamp,
    get_month_index,
    get_month_start,
    to_datetime,
    to_microseconds,
)

_DEFAULT_FOLD_COUNT = 5
_MONTHS_PER_PERIOD = {"month": 1, "quarter": 3, "year": 12}
_FIRST_MONDAY = 4 * DAY


@dataclass(frozen=True)
class FoldLayout:
    """The validation folds, the holdout refit folds, and the first forward origin in microseconds."""

    folds: tuple[Fold, ...]
    refits: tuple[Fold, ...]
    forward_start: int


class FoldBuilder:
    """A builder of the folds of `split`. All times are origins in microseconds, and fractions count calendar slots.

    `bar_extents` maps each symbol to the open times of its first and last bar.
    """

    def __init__(self, split: SplitSettings, calendar: Calendar, bar_extents: Mapping[str, tuple[int, int]]) -> None:
        self.split = split
        self.calendar = calendar
        self.extents = {
            symbol: (self._get_slot_close(first, 0), self._get_slot_close(last, 1))
            for symbol, (first, last) in bar_extents.items()
        }
        self.first_origin = min(first for first, _ in self.extents.values())
        self.forward_start = max(end for _, end in self.extents.values())
        self.holdout_start = self._resolve_start(
            split.holdout, self.forward_start, (self.first_origin, self.forward_start)
        )

    def build_layout(self) -> FoldLayout:
        """Return the folds. Raise `InsufficientHistoryError` if any role would be empty."""
        split = self.split
        holdout_periods = (
            [self._build_period(Role.HOLDOUT, self.holdout_start, self.forward_start)] if split.holdout else []
        )
        if split.scheme == "per-symbol":
            periods = [period for symbol in self.extents for period in self._build_symbol_periods(symbol)]
            return FoldLayout((Fold(number=0, periods=(*periods, *holdout_periods)),), (), self.forward_start)
        validation_start = self._resolve_start(
            split.validation_start, self.holdout_start, (self.first_origin, self.forward_start)
        )
        self._build_period(Role.VALIDATION, validation_start, self.holdout_start)
        trailing_periods = list(holdout_periods)
        if split.scheme != "unpurged":
            trailing_periods.append(RolePeriod(role=Role.FORWARD, start=to_datetime(self.forward_start)))
        is_walk_forward = split.scheme == "walk-forward"
        boundaries = (
            self._compute_fold_boundaries(validation_start, self.holdout_start, split.folds or _DEFAULT_FOLD_COUNT)
            if is_walk_forward
            else [validation_start, self.holdout_start]
        )
        fold_periods = [
            self._build_fold_periods(self.first_origin, Role.VALIDATION, *span) for span in pairwise(boundaries)
        ]
        fold_periods[-1] += trailing_periods
        refits = []
        if is_walk_forward and holdout_periods:
            refit_count = round(
                len(fold_periods)
                * self._count_slots(self.holdout_start, self.forward_start)
                / self._count_slots(validation_start, self.holdout_start)
            )
            refits = [
                self._build_fold_periods(self.first_origin, Role.HOLDOUT, *span)
                for span in pairwise(
                    self._compute_fold_boundaries(self.holdout_start, self.forward_start, max(1, refit_count))
                )
            ]
        folds = [Fold(number=number, periods=tuple(periods)) for number, periods in enumerate([*fold_periods, *refits])]
        return FoldLayout(tuple(folds[: len(fold_periods)]), tuple(folds[len(fold_periods) :]), self.forward_start)

    def _build_symbol_periods(self, symbol: str) -> list[RolePeriod]:
        """Split the history of `symbol` by fractions. All symbols share one holdout start, which keeps it sealed."""
        first, end = self.extents[symbol]
        last = min(end, self.holdout_start)
        if first >= last:
            return []
        periods = self._build_fold_periods(
            first, Role.VALIDATION, self._resolve_start(self.split.validation_start, last, (first, end)), last
        )
        return [period.model_copy(update={"symbol": symbol}) for period in periods]

    def _build_fold_periods(self, first: int, role: SplitRole, start: int, end: int) -> list[RolePeriod]:
        """Return the training periods from `first` to `start`, and a `role` period from `start` to `end`."""
        first = max(first, start - to_microseconds(self.split.window)) if self.split.window else first
        stop_start = self._resolve_start(self.split.stop, start, (first, start))
        return [
            self._build_period(Role.FIT, first, stop_start),
            self._build_period(Role.STOP, stop_start, start),
            self._build_period(role, start, end),
        ]

    def _build_period(self, role: SplitRole, start: int, end: int) -> RolePeriod:
        if start >= end:
            raise InsufficientHistoryError(
                f"Too little history: the split leaves no time for `{role}`, as the origins run from "
                f"{format_timestamp(self.first_origin)} to {format_timestamp(self.forward_start)}. "
                "Add history, or change the study's `split:`."
            )
        return RolePeriod(role=role, start=to_datetime(start), end=to_datetime(end))

    def _compute_fold_boundaries(self, start: int, end: int, fold_count: int) -> list[int]:
        """Divide [`start`, `end`) into `fold_count` equal parts, or into calendar periods if `split.period` is set.

        A remainder of less than half a period at either end is merged with its neighbour.
        """
        if not (period := self.split.period):
            return [
                start,
                *(
                    self._shift_origin(start, self._count_slots(start, end) * index // fold_count)
                    for index in range(1, fold_count)
                ),
                end,
            ]
        if period == "week":
            boundaries = list(range(_FIRST_MONDAY + (start - _FIRST_MONDAY) // (7 * DAY) * 7 * DAY, end, 7 * DAY))
            period_length = 7 * DAY
        else:
            months = range(get_month_index(start), get_month_index(end) + 1)
            boundaries = [get_month_start(month) for month in months if month % _MONTHS_PER_PERIOD[period] == 0]
            period_length = 30 * _MONTHS_PER_PERIOD[period] * DAY
        return [
            start,
            *(
                boundary
                for boundary in boundaries
                if start + period_length // 2 <= boundary <= end - period_length // 2
            ),
            end,
        ]

    def _resolve_start(self, boundary: float | datetime, end: int, total_span: tuple[int, int]) -> int:
        """Return the start of a role that ends at `end`. `boundary` is a date, or a fraction of `total_span`."""
        if isinstance(boundary, datetime):
            return to_microseconds(boundary)
        return self._shift_origin(end, -round(boundary * self._count_slots(*total_span))) if boundary else end

    def _count_slots(self, start: int, end: int) -> int:
        return int(np.diff(self.calendar.get_slots(np.array([start, end]) - 1))[0])

    def _shift_origin(self, origin: int, slot_count: int) -> int:
        return self._get_slot_close(origin - 1, slot_count)

    def _get_slot_close(self, timestamp: int, slot_offset: int) -> int:
        return int(self.calendar.get_close_times(self.calendar.get_slots(np.array([timestamp])) + slot_offset)[0])
