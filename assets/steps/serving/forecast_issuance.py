"""Issues forecasts. This is the only writer of the append-only forecasts table."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from purgeline.assets.engine.step import Context
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.serving.lineage_snapshot import write_lineage_snapshot
from purgeline.assets.steps.serving.serving_model import ServingModel
from purgeline.assets.steps.training.predictions import predict_tables
from purgeline.warehouse.arrays import TIME, to_epoch_microseconds, to_time_column
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.serving_records.entries import ForecastBatch, ServedVersion
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.store.file_names import FORECASTS_TABLE
from purgeline.warehouse.timestamps import NEVER


def find_last_bar_times(context: Context, served: ServingModel) -> dict[str, int]:
    """Return the open time of each symbol's latest bar, in microseconds.

    A multi-symbol block is read only if one of its symbols has no result yet.
    """
    step = served.tables.labels.bars
    last_times = dict[str, int]()
    universe = served.get_split_plan(context).universe
    for block in sorted(
        context.get_current_manifest(step).find_overlapping_blocks(universe, -NEVER, NEVER),
        key=lambda block: -block.start,
    ):
        if block.last is None or not (pending_symbols := set(block.symbols).intersection(universe) - last_times.keys()):
            continue
        if len(block.symbols) == 1:
            last_times[block.symbols[0]] = block.last
        else:
            block_last_times = (
                context.scan_table([block], step.table)
                .group_by("symbol")
                .agg(pl.col("ts").max().to_physical())
                .collect()
            )
            last_times |= {
                symbol: last_time for symbol, last_time in block_last_times.rows() if symbol in pending_symbols
            }
    return dict(sorted(last_times.items()))


def group_origins_by_version(
    served: ServingModel, promotions: PromotionLog, origins: pl.DataFrame
) -> Iterator[tuple[ServedVersion, pl.DataFrame]]:
    """Yield each model version in `promotions` with the `origins` that it should forecast.

    An origin goes to the champion unless the champion was trained on later bars, as in a backfill after a refit. It
    then goes to the most recently served version that was not.
    """
    calendar = served.study.calendar
    champion = promotions.served_versions[-1]
    for version in reversed(promotions.served_versions):
        if version.signature == champion.signature and origins.height:
            next_bar_close = calendar.get_close_times(
                calendar.get_slots(to_epoch_microseconds(origins["origin"]) - 1) + 1
            )
            is_out_of_sample = next_bar_close >= version.information_cutoff
            if is_out_of_sample.any():
                yield version, origins.filter(is_out_of_sample)
            origins = origins.filter(~is_out_of_sample)


def issue_forecasts(
    served: ServingModel, version: ServedVersion, loader: ModelDataLoader, origins: pl.DataFrame
) -> None:
    """Forecast `origins` with `version`, and append the rows to the archive.

    The caller must hold the archive's write lock, so that no other run issues the same origins concurrently.
    """
    context = loader.context
    calendar = served.study.calendar
    model = served.study.models[version.model]
    tables = predict_tables(loader, model, served.load_version(context, version), origins, version.fold.number)[0]
    table = tables.pop("predictions")
    if not (result := served.metrics.predictions.get_contract(table).check_rows(table)).passed:
        raise DataError(f"Version {version.number} of {version.model} issued nothing. {result.message}")
    record = ForecastBatch(version=version.number, dagster_run_id=context.run_id or None)
    end_slots = calendar.get_slots(to_epoch_microseconds(table["origin"]) - 1) + table["horizon"].to_numpy()
    last_bar_times = (
        table["symbol"].replace_strict(find_last_bar_times(context, served), return_dtype=pl.Int64).to_numpy()
    )
    issue_columns = {"version": pl.lit(version.number, pl.Int32), "issued_at": pl.lit(record.at, TIME)}
    table = table.with_columns(
        **issue_columns, ends_at=to_time_column(calendar.get_close_times(end_slots))
    ).with_columns(
        outcome_known=np.less_equal(end_slots, calendar.get_slots(last_bar_times)),
        late=pl.col("ends_at") <= pl.col("issued_at"),
    )
    extra_tables = {f"issued_{name}": extra_table.with_columns(**issue_columns) for name, extra_table in tables.items()}
    archive = served.get_archive(context.root)
    archive.add_batch(
        record,
        {FORECASTS_TABLE: table, **extra_tables},
        partial(write_lineage_snapshot, loader, archive.get_fit_directory(version.content), origins),
    )
