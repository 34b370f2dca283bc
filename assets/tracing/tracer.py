"""The entry point for lineage queries from the CLI, the Python API and the explorer."""

from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

import polars as pl

from purgeline.assets.tracing.row_finder import RowFinder
from purgeline.assets.tracing.study_reader import RunLinker, StudyReader
from purgeline.assets.tracing.trace_builder import build_trace
from purgeline.assets.tracing.trace_results import SourceRow, Trace, TraceableTable
from purgeline.assets.tracing.traced_row import TracedRow
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import to_microseconds

if TYPE_CHECKING:
    from purgeline.assets.tracing.query_results import BarTrace, ColumnNode, MetricTrace

TimestampLike = datetime | str
_VALID_YEARS = range(1900, 2200)


class Tracer:
    """Read-only lineage queries on a workspace, whose manifests are cached on first use.

    A timestamp with no time zone is UTC. `dagster` and `mlflow` are the base URLs for run links. Import time dominates
    the duration of a trace, so each of the other queries imports its modules lazily.
    """

    def __init__(self, root: Path, dagster: str | None = None, mlflow: str | None = None) -> None:
        self.root = root
        self._links = RunLinker(dagster, mlflow)
        self._store_reader = StoreReader(BlockStore(root))
        self._studies: dict[str, StudyReader] = {}

    def trace(
        self,
        study: str,
        symbol: str | None,
        origin: TimestampLike | None,
        model: str | None = None,
        table: str = "predictions",
        fold: int | None = None,
        horizon: int | None = None,
        as_of: TimestampLike | None = None,
    ) -> Trace:
        """Return the trace of one row of `table`. `symbol` and `model` may be None if the study has only one.

        `as_of` selects the last forecast issued by that time, for `origin` or else for the latest origin.
        """
        return build_trace(self.find_row(study, symbol, origin, model, table, fold, horizon, as_of))

    def find_row(
        self,
        study: str,
        symbol: str | None,
        origin: TimestampLike | None,
        model: str | None = None,
        table: str = "predictions",
        fold: int | None = None,
        horizon: int | None = None,
        as_of: TimestampLike | None = None,
    ) -> TracedRow:
        """Return the stored row and its recorded lineage. The parameters are those of `trace`."""
        look_up_name(table, dict.fromkeys(get_args(TraceableTable)), "--table")
        if as_of is not None and table not in ("predictions", "forecasts"):
            raise DataError(f"--as-of chooses among issued forecasts, and {table} are not issued. Leave one out.")
        if table == "forecasts" or as_of is not None:
            from purgeline.assets.tracing.issued_forecasts import IssuedForecastReader, list_studies_with_forecasts

            if not (study_names := list_studies_with_forecasts(self.root)):
                raise DataError("No forecast has been issued yet. `purgeline forecast STUDY` issues one.")
            issued = IssuedForecastReader(self.root, self._get_study_reader(study, study_names))
            as_of_time = None if as_of is None else _parse_timestamp(as_of, "--as-of")
            symbol = _resolve_symbol(issued.symbols, symbol)
            origin_time = (
                issued.get_latest_origin(symbol, as_of_time) if origin is None else _parse_timestamp(origin, "--origin")
            )
            return issued.find_forecast(RowFinder(issued.study, symbol, origin_time, fold, horizon), model, as_of_time)
        if origin is None:
            raise DataError("Say which row with --origin TIME, or start from --metric NAME or --bar TIME.")
        study_reader = self._get_study_reader(study)
        finder = RowFinder(
            study_reader,
            self._resolve_study_symbol(study_reader, symbol),
            _parse_timestamp(origin, "--origin"),
            fold,
            horizon,
        )
        if table == "predictions":
            return finder.find_prediction(
                model or _require_single_choice(list(study_reader.prediction_blocks), "--model")
            )
        return finder.find_table_row(cast(TraceableTable, table), model)

    def metric(
        self,
        study: str,
        model: str | None,
        metric: str,
        role: str = Role.VALIDATION,
        fold: int | None = None,
        horizon: int | None = None,
        slice: str | None = None,
        baseline: str | None = None,
        limit: int = 20,
        offset: int = 0,
    ) -> MetricTrace:
        """Return a row of the metrics table with `limit` of its predictions from `offset`, worst first."""
        from purgeline.assets.tracing.metric_query import MetricQuery, trace_metric

        study_reader = self._get_study_reader(study)
        model_name = model or _require_single_choice(list(study_reader.prediction_blocks), "--model")
        return trace_metric(
            study_reader, MetricQuery(model_name, metric, role, fold, horizon, slice, baseline), limit, offset
        )

    def bar(self, study: str, symbol: str | None, ts: TimestampLike, model: str | None = None) -> BarTrace:
        """Return the bar that opens at `ts`, and the forecasts that read it as an input or outcome, or in training."""
        from purgeline.assets.tracing.bar_query import BarQuery
        from purgeline.assets.tracing.issued_forecasts import IssuedForecastReader

        study_reader = self._get_study_reader(study)
        query = BarQuery(
            study_reader,
            IssuedForecastReader(self.root, study_reader),
            self._resolve_study_symbol(study_reader, symbol),
            _parse_timestamp(ts, "--bar"),
        )
        return query.trace_bar(model)

    def columns(self, study: str) -> list[ColumnNode]:
        """Return the column lineage graph of `study`, in topological order."""
        from purgeline.assets.tracing.column_graph import ColumnGraphBuilder

        return ColumnGraphBuilder(self._get_study_reader(study)).build_nodes()

    def candles(self, trace: Trace, before: int = 96, after: int = 0) -> pl.DataFrame:
        """Return the bars as the row of `trace` read them, each with its `file` and first source `row`.

        They cover `before` slots up to the origin, the slots of the outcome, and `after` more slots.
        """
        from purgeline.assets.tracing.source_queries import read_candles

        model = trace.model.name if trace.model else None
        traced_row = self.find_row(
            trace.study, trace.symbol, trace.origin, model, trace.table, trace.fold, None, trace.issued_at
        )
        max_horizon = max(
            [forecast.horizon for forecast in trace.forecasts] + [label.horizon for label in trace.labels], default=0
        )
        return read_candles(traced_row, before, max(max_horizon, len(trace.steps)) + after)

    def source_rows(
        self, dataset: str, file: str, row: int, around: int = 0, sha256: str | None = None
    ) -> list[SourceRow]:
        """Return the stored copy of `row` of `file`, with `around` rows on each side. The file is not opened."""
        from purgeline.assets.tracing.source_queries import find_source_rows

        return find_source_rows(
            self._store_reader, self.root, dataset, file, range(row - around, row + around + 1), sha256
        )

    def _get_study_reader(self, name: str, study_names: set[str] | None = None) -> StudyReader:
        """Return the reader of study `name`, which must match an existing study before it is used in any path."""
        if not (study_names := study_names or self._built_studies):
            raise DataError("No study has been built yet. Build one with `purgeline run`.")
        look_up_name(name, dict.fromkeys(sorted(study_names)), "study")
        return self._studies.setdefault(name, StudyReader(self._store_reader, name, self._links))

    @cached_property
    def _built_studies(self) -> set[str]:
        keys = (key.split("/") for key in self._store_reader.store.list_published_keys())
        return {key[0] for key in keys if key[1] in ("features", "labels")}

    def _resolve_study_symbol(self, study: StudyReader, symbol: str | None) -> str:
        return _resolve_symbol(self._store_reader.require_manifest(study.grid_metadata.bars).symbols, symbol)


def _resolve_symbol(symbols: list[str], symbol: str | None) -> str:
    if symbol is None:
        return _require_single_choice(symbols, "--symbol")
    if symbol not in symbols:
        suggestions = get_close_matches(symbol.upper(), symbols, n=1) or symbols[:40]
        raise DataError(f"--symbol: {symbol!r} is unknown. Try {', '.join(map(repr, suggestions))}.")
    return symbol


def _require_single_choice(names: list[str], option: str) -> str:
    if len(names) != 1:
        raise DataError(f"Say which with {option}: {', '.join(names[:40])}.")
    return names[0]


def _parse_timestamp(value: TimestampLike, option: str) -> int:
    try:
        time = value if isinstance(value, datetime) else datetime.fromisoformat(value.strip().removesuffix(" UTC"))
    except ValueError:
        time = None
    if time is None or time.year not in _VALID_YEARS:
        raise DataError(
            f"{option}: {str(value)!r} is not a time. Write it like 2024-01-31T09:30, in UTC or with an offset."
        )
    return to_microseconds(time if time.tzinfo else time.replace(tzinfo=UTC))
