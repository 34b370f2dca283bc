"""The split plan that the lock file pins: folds, and the start and end of each role."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import Instant, Settings
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.timestamps import NEVER, to_microseconds

# The roles that a period can have. Only a row can be purged.
SplitRole = Literal[Role.FIT, Role.STOP, Role.VALIDATION, Role.HOLDOUT, Role.FORWARD]
TRAINING_ROLES = (Role.FIT, Role.STOP)


class RolePeriod(Settings):
    """The origins in [`start`, `end`), of `symbol` if it is set and otherwise of every symbol.

    Only a `forward` period has no `end`.
    """

    role: SplitRole
    start: Instant
    end: Instant | None = None
    symbol: str | None = None

    @property
    def span(self) -> tuple[int, int]:
        return to_microseconds(self.start), to_microseconds(self.end) if self.end else NEVER


class Fold(Settings):
    number: int
    periods: tuple[RolePeriod, ...]

    def get_span(self, *roles: Role) -> tuple[int, int]:
        """Return the first start and the last end of `roles`, in microseconds. The fold must have one of them."""
        span = get_roles_span([self], roles)
        assert span
        return span


class SplitPlan(Settings):
    """The pinned folds and universe of a study.

    `refits` are the folds that score a walk-forward study's holdout, and are fitted only when it is opened. `excluded`
    maps each symbol that `min_coverage` removed from the universe to its training coverage. Forward refits are
    scheduled from `refit_anchor`, the first origin that the bars did not cover at pinning time.
    """

    dataset: str
    split: SplitSettings
    min_coverage: float = 0
    universe: tuple[str, ...]
    excluded: dict[str, float] = Field(default_factory=dict)
    refit_anchor: Instant
    folds: tuple[Fold, ...]
    refits: tuple[Fold, ...] = ()

    def get_span(self, *roles: Role) -> tuple[int, int] | None:
        """Return the first start and the last end of `roles` over all folds, or None if no fold has them."""
        return get_roles_span(self.folds, roles)


def get_roles_span(folds: Iterable[Fold], roles: Iterable[Role]) -> tuple[int, int] | None:
    """Return the first start and the last end of `roles` in `folds`, in microseconds, or None if there are none."""
    spans = [period.span for fold in folds for period in fold.periods if period.role in roles]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None
