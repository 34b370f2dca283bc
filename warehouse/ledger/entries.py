"""Ledger entry types. Each is scoped by symbols and a time span, so renaming a study does not evade it."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import to_datetime


class _FrozenLedgerModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class LedgerScope(_FrozenLedgerModel):
    """The origins of `symbols` in the half-open interval [`start`, `end`)."""

    symbols: tuple[str, ...]
    start: datetime
    end: datetime

    def overlaps(self, other: LedgerScope) -> bool:
        """Return whether `other` shares both a symbol and some time with this scope. Symbol case is ignored."""
        return (
            self.start < other.end
            and other.start < self.end
            and not self._normalized_symbols.isdisjoint(other._normalized_symbols)
        )

    def covers(self, other: LedgerScope) -> bool:
        """Return whether all symbols and the whole time span of `other` lie within this scope."""
        return (
            self.start <= other.start
            and other.end <= self.end
            and self._normalized_symbols >= other._normalized_symbols
        )

    def has_symbol(self, symbol: str) -> bool:
        """Return whether `symbol` is in this scope, in any case."""
        return symbol.upper() in self._normalized_symbols

    @property
    def _normalized_symbols(self) -> set[str]:
        return {symbol.upper() for symbol in self.symbols}


def get_role_scope(split_plan: SplitPlan, *roles: Role) -> LedgerScope | None:
    """Return the scope of `roles` in `split_plan`, or None if no fold has any of them."""
    span = split_plan.get_span(*roles)
    return (
        LedgerScope(symbols=split_plan.universe, start=to_datetime(span[0]), end=to_datetime(span[1])) if span else None
    )


class _BaseLedgerEntry(_FrozenLedgerModel):
    format: Literal[1] = 1
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    study: str
    scope: LedgerScope


class TrialEntry(_BaseLedgerEntry):
    """A record that scores on these rows were about to be shown.

    `models` maps each model's identity to its name at the time.
    """

    kind: Literal["trial"] = "trial"
    role: Literal[Role.VALIDATION, Role.FORWARD]
    models: dict[str, str]


class ResultEntry(_BaseLedgerEntry):
    """A model's headline validation score. Results with the same `contest` (comparison key) can be ranked."""

    kind: Literal["result"] = "result"
    contest: str
    identity: str
    model: str
    configuration: JsonValue
    value: float
    low: float | None
    high: float | None


class PlaceboFailure(_BaseLedgerEntry):
    """A record that a model showed skill on a placebo control. `models` maps its identity to its name."""

    kind: Literal["placebo_failure"] = "placebo_failure"
    contest: str
    models: dict[str, str]
    evidence: str


class HoldoutAccess(_BaseLedgerEntry):
    """A record that a holdout was opened for `model`.

    `models` maps the identity of that model, and of each baseline scored with it, to its name.
    """

    kind: Literal["opening"] = "opening"
    who: str
    reason: str
    bars: str = Field(description="A digest of the bars that were scored")
    model: str
    models: dict[str, str]
    configuration: JsonValue
    upgrade: bool = Field(False, description="Repeats an access for a newer Purgeline; not counted as a read")


class LossEntry(_BaseLedgerEntry):
    """A record that the loss of the file `path` was accepted. A scope without symbols stands for all symbols.

    `lost_access_count` is the number of holdout accesses that the lock had counted, and whose entries are lost.
    """

    kind: Literal["loss"] = "loss"
    study: str = ""
    who: str
    reason: str
    path: str
    lost_access_count: int = 0

    def affects(self, scope: LedgerScope) -> bool:
        """Return whether the lost file may have had entries on rows of `scope`."""
        return self.scope.overlaps(scope) if self.scope.symbols else scope.start < self.scope.end


LedgerEntry = Annotated[
    TrialEntry | ResultEntry | PlaceboFailure | HoldoutAccess | LossEntry, Field(discriminator="kind")
]
