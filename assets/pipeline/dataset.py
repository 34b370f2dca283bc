"""Construction of a dataset's steps and their dependencies."""

from collections.abc import Mapping
from dataclasses import dataclass

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.step import Step
from purgeline.assets.steps.dataset.as_of_tables import AsOfTableStep
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.dataset.coverage import CoverageStep
from purgeline.assets.steps.dataset.files import FilesStep
from purgeline.assets.steps.dataset.reference_tables import ActionsStep, InstrumentsStep
from purgeline.warehouse.as_of.registry import resolve_as_of_tables
from purgeline.warehouse.ingest.settings import Dataset


@dataclass(frozen=True)
class DatasetSteps:
    bars: BarsStep
    coverage: CoverageStep
    as_of_tables: Mapping[str, AsOfTableStep]
    instruments: InstrumentsStep | None

    @property
    def all_steps(self) -> list[Step]:
        """Every step of the dataset, in topological order."""
        return sort_topologically(
            [step for step in (self.coverage, *self.as_of_tables.values(), self.instruments) if step]
        )


def build_dataset_steps(name: str, dataset: Dataset) -> DatasetSteps:
    """Create the steps of `dataset`, with asset keys prefixed by `name`."""
    bars = BarsStep(name, dataset, FilesStep(name, dataset), ActionsStep(name, dataset) if dataset.actions else None)
    return DatasetSteps(
        bars,
        CoverageStep(name, bars),
        {table.name: AsOfTableStep(name, dataset, table, bars) for table in resolve_as_of_tables(dataset).values()},
        InstrumentsStep(name, dataset, bars) if dataset.instruments else None,
    )
