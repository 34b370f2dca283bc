"""The arguments of the input steps that lineage reads."""

from typing import Annotated

from pydantic import Field, JsonValue, field_serializer

from purgeline.warehouse.lineage.table_metadata import TableMetadata
from purgeline.warehouse.store.step_records import BlockArguments


class MarketArguments(BlockArguments):
    leader: str


class PinnedArguments(BlockArguments):
    """The arguments that the lock file pins, and that a recomputation must reuse. Only embeddings have them."""

    revision: str | None = None
    precision: str | None = None


class TableMetadataArguments(BlockArguments):
    """`table_metadata` is None for a block that stores it in a file."""

    table_metadata: Annotated[TableMetadata | None, Field(alias="meaning")] = None

    @field_serializer("table_metadata")
    def _serialize_table_metadata(self, metadata: TableMetadata | None) -> JsonValue:
        return metadata.model_dump(mode="json", exclude_defaults=True) if metadata else None
