"""The arguments and notes of the evaluation steps."""

from typing import Annotated

from pydantic import Field

from purgeline.assets.steps.training.step_records import ModelArguments, ModelFoldArguments
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.step_records import BlockArguments, BlockNotes, ManifestNotes


class ScoringArguments(ModelArguments):
    """The arguments of a block of metrics or path losses."""

    role: Role


class SignificanceArguments(BlockArguments):
    models: list[str]


class BacktestArguments(BlockArguments):
    """`source` names the model whose forecasts are traded."""

    source: str


class ControlArguments(ModelFoldArguments):
    control: str


class ControlNotes(BlockNotes):
    """`skip_reason` says why the control has no scores."""

    skip_reason: str | None = None


class ControlsManifestNotes(ManifestNotes):
    """`finalist` names the model that the controls were run on."""

    finalist: str


class HoldoutArguments(BlockArguments):
    """`caveats` has an entry for each model that the holdout is open for: its caveat, by fold number."""

    split_plan: Annotated[SplitPlan, Field(alias="geometry")]
    caveats: dict[str, dict[int, str | None]]


class HoldoutManifestNotes(ManifestNotes):
    """`open_models` lists the models that the holdout is open for."""

    open_models: Annotated[str, Field(alias="open for")]
