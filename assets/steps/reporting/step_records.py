"""The arguments of the report step."""

from typing import Annotated

from pydantic import Field

from purgeline.assets.steps.inputs.step_records import EmbeddingsManifestNotes
from purgeline.warehouse.report.report_inputs import DataQualitySummary, LedgerSummary
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.step_records import BlockArguments


class ReportArguments(BlockArguments):
    """What a report shows besides its input blocks.

    `fit_failures` has the failure reason by model name, and `probable_leaks` the evidence.
    """

    split_plan: Annotated[SplitPlan, Field(alias="geometry")]
    split_counts: Annotated[dict[str, int], Field(alias="counts")]
    embedding_notes: Annotated[EmbeddingsManifestNotes | None, Field(alias="store")]
    ledger_summary: Annotated[LedgerSummary, Field(alias="standing")]
    checks: DataQualitySummary
    fit_failures: Annotated[dict[str, str], Field(alias="failed")]
    probable_leaks: dict[str, str] = Field(default_factory=dict)
    skipped_controls: tuple[str, ...] = ()
