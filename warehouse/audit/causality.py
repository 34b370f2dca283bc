"""The look-ahead audit: a stored input must be reproducible from its declared lookback, whatever follows it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, Ints, to_epoch_microseconds
from purgeline.warehouse.audit.perturbations import InputPerturbations
from purgeline.warehouse.audit.probes import select_boundary_probes, select_extreme_probes, select_time_of_day_probes
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.timestamps import format_timestamp

# Cumulative sums with different starts differ by rounding. The tolerances are fractions of a column's standard
# deviation and of the stored value.
_STD_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 1e-6
# A constant or tiny block has no variance. Built-in inputs are of order 1; an untrusted column may have any unit.
_ABSOLUTE_TOLERANCE = 1e-6
_UNTRUSTED_ABSOLUTE_TOLERANCE = 1e-10
_LOOKBACK_PROBE_COUNT = 3


@dataclass(frozen=True)
class AuditedColumns:
    """The columns to audit, with their `lookbacks` in bars.

    `compute` returns the named columns at the provided indices of a bar series. `untrusted_columns` get many more
    probes.
    """

    compute: Callable[[BarSeries, Ints, Sequence[str]], Mapping[str, Floats]]
    lookbacks: Mapping[str, int]
    untrusted_columns: Collection[str] = ()


class CausalityAudit:
    """The audit of one symbol's rows in one block. `leaks` maps each failing column to an error message."""

    def __init__(self, inputs: AuditedColumns, stored: pl.DataFrame, perturbations: InputPerturbations) -> None:
        self.inputs = inputs
        self.perturbations = perturbations
        self.symbol = stored[0, "symbol"]
        self.names = list(inputs.lookbacks)
        self.origins = to_epoch_microseconds(stored["origin"])
        self.slots = perturbations.calendar.get_slots(self.origins - 1)
        self.stored = {name: stored[name].to_numpy() for name in self.names}
        self.standard_deviations = stored.select(pl.col(self.names).cast(pl.Float64).std().fill_null(0)).row(
            0, named=True
        )
        self.leaks: dict[str, str] = {}
        self.probe_count = 0

    def run(self, stride: int, seed: int, probe_time_of_day: bool) -> None:
        """Probe origins chosen with `seed`, and record failures in `leaks`. `stride` is the origin spacing in slots.

        `probe_time_of_day` adds a probe for each hour of the day, and verifies the lookback of every column and not
        only of the untrusted ones.
        """
        rng = np.random.default_rng(seed)
        calendar = self.perturbations.calendar
        boundary_rows = select_boundary_probes(self.slots, stride, calendar, rng)
        for row_index in boundary_rows:
            self._probe_row(row_index, self.names, rng if row_index % 2 else None)
        if probe_time_of_day:
            for row_index in select_time_of_day_probes(self.slots, calendar, rng, thorough=False):
                self._probe_row(row_index, self.names, None)
        untrusted_columns = list(self.inputs.untrusted_columns)
        if untrusted_columns and probe_time_of_day:
            for row_index in select_time_of_day_probes(self.slots, calendar, rng, thorough=True):
                self._probe_row(row_index, untrusted_columns, rng if row_index % 4 == 0 else None)
        for name in untrusted_columns:
            for row_index in select_extreme_probes(self.stored[name]):
                self._probe_row(row_index, [name], None)
        names_by_lookback = defaultdict(list)
        for name in self.names if probe_time_of_day else untrusted_columns:
            names_by_lookback[self.inputs.lookbacks[name]].append(name)
        for lookback, names in names_by_lookback.items():
            random_rows = rng.integers(len(self.slots), size=_LOOKBACK_PROBE_COUNT)
            for row_index in [*random_rows, *(boundary_rows if set(names) & set(untrusted_columns) else ())]:
                for name in self._find_mismatched_columns(
                    self.perturbations.truncate_to_lookback(self.slots[row_index], lookback), row_index, names
                ):
                    self._record_leak(name, row_index, exceeds_lookback=True)

    def _probe_row(self, row_index: int, names: Sequence[str], perturbation_rng: np.random.Generator | None) -> None:
        """Recompute `names` at `row_index` without later bars and, given `perturbation_rng`, with random ones."""
        slot = self.slots[row_index]
        perturbations = self.perturbations
        self.probe_count += 1
        if mismatched := self._find_mismatched_columns(
            perturbations.truncate_to_lookback(slot, perturbations.warm_up), row_index, names
        ):
            # If the block's full history reproduces the value, the cause is a short lookback and not look-ahead.
            full_history = perturbations.truncate_to_lookback(slot, slot - perturbations.first_slot + 1)
            still_mismatched = self._find_mismatched_columns(full_history, row_index, mismatched)
            for name in mismatched:
                self._record_leak(name, row_index, exceeds_lookback=name not in still_mismatched)
        if perturbation_rng:
            for name in self._find_mismatched_columns(
                perturbations.randomize_future(slot, perturbation_rng), row_index, names
            ):
                self._record_leak(name, row_index, exceeds_lookback=False)

    def _find_mismatched_columns(self, bar_series: BarSeries, row_index: int, names: Sequence[str]) -> list[str]:
        names = [name for name in names if name not in self.leaks]
        values = self.inputs.compute(bar_series, np.array([self.slots[row_index] - bar_series.slots.start]), names)
        return [
            name
            for name in names
            if not self._is_within_tolerance(name, float(values[name][0]), float(self.stored[name][row_index]))
        ]

    def _is_within_tolerance(self, name: str, value: float, stored: float) -> bool:
        if not (np.isfinite(value) and np.isfinite(stored)):
            return bool(np.isfinite(value) == np.isfinite(stored))
        absolute_tolerance = (
            _UNTRUSTED_ABSOLUTE_TOLERANCE if name in self.inputs.untrusted_columns else _ABSOLUTE_TOLERANCE
        )
        return bool(
            abs(value - stored)
            <= absolute_tolerance + _STD_TOLERANCE * self.standard_deviations[name] + _RELATIVE_TOLERANCE * abs(stored)
        )

    def _record_leak(self, name: str, row_index: int, exceeds_lookback: bool) -> None:
        location = f"{self.symbol} at origin {format_timestamp(self.origins[row_index])}"
        if exceeds_lookback:
            error = f"looks back further than it declared: its value for {location} needs earlier bars"
            self.leaks[name] = f"{name} {error}. Raise its lookback; an exponential mean needs about ten spans."
        else:
            error = f"reads the future: its value for {location} changes when later data is removed or perturbed"
            self.leaks[name] = f"{name} {error}."
