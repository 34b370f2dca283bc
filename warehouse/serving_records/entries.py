"""The stored records of a model version, a promotion decision and a forecast batch."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.store.records import FrozenRecord


class _BaseServingEntry(FrozenRecord):
    format: Literal[1] = 1
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


class FeatureDescription(FrozenRecord):
    """A feature's definition, unit and lookback in bars, as of the version that uses it."""

    definition: str
    unit: str
    lookback: int


class ServedVersion(_BaseServingEntry):
    """A fit that is eligible to serve. Its files are in `records/fits/<content>`.

    `signature` is a digest of the settings and code that produced it. It cannot be loaded under another signature.
    """

    kind: Literal["version"] = "version"
    number: int
    model: str
    type: str
    fold: Fold
    content: str
    signature: str
    universe: tuple[str, ...]
    configuration: JsonValue
    features: dict[str, FeatureDescription]
    dagster_run_id: str
    mlflow_run_id: str | None

    @property
    def information_cutoff(self) -> int:
        """The timestamp, in microseconds, from which no outcome was used to fit or select this version."""
        return self.fold.get_span(Role.VALIDATION, Role.STOP)[1]


class PromotionDecision(_BaseServingEntry):
    """A decision to move the serving alias to `version`, or to reject that version."""

    kind: Literal["decision"] = "decision"
    version: int
    action: Literal["promoted", "rejected", "rolled back to"]
    reason: str


PromotionLogEntry = Annotated[ServedVersion | PromotionDecision, Field(discriminator="kind")]


class ForecastBatch(_BaseServingEntry):
    """Forecasts that were issued together. `files` maps each other file in the batch directory to its digest."""

    version: int
    dagster_run_id: str | None
    files: dict[str, str] = Field(default_factory=dict)
