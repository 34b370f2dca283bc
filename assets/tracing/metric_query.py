"""The query from a row of the metrics table to its predictions, sorted by descending loss."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.assets.tracing.loss_reader import ORIGIN_KEY_COLUMNS, MetricLossReader
from purgeline.assets.tracing.query_results import MetricTrace, ScoredRow
from purgeline.assets.tracing.row_losses import get_forecast_value_columns
from purgeline.assets.tracing.study_reader import StudyReader
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, compute_outcome_ends
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.file_names import SLICES_FILE
from purgeline.warehouse.store.records import Block


@dataclass(frozen=True)
class MetricQuery:
    """Identifies a row of the metrics table. If `baseline` is None, a skill uses its first baseline."""

    model: str
    metric: str
    role: str
    fold: int | None
    horizon: int | None
    slice: str | None
    baseline: str | None


def trace_metric(study: StudyReader, query: MetricQuery, limit: int, offset: int) -> MetricTrace:
    """Return the metric row that `query` identifies, with `limit` of its predictions from `offset`, worst first.

    Raise `DataError` if any of the rows is in a sealed holdout.
    """
    block, metric_row = _find_metric_row(study, query)
    origins = _read_scored_origins(study, block, query)
    loss_reader = MetricLossReader(study, block, query.model, query.role)
    if query.role == Role.FORWARD and _has_sealed_origin(study, origins, max(loss_reader.task.horizons)):
        raise DataError("Some of these rows now lie in a sealed holdout. `purgeline run` scores the others again.")
    name, rows = loss_reader.compute_losses(origins, query.metric, query.horizon)
    sort_key = pl.col("loss")
    if has_baseline := metric_row["baseline"] in study.prediction_blocks:
        baseline_rows = MetricLossReader(study, block, metric_row["baseline"], query.role).compute_losses(
            origins, query.metric, query.horizon
        )[1]
        rows = rows.join(baseline_rows.select(*ORIGIN_KEY_COLUMNS, baseline_loss="loss"), ORIGIN_KEY_COLUMNS)
        sort_key = sort_key - pl.col("baseline_loss")
    page = rows.sort(sort_key, "severity", "origin", "symbol", descending=[True, True, False, False])
    page = loss_reader.join_forecasts(page.slice(min(max(offset, 0), rows.height), min(max(limit, 0), rows.height)))
    means = rows.select(pl.col("^.*loss$").dot(pl.col("weight")) / pl.col("weight").sum()).row(0, named=True)
    return MetricTrace(
        **{key: metric_row[key] for key in (*vars(query), "value", "low", "high")},
        study=study.name,
        loss=name,
        mean_loss=means["loss"],
        mean_baseline_loss=means["baseline_loss"] if has_baseline else None,
        total=rows.height,
        offset=offset,
        rows=tuple(
            ScoredRow.model_validate(row | {"values": {name: row[name] for name in get_forecast_value_columns(page)}})
            for row in page.iter_rows(named=True)
        ),
        run=study.get_block_run(block),
    )


def _find_metric_row(study: StudyReader, query: MetricQuery) -> tuple[Block, dict[str, Any]]:
    """Return the block and the row that `query` identifies. An unmatched field raises an error with valid values."""
    study.require_prediction_blocks(query.model)
    blocks = [
        block for block in study.require_blocks("metrics") if ModelArguments.from_plan(block).model == query.model
    ]
    blocks += study.store_reader.get_blocks(study.get_asset_key("holdout"))
    frames = (study.store_reader.read_table([block], "metrics", pl.col("model") == query.model) for block in blocks)
    rows = pl.concat(
        [frame.with_columns(block=index) for index, frame in enumerate(frames)] or [pl.DataFrame()], how="diagonal"
    )
    if rows.is_empty():
        raise DataError(f"{query.model} has not been scored. Bring {study.name} up to date with `purgeline run`.")
    if query.role == Role.HOLDOUT and Role.HOLDOUT not in rows["role"]:
        raise DataError(f"The holdout is sealed for {query.model}. Only `purgeline holdout` opens it.")
    for name in ("role", "metric", "slice", "fold", "horizon", "baseline"):
        requested = getattr(query, name)
        available = rows[name].unique(maintain_order=True)
        if requested is None and not available.has_nulls() and (name == "baseline" or len(available) == 1):
            requested = available[0]
        if requested not in available.to_list():
            look_up_name(
                "all" if requested is None else str(requested),
                dict.fromkeys(map(str, available.drop_nulls())),
                f"--{name}",
            )
        rows = rows.filter(pl.col(name).eq_missing(requested))
    return blocks[rows[0, "block"]], rows.row(0, named=True)


def _has_sealed_origin(study: StudyReader, origins: pl.DataFrame, horizon: int) -> bool:
    """Return whether the label of `horizon` bars at any of the forward `origins` intersects a holdout."""
    outcome_ends = compute_outcome_ends(origins["origin"], study.snapshot.dataset.trading_calendar, horizon)
    is_sealed = build_sealed_mask(outcome_ends, study.read_sealed_scopes().values())
    return not origins.with_columns(role=pl.lit(Role.FORWARD)).filter(is_sealed).is_empty()


def _read_scored_origins(study: StudyReader, block: Block, query: MetricQuery) -> pl.DataFrame:
    """Return the origins that the metric was computed on, each with its `row_index` among those of `block`."""
    rows = pl.read_ipc(study.store_reader.get_file_path(block, SLICES_FILE).read_bytes())
    rows = rows.with_columns(_row_index=pl.int_range(pl.len())).filter(pl.col("role") == query.role)
    if query.fold is not None:
        rows = rows.filter(pl.col("fold") == query.fold)
    if query.slice:
        name, _, value = query.slice.partition("=")
        rows = rows.filter(rows[name].cast(pl.String) == value)
    return rows.select(*ORIGIN_KEY_COLUMNS, row_index="_row_index")
