"""A stored row with its recorded lineage, which is the input of both a trace and its verification."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.assets.tracing.trace_results import AssetRun, RoleAssignment, TraceableTable
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.input_lineage import InputLineage
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.splits.split_plan import Fold


@dataclass(frozen=True)
class OriginLabels:
    """The label rows of one origin, and the lineage of the bars that they were computed from."""

    rows: pl.DataFrame
    input_lineage: InputLineage


@dataclass(frozen=True)
class TracedRow:
    """The row that a query found, with everything that was recorded about it.

    The first of `runs` produced the row itself. `fold` is the fold of the fit, and `folds` are the folds of `roles`.
    """

    study: str
    table: TraceableTable
    symbol: str
    origin: int
    input_lineage: InputLineage
    runs: tuple[AssetRun, ...]
    features: Mapping[str, float | None] = field(default_factory=dict)
    origin_labels: OriginLabels | None = None
    stored_fit: StoredFit | None = None
    fold: Fold | None = None
    predictions: pl.DataFrame = field(default_factory=pl.DataFrame)
    steps: pl.DataFrame = field(default_factory=pl.DataFrame)
    roles: tuple[RoleAssignment, ...] = ()
    folds: tuple[Fold, ...] = ()
    issued_at: datetime | None = None
    notes: tuple[str, ...] = ()

    @property
    def calendar(self) -> Calendar:
        return self.input_lineage.snapshot.dataset.trading_calendar

    @cached_property
    def slot(self) -> int:
        """The slot of the bar that closes at the origin."""
        return int(self.calendar.get_slots(np.array([self.origin - 1]))[0])

    @property
    def is_forecast(self) -> bool:
        return not self.predictions.is_empty()

    def get_column_metadata(self, table: str) -> dict[str, ColumnMetadata]:
        """Return the column metadata of `table`, keyed by column name."""
        return {column.name: column for column in self.input_lineage.table_metadata[table].columns}


def get_feature_values(row: pl.DataFrame, stored_fit: StoredFit | None) -> dict[str, float | None]:
    """Return the feature values in `row`, which is zero or one rows of the features table.

    With `stored_fit`, only the features that it and its ancestors read are returned.
    """
    values = row.drop("symbol", "origin").to_dicts()[0] if row.height and row.width > 2 else {}
    return {name: value for name, value in values.items() if not stored_fit or name in stored_fit.features}
