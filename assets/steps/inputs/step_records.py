"""The arguments and notes of the input steps. Those that lineage reads are in `warehouse.lineage.step_records`."""

from datetime import date
from operator import not_
from typing import Annotated

from pydantic import Field, JsonValue

from purgeline.warehouse.store.step_records import BlockArguments, BlockNotes, ManifestNotes


class OriginArguments(BlockArguments):
    """`prior_factors` has each symbol's cumulative price and volume adjustment factors before the block's warm-up."""

    prior_factors: Annotated[dict[str, tuple[float, float]], Field(alias="carried")]


class ColumnsManifestNotes(ManifestNotes):
    """`columns` has the description of each column, by name."""

    columns: dict[str, str] = Field(default_factory=dict)


class LabelsNotes(BlockNotes):
    """`last_end` is the block's latest `ends_at`, in microseconds since the epoch."""

    last_end: Annotated[int, Field(alias="known by")]


class LabelsManifestNotes(ManifestNotes):
    """`label_metadata` has the result of `Label.get_metadata`, by label name."""

    label_metadata: Annotated[dict[str, JsonValue], Field(alias="meaning")]


class PretrainingNotes(BlockNotes, ManifestNotes):
    """`pretrained_until` is the last date of any pretraining data, or None if no pretrained weights were used."""

    pretrained_until: Annotated[date | None, Field(alias="pretrained until", exclude_if=not_)] = None


class EmbeddingsNotes(PretrainingNotes):
    tokens_per_origin: Annotated[int, Field(alias="tokens per origin")]
    width: int
    precision: str


class EmbeddingsManifestNotes(EmbeddingsNotes):
    revision: str | None
