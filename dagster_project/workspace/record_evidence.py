"""What the rest of a workspace implies about its lock and logs, for a record that has no replica.

Each piece of evidence is written after the record that it implies, so a killed process leaves none without its record.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

import polars as pl

from purgeline.assets.steps.reporting.step_records import ReportArguments
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.report_inputs import LedgerSummary
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.serving_records.entries import ForecastBatch
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.splits.step_records import SplitsManifestNotes
from purgeline.warehouse.store.integrity import read_block_record
from purgeline.warehouse.store.records import Manifest
from purgeline.warehouse.store.replicas import list_served_studies
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import to_datetime


@dataclass(frozen=True)
class RecordEvidence:
    """Reads the evidence in the workspace at `root` on demand. A damaged file is no evidence."""

    root: Path

    @cached_property
    def validated_studies(self) -> set[str]:
        """The studies that have published predictions, a served fit or an issued forecast."""
        fits = filter(None, map(read_block_record, (self.root / "records" / "fits").glob("*/")))
        return {
            *self.read_manifests("predictions"),
            *(fit.key.partition("/")[0] for fit in fits),
            *(study for study in list_served_studies(self.root) if self.read_batches(study)),
        }

    def read_manifests(self, asset: str) -> dict[str, Manifest]:
        """Return the published manifest of `asset`, by study name."""
        store = BlockStore(self.root)
        studies = [path.parent.name for path in store.root.glob(f"manifests/*/{asset}.json")]
        return {study: manifest for study in studies if (manifest := store.read_manifest(f"{study}/{asset}"))}

    def read_split_plans(self) -> dict[str, SplitPlan]:
        """Return the split plan of each published `splits` asset, by study name."""
        return {
            study: SplitsManifestNotes.from_manifest(manifest).split_plan
            for study, manifest in self.read_manifests("splits").items()
        }

    def read_ledger_summaries(self) -> list[LedgerSummary]:
        """Return what each published report says about the ledger."""
        summaries = []
        for manifest in self.read_manifests("report").values():
            with suppress(ValueError):
                summaries += [ReportArguments.from_plan(block).ledger_summary for block in manifest.blocks]
        return summaries

    def read_batches(self, study: str) -> dict[Path, ForecastBatch]:
        """Return the forecast batches of `study`, by directory, oldest first."""
        archive = ServingArchive(self.root, study)
        batches = {}
        for directory in archive.list_batch_directories():
            with suppress(DataError):
                batches[directory] = archive.read_batch(directory)
        return batches

    def read_last_run_origins(self) -> dict[str, datetime]:
        """Return the last origin that a run has issued a forecast for, by study name.

        A run records its forward rows in the ledger before it issues them. `purgeline forecast` does not.
        """
        origins = {}
        for study in list_served_studies(self.root):
            directories = [directory for directory, batch in self.read_batches(study).items() if batch.dagster_run_id]
            for directory in directories[-1:]:
                with suppress(DataError):
                    rows = pl.read_parquet(ServingArchive(self.root, study).get_forecasts_path(directory), glob=False)
                    origins[study] = to_datetime(int(to_epoch_microseconds(rows["origin"]).max()))
        return origins

    def read_last_version_number(self, study: str) -> int:
        """Return the highest version number of `study` that an issued forecast or a published asset implies."""
        has_served = BlockStore(self.root).get_manifest_path(f"{study}/forecasts").exists()
        return max([int(has_served), *(batch.version for batch in self.read_batches(study).values())])
