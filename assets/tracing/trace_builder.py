"""Construction of a `Trace` from a `TracedRow`."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from purgeline.assets.tracing.null_reasons import explain_null_feature, explain_null_label
from purgeline.assets.tracing.row_losses import compute_forecast_losses, get_forecast_value_columns
from purgeline.assets.tracing.trace_results import (
    FeatureTrace,
    FitTrace,
    ForecastTrace,
    LabelTrace,
    PathStepTrace,
    Provenance,
    RejectedSourceRange,
    RoleSpan,
    SourceRange,
    TableRead,
    Trace,
    WindowTrace,
)
from purgeline.assets.tracing.traced_row import TracedRow
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.lookback import compute_lookback, compute_model_lookback, iter_input_columns
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES
from purgeline.warehouse.timestamps import NEVER, format_duration, to_datetime


def build_input_extract(traced_row: TracedRow) -> DatasetExtract:
    """Return the dataset extract that a forecast or a feature row was computed from."""
    if traced_row.is_forecast and traced_row.stored_fit:
        lookback = compute_model_lookback(
            traced_row.stored_fit.metadata.family.values(), traced_row.input_lineage.table_metadata
        )
    else:
        lookback = compute_lookback(
            (traced_row.get_column_metadata("features")[name], 0) for name in traced_row.features
        )
    return DatasetExtract(
        traced_row.input_lineage.snapshot,
        traced_row.symbol,
        traced_row.slot,
        traced_row.slot + 1,
        lookback,
        traced_row.input_lineage.market_symbols,
    )


def build_outcome_extract(traced_row: TracedRow) -> DatasetExtract | None:
    """Return the dataset extract that the labels of `traced_row` were computed from, or None if it has no labels."""
    if not traced_row.origin_labels or (rows := traced_row.origin_labels.rows).is_empty():
        return None
    lookback = compute_lookback(
        (label, 0)
        for label in traced_row.origin_labels.input_lineage.table_metadata["labels"].columns
        if label.name in rows["target"]
    )
    stop_slot = traced_row.slot + 1 + max(rows["horizon"])
    return DatasetExtract(
        traced_row.origin_labels.input_lineage.snapshot, traced_row.symbol, traced_row.slot, stop_slot, lookback
    )


def build_trace(traced_row: TracedRow) -> Trace:
    """Return the trace of `traced_row`, without verification."""
    inputs = build_input_extract(traced_row)
    outcome = build_outcome_extract(traced_row)
    outcome_provenance = _build_provenance(outcome) if outcome else Provenance()
    row_provenance = outcome_provenance if traced_row.table in ("labels", "splits") else _build_provenance(inputs)
    labels = (
        {(label.target, label.horizon): label for label in _iter_label_traces(traced_row, outcome)} if outcome else {}
    )
    return Trace(
        **dict(row_provenance),
        study=traced_row.study,
        dataset=traced_row.input_lineage.snapshot.name,
        table=traced_row.table,
        symbol=traced_row.symbol,
        origin=to_datetime(traced_row.origin),
        interval=format_duration(traced_row.calendar.interval),
        model=traced_row.stored_fit
        and _build_fit_trace(traced_row, traced_row.stored_fit, traced_row.stored_fit.metadata.name),
        fold=traced_row.fold and traced_row.fold.number,
        role=traced_row.predictions[0, "role"] if traced_row.is_forecast else None,
        issued_at=traced_row.issued_at,
        forecasts=tuple(_iter_forecast_traces(traced_row, labels)),
        steps=tuple(_iter_step_traces(traced_row, labels)),
        features=dict(traced_row.features),
        inputs=tuple(_iter_feature_traces(traced_row, inputs)),
        windows=tuple(dict.fromkeys(_iter_window_traces(traced_row))),
        labels=tuple(labels.values()),
        outcome=outcome_provenance,
        roles=traced_row.roles,
        notes=traced_row.notes,
        runs=traced_row.runs,
        mlflow_run_id=traced_row.runs[0].mlflow_run_id,
        dagster_run_id=traced_row.runs[0].dagster_run_id,
    )


def _build_provenance(extract: DatasetExtract) -> Provenance:
    windows = zip(extract.windows, extract.source_rows, strict=True)
    tables = [("bars", rows, len(slots)) for (_, slots), rows in windows]
    bar_columns = {"bar": pl.col("ts"), "left_out": pl.lit(None, pl.String)}
    reference_tables = (*extract.as_of_tables.items(), ("actions", extract.actions))
    tables += [(table, rows.with_columns(**bar_columns), 0) for table, rows in reference_tables if rows.height]
    reads: list[TableRead] = []
    ranges: list[dict[str, Any]] = []
    for name, rows, slot_count in tables:
        table = f"{extract.snapshot.name}.{name}"
        grouped = rows.filter(pl.col("left_out").is_null()).group_by("symbol", maintain_order=True)
        spans = grouped.agg(first=pl.min("bar"), last=pl.max("bar"), rows=pl.n_unique("bar")).to_dicts()
        read_indices = {span["symbol"]: len(reads) + index for index, span in enumerate(spans)}
        reads += (TableRead(**span, table=table, missing=max(0, slot_count - span["rows"])) for span in spans)
        grouped = rows.group_by("symbol", "file", "sha256", reason="left_out", maintain_order=True)
        files = grouped.agg(first_row=pl.min("row"), last_row=pl.max("row"), rows=pl.len()).to_dicts()
        ranges += (
            file | {"table": table, "read": read_indices[file["symbol"]]}
            for file in files
            if file["symbol"] in read_indices
        )
    return Provenance(
        reads=tuple(reads),
        sources=tuple(SourceRange.model_validate(source) for source in ranges if not source["reason"]),
        left_out=tuple(RejectedSourceRange.model_validate(source) for source in ranges if source["reason"]),
    )


def _get_time_bounds(traced_row: TracedRow, slots: range) -> dict[str, datetime]:
    first, last = traced_row.calendar.get_open_times(np.array([slots.start, slots.stop - 1]))
    return {"first": to_datetime(first), "last": to_datetime(last)}


def _build_fit_trace(traced_row: TracedRow, stored_fit: StoredFit, name: str) -> FitTrace:
    """Describe model `name`. A parent that is not stored separately has the version of its child."""
    stored_fit = next(
        (parent_fit for parent_fit in stored_fit.parent_fits if parent_fit.metadata.name == name), stored_fit
    )
    model = stored_fit.metadata.family[name]
    spans = {role: traced_row.fold.get_span(role) for role in TRAINING_ROLES if traced_row.fold}
    return FitTrace(
        **model.model_dump(include={"type", "description", "params"}),
        name=name,
        version=stored_fit.version,
        training=tuple(
            RoleSpan(role=role, start=to_datetime(start), end=to_datetime(end) if end < NEVER else None)
            for role, (start, end) in spans.items()
        ),
        rows=dict(stored_fit.row_counts) if stored_fit.metadata.name == name else {},
        parents=tuple(_build_fit_trace(traced_row, stored_fit, parent) for parent in model.needs.parents),
    )


def _iter_feature_traces(traced_row: TracedRow, extract: DatasetExtract) -> Iterator[FeatureTrace]:
    columns_by_name = traced_row.get_column_metadata("features") if traced_row.features else {}
    for name, value in traced_row.features.items():
        feature = columns_by_name[name]
        slots = columns_by_name[name].get_input_slots(traced_row.calendar, traced_row.slot)
        percentile, is_out_of_range = (
            traced_row.stored_fit.compute_percentile(name, value) if traced_row.stored_fit else (None, False)
        )
        yield FeatureTrace(
            **feature.model_dump(include={"name", "definition", "unit", "lookback"}),
            **_get_time_bounds(traced_row, slots),
            value=value,
            reads=tuple(input_name for input_name in feature.reads if input_name not in ("levels", "kept")),
            percentile=percentile,
            beyond=is_out_of_range,
            why_null=explain_null_feature(extract, feature, slots) if value is None else None,
        )


def _iter_window_traces(traced_row: TracedRow) -> Iterator[WindowTrace]:
    for name, model in (
        traced_row.stored_fit.metadata.family.items() if traced_row.stored_fit and traced_row.is_forecast else ()
    ):
        for table, column in iter_input_columns(model, traced_row.input_lineage.table_metadata):
            if table == "labels":
                slots = range(traced_row.slot - model.needs.history, traced_row.slot + 1)
                definition = (
                    f"Each earlier origin's inputs, and its {column.name} where known by this origin, for {name}"
                )
                yield WindowTrace(
                    table=table, name="past outcomes", definition=definition, **_get_time_bounds(traced_row, slots)
                )
            elif table != "features":
                slots = column.get_input_slots(traced_row.calendar, traced_row.slot)
                yield WindowTrace(
                    table=table, name=column.name, definition=column.definition, **_get_time_bounds(traced_row, slots)
                )


def _iter_label_traces(traced_row: TracedRow, extract: DatasetExtract) -> Iterator[LabelTrace]:
    assert traced_row.origin_labels
    columns_by_name = {
        label.name: label for label in traced_row.origin_labels.input_lineage.table_metadata["labels"].columns
    }
    for row in traced_row.origin_labels.rows.select("target", "horizon", "value", "ends_at").iter_rows(named=True):
        label = columns_by_name[row["target"]]
        note = None
        if row["value"] is None:
            note = explain_null_label(extract, label, row["horizon"])
        elif label.filter and row["value"] == 0:
            note = f"it fails the filter {label.filter}, so it is neither fitted on nor scored for accuracy"
        slots = range(traced_row.slot + 1 - label.lookback, traced_row.slot + 1 + row["horizon"])
        yield LabelTrace(
            **row, **_get_time_bounds(traced_row, slots), definition=label.definition, unit=label.unit, note=note
        )


def _iter_forecast_traces(
    traced_row: TracedRow, labels: Mapping[tuple[str, int], LabelTrace]
) -> Iterator[ForecastTrace]:
    for (target,), rows in (
        traced_row.predictions.group_by("target", maintain_order=True) if traced_row.is_forecast else ()
    ):
        assert traced_row.stored_fit
        outcomes = [labels.get((target, horizon)) for horizon in rows["horizon"]]
        names = get_forecast_value_columns(rows)
        observed = np.array([label.value if label and not label.note else None for label in outcomes], np.float64)
        direction = np.where(observed == 0, np.nan, np.sign(observed)) if "p_up" in names else None
        losses = compute_forecast_losses(rows, traced_row.stored_fit.model_metadata.task.levels, observed, direction)
        for index, (values, outcome) in enumerate(zip(rows.select(names).to_dicts(), outcomes, strict=True)):
            yield ForecastTrace(
                target=target,
                horizon=rows[index, "horizon"],
                values=values,
                outcome=outcome and outcome.value,
                losses={
                    name: float(loss_values[index])
                    for name, loss_values in losses.items()
                    if np.isfinite(loss_values[index])
                },
            )


def _iter_step_traces(traced_row: TracedRow, labels: Mapping[tuple[str, int], LabelTrace]) -> Iterator[PathStepTrace]:
    for step, mu, scale, df in (
        traced_row.steps.select("step", "mu", "scale", "df").rows() if traced_row.steps.height else ()
    ):
        outcome = traced_row.stored_fit and labels.get((traced_row.stored_fit.model_metadata.task.target, step))
        finite_df = df if df is not None and np.isfinite(df) else None
        yield PathStepTrace(step=step, mu=mu, scale=scale, df=finite_df, outcome=outcome and outcome.value)
