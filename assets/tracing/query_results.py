"""Result types of the metric, bar and column lineage queries."""

from typing import Literal

from purgeline.assets.tracing.query_rendering import render_bar_trace, render_metric_trace
from purgeline.assets.tracing.trace_results import AssetRun, IsoTimestamp, SourceRow
from purgeline.warehouse.store.records import FrozenRecord

ColumnLayer = Literal["file", "bar", "input", "label", "model", "prediction"]


class ScoredRow(FrozenRecord):
    """One prediction that contributes to a metric.

    `horizon`, `values` and `outcome` belong to the horizon with the highest loss.
    """

    fold: int
    symbol: str
    origin: IsoTimestamp
    horizon: int
    values: dict[str, float]
    outcome: float | None
    loss: float
    baseline_loss: float | None = None


class MetricTrace(FrozenRecord):
    """A row of the metrics table, with one page of its `total` predictions, starting at `offset`.

    `loss` is the name of the per-row loss. `rows` are sorted by descending loss, minus the baseline's loss if the
    metric has a baseline.
    """

    study: str
    model: str
    metric: str
    role: str
    fold: int | None
    horizon: int | None
    slice: str | None
    baseline: str | None
    value: float
    low: float | None
    high: float | None
    loss: str
    mean_loss: float
    mean_baseline_loss: float | None
    total: int
    offset: int
    rows: tuple[ScoredRow, ...]
    run: AssetRun

    def __str__(self) -> str:
        return str(render_metric_trace(self))


class DependentForecasts(FrozenRecord):
    """The forecasts of one model, fold and role that depend on a bar in one way (`how`).

    `forecasts` is their count, and `first` and `last` are their first and last origins.
    """

    how: Literal["input", "outcome", "training"]
    table: Literal["predictions", "forecasts"]
    model: str
    fold: int | None
    role: str | None
    symbols: tuple[str, ...]
    first: IsoTimestamp
    last: IsoTimestamp
    forecasts: int


class BarTrace(FrozenRecord):
    """A bar, its source rows, and the forecasts that depend on it. `values` is empty for a missing bar."""

    study: str
    dataset: str
    symbol: str
    ts: IsoTimestamp
    values: dict[str, float | None]
    rows: tuple[SourceRow, ...]
    readers: tuple[DependentForecasts, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(render_bar_trace(self))


class ColumnNode(FrozenRecord):
    """A node of the column lineage graph. `parents` are the ids of the columns that it is computed from."""

    id: str
    layer: ColumnLayer
    table: str
    name: str
    definition: str = ""
    parents: tuple[str, ...] = ()
