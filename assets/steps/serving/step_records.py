"""The arguments and notes of the serving steps."""

from typing import Annotated

from pydantic import Field

from purgeline.assets.steps.training.step_records import ModelArguments, ModelFoldArguments, TrainingDataArguments
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.store.records import CheckResult
from purgeline.warehouse.store.step_records import BlockNotes, ManifestNotes


class RefitArguments(ModelArguments, TrainingDataArguments):
    fold: Fold


class PromotionsArguments(ModelFoldArguments):
    """The block predicts the origins in `span`, except those whose labels overlap one of `sealed_scopes`."""

    span: tuple[int, int]
    sealed_scopes: Annotated[list[LedgerScope], Field(alias="sealed")]


class PromotionsManifestNotes(ManifestNotes):
    """`seal_digest` identifies the holdouts that were sealed when the predictions were made."""

    seal_digest: Annotated[str, Field(alias="sealing")]


class ForecastsNotes(BlockNotes):
    """`fingerprint` is the block's own, so that its content digest changes whenever its inputs do."""

    fingerprint: Annotated[str, Field(alias="seen")]


class MonitoringNotes(BlockNotes):
    """The result of each monitoring check, under the check's name."""

    rolling_skill: CheckResult
    rolling_coverage: CheckResult
    feature_drift: CheckResult
