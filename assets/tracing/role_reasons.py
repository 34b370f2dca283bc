"""The role of an origin in each fold, and the reason for it."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from purgeline.assets.tracing.trace_results import RoleAssignment
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.lineage.table_metadata import TableMetadata
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold, RolePeriod, SplitPlan
from purgeline.warehouse.splits.universe import get_history_starts
from purgeline.warehouse.timestamps import format_duration, format_timestamp, to_microseconds

_ROLE_DESCRIPTIONS = {
    Role.FIT: "models learn from it",
    Role.STOP: "it is for early stopping and calibration",
    Role.VALIDATION: "it is forecast and scored",
    Role.HOLDOUT: "it is sealed until `purgeline holdout` opens it for a model",
    Role.FORWARD: "it came after the split was pinned, and is scored once its labels mature",
}


class RoleExplainer:
    """Explains the roles of one origin, given its rows of the labels table.

    `target` and `fit_stride` determine whether the origin is passed to a fit.
    """

    def __init__(
        self,
        split_plan: SplitPlan,
        calendar: Calendar,
        metadata: TableMetadata,
        labels: pl.DataFrame,
        target: str,
        fit_stride: int,
    ) -> None:
        self.split_plan = split_plan
        self.calendar = calendar
        self.target = target
        self.fit_stride = fit_stride
        self.symbol = labels[0, "symbol"]
        self.origin = to_microseconds(labels[0, "origin"])
        self.slot = calendar.get_slots(np.array([self.origin - 1]))
        self.max_horizon = max(labels["horizon"])
        self.filter = next((label.filter for label in metadata.columns if label.name == target), None)
        self.target_values = labels.filter(pl.col("target") == target)["value"]

    def explain_roles(self, folds: Sequence[Fold], splits: pl.DataFrame) -> Iterator[RoleAssignment]:
        """Yield the origin's role in each of `folds`. `splits` holds its stored rows of the splits table."""
        roles = dict(splits.select("fold", "role").rows()) if splits.height else {}
        for fold in folds:
            period = next((candidate for candidate in fold.periods if self._is_in_period(candidate)), None)
            if period and fold.number in roles:
                yield self._explain_role(fold.number, roles[fold.number], period)
            elif period and self.symbol in self.split_plan.split.held_out:
                yield RoleAssignment(
                    fold=fold.number, role="none", why=f"{self.symbol} is under `split.held_out`: never trained on"
                )
            elif self.origin < get_history_starts(self.split_plan).get(self.symbol, self.origin):
                why = "it lies before the history that the split was pinned on; `purgeline repin` adds it"
                yield RoleAssignment(fold=fold.number, role="none", why=why)
            else:
                yield RoleAssignment(fold=fold.number, role="none", why="it lies in none of this fold's periods")

    def _is_in_period(self, period: RolePeriod) -> bool:
        return period.span[0] <= self.origin < period.span[1] and period.symbol in (None, self.symbol)

    def _explain_role(self, fold: int, role: str, period: RolePeriod) -> RoleAssignment:
        if role == Role.PURGED:
            return RoleAssignment(fold=fold, role=role, why=self._explain_purge(period))
        span = f"from {format_timestamp(period.start)}" + (
            f" to {format_timestamp(period.end)}" if period.end else " on"
        )
        description = (role in TRAINING_ROLES and self._explain_drop(role)) or _ROLE_DESCRIPTIONS[Role(role)]
        return RoleAssignment(fold=fold, role=role, why=f"it lies in the {role} period, {span}; {description}")

    def _explain_purge(self, period: RolePeriod) -> str:
        label_end = int(self.calendar.get_close_times(self.slot + self.max_horizon)[0])
        period_end = period.span[1]
        if label_end >= period_end or not (embargo := self.split_plan.split.embargo):
            cause = f"its longest horizon, {self.max_horizon} bars, ends at {format_timestamp(label_end)}"
        else:
            cause = (
                f"the embargo of {format_duration(embargo)} lasts until "
                f"{format_timestamp(self.origin + to_microseconds(embargo))}"
            )
        return f"{cause}, which reaches the end of the {period.role} period at {format_timestamp(period_end)}"

    def _explain_drop(self, role: str) -> str | None:
        known_values = self.target_values.drop_nulls()
        if known_values.is_empty():
            return f"it is dropped from fitting, since its {self.target} is null at every horizon"
        if self.filter and (known_values == 0).all():
            return f"it is dropped from fitting, since its {self.target} fails the filter {self.filter}"
        if role == Role.FIT and not self.calendar.is_on_stride(self.slot, self.fit_stride)[0]:
            return f"it is dropped from fitting, since it is off the fit_stride of {self.fit_stride} bars"
        return None
