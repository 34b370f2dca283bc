"""The base classes of the typed records that steps store as a block's arguments and notes, or a manifest's notes."""

from typing import Self

from pydantic import ConfigDict, JsonValue

from purgeline.warehouse.store.records import Block, BlockPlan, FrozenRecord, Manifest


class StepRecord(FrozenRecord):
    """A typed view of a stored JSON object. A field's stored key is its alias if it has one, and must never change.

    Keys without a field are ignored, so a loop over many blocks can parse a base record with only the fields it needs.
    """

    model_config = ConfigDict(validate_by_name=True)

    def to_dict(self) -> dict[str, JsonValue]:
        """Return the stored form, which omits the fields that were not passed to the constructor."""
        return self.model_dump(mode="json", by_alias=True, include=self.model_fields_set)


class BlockArguments(StepRecord):
    """What a step's `plan` passes to its `build`."""

    @classmethod
    def from_plan(cls, plan: BlockPlan) -> Self:
        return cls.model_validate(plan.arguments)


class BlockNotes(StepRecord):
    """What a step's `build` records about one block. The notes are part of the block's content digest."""

    @classmethod
    def from_block(cls, block: Block) -> Self:
        return cls.model_validate(block.notes)


class ManifestNotes(StepRecord):
    """What a step records about an asset version. Dagster and MLflow show each note under its stored key."""

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls.model_validate(manifest.notes)


class FailureNotes(ManifestNotes):
    """The notes of the empty manifest that represents a failed optional step."""

    failed: str | None = None
