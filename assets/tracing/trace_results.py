"""Result types of a row's trace. Fields named `first` and `last` are bar open times, and both are inclusive."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PlainSerializer

from purgeline.assets.tracing.trace_rendering import render_row_trace
from purgeline.warehouse.store.records import FrozenRecord

IsoTimestamp = Annotated[datetime, PlainSerializer(datetime.isoformat, when_used="json")]
TraceableTable = Literal["predictions", "forecasts", "features", "labels", "splits"]


class AssetRun(FrozenRecord):
    """The Dagster and MLflow runs that built one block of an asset."""

    asset: str
    dagster_run_id: str | None
    mlflow_run_id: str | None
    dagster_url: str | None = None
    mlflow_url: str | None = None


class TableRead(FrozenRecord):
    """The rows of one symbol in a dataset table such as `btc.bars`. `missing` counts the slots with no bar."""

    table: str
    symbol: str
    first: IsoTimestamp
    last: IsoTimestamp
    rows: int
    missing: int = 0


class SourceRange(FrozenRecord):
    """A range of a source file that contributes `rows` rows to the `TableRead` at index `read`.

    Unrelated rows may lie between `first_row` and `last_row`.
    """

    file: str
    sha256: str
    first_row: int
    last_row: int
    rows: int
    table: str
    symbol: str
    read: int


class RejectedSourceRange(SourceRange):
    """Source rows within the time range of a `TableRead` that belong to no bar."""

    reason: str


class SourceRow(FrozenRecord):
    """A row of a source file, as parsed. `left_out` is the reason for its rejection, if it belongs to no bar."""

    file: str
    sha256: str
    row: int
    symbol: str | None
    ts: IsoTimestamp | None
    values: dict[str, float | None]
    left_out: str | None = None


class FeatureTrace(FrozenRecord):
    """A feature value.

    `percentile` (0 to 100) ranks it among the fit's rows, and `beyond` is true if it is outside their range. `reads`
    lists its inputs other than the symbol's bars: as-of tables, or `market` for the bars of other symbols.
    """

    name: str
    value: float | None
    definition: str
    unit: str
    lookback: int
    first: IsoTimestamp
    last: IsoTimestamp
    reads: tuple[str, ...] = ()
    percentile: float | None = None
    beyond: bool = False
    why_null: str | None = None


class WindowTrace(FrozenRecord):
    """A range of bars that a model reads in full.

    `table` is `embeddings`, `sequences`, or `labels` for past outcomes.
    """

    table: str
    name: str
    definition: str
    first: IsoTimestamp
    last: IsoTimestamp


class LabelTrace(FrozenRecord):
    """A label value. `note` says why it is null, or that the label's filter excludes it."""

    target: str
    horizon: int
    value: float | None
    definition: str
    unit: str
    ends_at: IsoTimestamp
    first: IsoTimestamp
    last: IsoTimestamp
    note: str | None = None


class ForecastTrace(FrozenRecord):
    """The forecast at one horizon, and its `losses` against `outcome`.

    `values` holds `point`, quantiles such as `q05`, or `p_up`.
    """

    target: str
    horizon: int
    values: dict[str, float]
    outcome: float | None
    losses: dict[str, float]


class PathStepTrace(FrozenRecord):
    """The distribution of one step's log return.

    Step 1 is the bar that opens at the origin. A null `df` denotes the normal distribution.
    """

    step: int
    mu: float
    scale: float
    df: float | None
    outcome: float | None


class RoleSpan(FrozenRecord):
    """The origins of a role, from `start` (inclusive) to `end` (exclusive)."""

    role: str
    start: IsoTimestamp
    end: IsoTimestamp | None


class FitTrace(FrozenRecord):
    """A fitted model. `version` is the fingerprint of its code, settings and training rows."""

    name: str
    type: str
    description: str
    version: str
    params: dict[str, JsonValue]
    training: tuple[RoleSpan, ...]
    rows: dict[str, int]
    parents: tuple[FitTrace, ...] = ()


class RoleAssignment(FrozenRecord):
    """The role of the row in one fold, and the reason for it."""

    fold: int
    role: str
    why: str


class ValueComparison(FrozenRecord):
    """One stored value and its recomputed value."""

    name: str
    stored: float | None
    recomputed: float | None
    agrees: bool


class TraceVerification(FrozenRecord):
    """The result of recomputing a row.

    `files` were parsed again. `retained` lists the files that have changed or are missing, for which the stored rows
    were used.
    """

    agrees: bool
    checks: tuple[ValueComparison, ...]
    files: tuple[str, ...]
    retained: tuple[str, ...]
    notes: tuple[str, ...] = ()


class Provenance(FrozenRecord):
    """Dataset rows, the source file ranges that they came from, and the rejected rows in those ranges."""

    reads: tuple[TableRead, ...] = ()
    sources: tuple[SourceRange, ...] = ()
    left_out: tuple[RejectedSourceRange, ...] = ()


class Trace(Provenance):
    """The lineage of one row.

    `reads` and `sources` cover the inputs of the row itself, so for a forecast they end at its origin. The bars that it
    was scored against are under `outcome`. The two run ids belong to the row's own block.
    """

    study: str
    dataset: str
    table: TraceableTable
    symbol: str
    origin: IsoTimestamp
    interval: str
    model: FitTrace | None = None
    fold: int | None = None
    role: str | None = None
    issued_at: IsoTimestamp | None = None
    forecasts: tuple[ForecastTrace, ...] = ()
    steps: tuple[PathStepTrace, ...] = ()
    features: dict[str, float | None] = Field(default_factory=dict)
    inputs: tuple[FeatureTrace, ...] = ()
    windows: tuple[WindowTrace, ...] = ()
    labels: tuple[LabelTrace, ...] = ()
    outcome: Provenance = Provenance()
    roles: tuple[RoleAssignment, ...] = ()
    notes: tuple[str, ...] = ()
    runs: tuple[AssetRun, ...] = ()
    mlflow_run_id: str | None = None
    dagster_run_id: str | None = None
    verification: TraceVerification | None = None

    def __str__(self) -> str:
        return str(render_row_trace(self))
