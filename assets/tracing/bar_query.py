"""The forward lineage query: from a bar to the forecasts that depend on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from purgeline.assets.steps.training.step_records import ModelFoldArguments
from purgeline.assets.tracing.issued_forecasts import IssuedForecastReader
from purgeline.assets.tracing.missing_rows import explain_missing_bar
from purgeline.assets.tracing.query_results import BarTrace, DependentForecasts
from purgeline.assets.tracing.source_queries import convert_to_source_rows
from purgeline.assets.tracing.study_reader import MODEL_INPUT_TABLES, StudyReader
from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.archived_lineage import read_archived_input_lineage
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.input_lineage import InputLineage, read_input_lineage
from purgeline.warehouse.lineage.lookback import compute_model_lookback
from purgeline.warehouse.lineage.store_reader import filter_overlapping_blocks
from purgeline.warehouse.splits.roles import build_split_table, compute_purge_ends
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.timestamps import format_duration, format_timestamp, to_datetime, to_microseconds

_KEY_COLUMNS = ("role", "symbol", "origin", "horizon")
# More slots than any dataset has, but few enough that their timestamp does not overflow.
_UNBOUNDED_SLOTS = 10**7


@dataclass(frozen=True)
class BarQuery:
    """Identifies the bar of `symbol` that opens at `ts`. The bar may be missing."""

    study: StudyReader
    issued: IssuedForecastReader
    symbol: str
    ts: int

    def trace_bar(self, model: str | None) -> BarTrace:
        """Return the bar's trace for `model`, or for all models if it is None.

        Raise `DataError` if `ts` is not the open time of a slot.
        """
        study = self.study
        calendar = self.study.snapshot.dataset.trading_calendar
        span = calendar.get_time_span(range(self.slot, self.slot + 1))
        if span[0] != self.ts:
            raise DataError(
                f"--bar takes a bar's open, and no {format_duration(calendar.interval)} bar opens at "
                f"{format_timestamp(self.ts)}. The nearest open at {' and '.join(map(format_timestamp, span))}."
            )
        bar = study.snapshot.read_bars([self.symbol], *span)
        models = [model] if model and study.require_prediction_blocks(model) else list(study.prediction_blocks)
        return BarTrace(
            study=study.name,
            dataset=study.snapshot.name,
            symbol=self.symbol,
            ts=to_datetime(self.ts),
            values=bar.drop("symbol", "ts").fill_nan(None).row(0, named=True) if bar.height else {},
            rows=tuple(convert_to_source_rows(study.snapshot.read_source_rows([self.symbol], *span))),
            readers=(
                *(group for name in models for group in self._iter_dependent_predictions(name)),
                *self._iter_dependent_issued_forecasts(model),
            ),
            notes=()
            if bar.height
            else (f"{explain_missing_bar(study, self.symbol, self.ts)} These forecasts read the gap.",),
        )

    @cached_property
    def slot(self) -> int:
        return int(self.study.snapshot.dataset.trading_calendar.get_slots(np.array([self.ts]))[0])

    def _iter_dependent_predictions(self, model: str) -> Iterator[DependentForecasts]:
        study = self.study
        groups = dict[int | None, list[Block]]()
        for block in filter(lambda block: block.rows, study.require_prediction_blocks(model)):
            groups.setdefault(ModelFoldArguments.from_plan(block).fold if block.symbols else None, []).append(block)
        for blocks in groups.values():
            rows = study.store_reader.read_table(
                blocks, "predictions", pl.col("model") == model, columns=("fold", *_KEY_COLUMNS)
            )
            blocks_by_table = {table: study.get_input_blocks(blocks, table) for table in MODEL_INPUT_TABLES}
            blocks_by_table["labels"] = blocks_by_table["labels"] or list(study.require_blocks("labels")[:1])
            input_lineage = read_input_lineage(study.store_reader, study.name, blocks_by_table)
            for (fold_number,), fold_rows in rows.group_by("fold", maintain_order=True):
                stored_fit, fold, _ = study.find_fit(blocks[0], model, fold_number)
                yield from self._group_by_dependency(fold_rows, stored_fit, fold, input_lineage, "predictions")

    def _iter_dependent_issued_forecasts(self, model: str | None) -> Iterator[DependentForecasts]:
        archive = self.issued.archive
        promotions = archive.read_promotions()
        rows = self.issued.read_forecast_keys(pl.lit(True) if model is None else pl.col("model") == model)
        for (version_number,), version_rows in rows.group_by("version", maintain_order=True) if rows.height else ():
            version = promotions.require_version(version_number)
            input_lineage = read_archived_input_lineage(Path(version_rows[0, "issue"]).parent, archive.get_segment_path)
            stored_fit = StoredFit(archive.get_fit_directory(version.content), version.content, {})
            yield from self._group_by_dependency(version_rows, stored_fit, version.fold, input_lineage, "forecasts")

    def _group_by_dependency(
        self, rows: pl.DataFrame, stored_fit: StoredFit, fold: Fold, input_lineage: InputLineage, table: str
    ) -> Iterator[DependentForecasts]:
        """Yield the forecasts in `rows`, which come from one fit, grouped by dependency kind and role."""
        lookback = compute_model_lookback(stored_fit.metadata.family.values(), input_lineage.table_metadata)
        is_bar_symbol = pl.col("symbol") == self.symbol
        max_horizon = max(stored_fit.model_metadata.task.horizons)
        market_slots = lookback.market if self.symbol in input_lineage.market_symbols else 0
        extract = DatasetExtract(input_lineage.snapshot, self.symbol, self.slot, self.slot + 1, lookback)
        input_slots = _UNBOUNDED_SLOTS if self.slot in extract.dividend_close_slots else len(extract.slots)
        labels = {label.name: label for label in self.study.grid_metadata.columns}
        label_lookback = (
            labels[stored_fit.model_metadata.task.target].lookback
            if stored_fit.model_metadata.task.target in labels
            else 1
        )
        predicates = {
            "input": (is_bar_symbol & self._build_offset_predicate(0, input_slots))
            | self._build_offset_predicate(0, market_slots),
            "outcome": is_bar_symbol & self._build_offset_predicate(-max_horizon, label_lookback),
            "training": pl.lit(
                self._is_bar_read_in_training(
                    stored_fit, fold, range(-max_horizon, max(input_slots, label_lookback)), market_slots
                )
            ),
        }
        common_fields: dict[str, Any] = {"table": table, "model": stored_fit.metadata.name, "fold": fold.number}
        for how, predicate in predicates.items():
            for (role,), matches in rows.filter(predicate).group_by("role", maintain_order=True):
                yield DependentForecasts.model_validate(
                    common_fields
                    | {"how": how, "role": role, "symbols": matches["symbol"].unique().sort().to_list()}
                    | {"first": matches["origin"].min(), "last": matches["origin"].max()}
                    | {"forecasts": matches.select("symbol", "origin").n_unique()}
                )

    def _is_bar_read_in_training(self, stored_fit: StoredFit, fold: Fold, offsets: range, market_slots: int) -> bool:
        """Return whether a training row of `fold` reads the bar. Purged rows and held-out symbols do not count.

        `offsets` are the slots, relative to the bar, of the same symbol's origins that read it. `market_slots` is the
        lookback of cross-asset features.
        """
        study = self.study
        calendar = self.study.snapshot.dataset.trading_calendar
        symbols = [symbol for symbol in stored_fit.metadata.universe if symbol not in study.split_plan.split.held_out]
        predicate = (
            (pl.col("symbol") == self.symbol) & self._build_offset_predicate(offsets.start, offsets.stop)
        ) | self._build_offset_predicate(0, market_slots)
        start, end = calendar.get_close_times(self.slot + np.array([offsets.start, max(offsets.stop, market_slots)]))
        candidate_blocks = (
            block
            for symbol in symbols
            if market_slots or symbol == self.symbol
            for block in filter_overlapping_blocks(study.require_blocks("labels"), symbol, start, end)
        )
        blocks = list({block.name: block for block in candidate_blocks}.values())
        rows = study.store_reader.read_table(
            blocks, "labels", predicate, pl.col("symbol").is_in(symbols), columns=("symbol", "origin", "horizon")
        )
        if rows.is_empty():
            return False
        split = study.split_plan.split
        purge_end_times = compute_purge_ends(
            to_epoch_microseconds(rows["origin"]),
            calendar,
            max(rows["horizon"]),
            to_microseconds(split.embargo) if split.embargo else 0,
        )
        return bool(
            build_split_table(rows, [fold], purge_end_times, purge=split.scheme != "unpurged")["role"]
            .is_in(TRAINING_ROLES)
            .any()
        )

    def _build_offset_predicate(self, start: int, stop: int) -> pl.Expr:
        """Return a predicate for the origins that close the slots in [`start`, `stop`), relative to the bar's slot."""
        return is_in_time_range(
            "origin", *self.study.snapshot.dataset.trading_calendar.get_close_times(self.slot + np.array([start, stop]))
        )
