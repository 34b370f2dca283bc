"""The arguments and notes of the splits step."""

from operator import not_
from typing import Annotated

from pydantic import Field, JsonValue, field_serializer

from purgeline.warehouse.splits.split_plan import Fold, SplitPlan
from purgeline.warehouse.store.step_records import BlockArguments, ManifestNotes


class SplitsArguments(BlockArguments):
    """`target` names the label that decides whether an origin counts as labelled."""

    folds: tuple[Fold, ...]
    target: str = "return"

    @field_serializer("folds")
    def _serialize_folds(self, folds: tuple[Fold, ...]) -> JsonValue:
        return [fold.model_dump(mode="json", exclude_none=True) for fold in folds]


class CaveatNotes(ManifestNotes):
    """`caveat` is a limitation that applies to every result computed from the asset."""

    caveat: Annotated[str | None, Field(exclude_if=not_)] = None


class SplitsManifestNotes(CaveatNotes):
    split_plan: Annotated[SplitPlan, Field(alias="geometry")]
