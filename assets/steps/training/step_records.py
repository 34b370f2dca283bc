"""The arguments and notes of the fit and prediction steps."""

from operator import not_
from typing import Annotated

from pydantic import Field

from purgeline.assets.steps.inputs.step_records import PretrainingNotes
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.splits.step_records import CaveatNotes
from purgeline.warehouse.store.step_records import BlockArguments, BlockNotes


class ModelArguments(BlockArguments):
    """The arguments of any block that belongs to one model."""

    model: str


class ModelFoldArguments(ModelArguments):
    """The arguments of any block that belongs to one model and one fold number."""

    fold: int


class TrainingDataArguments(BlockArguments):
    """`training_digest` identifies the training rows, and `revisions` the pretrained weights, by repository.

    A refit stored by release 0.2.1 has no `training_digest`.
    """

    training_digest: Annotated[str | None, Field(alias="rows")] = None
    revisions: dict[str, str] | None = None


class FitArguments(TrainingDataArguments):
    fold: int


class StoredFitArguments(TrainingDataArguments):
    """The arguments that identify a stored fit. `fold` is a number for a fit, and the whole fold for a refit."""

    fold: int | Fold


class FitNotes(PretrainingNotes):
    """`all_null_features` have no value in any training row."""

    all_null_features: Annotated[list[str], Field(alias="valueless")]


class CaveatArguments(ModelFoldArguments):
    """`caveat` is a limitation that applies to every prediction in the block."""

    caveat: str | None


class PredictionsArguments(CaveatArguments):
    """Origins whose labels overlap one of `sealed_scopes` get no prediction."""

    sealed_scopes: Annotated[list[LedgerScope], Field(alias="sealed")]


class PredictionsNotes(BlockNotes):
    """Whether the block has rows of each scored role."""

    validation: bool = False
    forward: bool = False


class PredictionsManifestNotes(CaveatNotes):
    """`overlapping_studies` lists the studies whose holdout overlaps this study's validation rows."""

    overlapping_studies: Annotated[str | None, Field(alias="reads the holdout of", exclude_if=not_)] = None
