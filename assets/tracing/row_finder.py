"""Lookup of a stored row and of the blocks that it was computed from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from purgeline.assets.steps.training.step_records import FitArguments
from purgeline.assets.tracing.missing_rows import (
    describe_nearest_rows,
    explain_excluded_symbol,
    explain_missing_origin,
)
from purgeline.assets.tracing.role_reasons import RoleExplainer
from purgeline.assets.tracing.study_reader import MODEL_INPUT_TABLES, StudyReader, build_origin_predicate
from purgeline.assets.tracing.trace_results import RoleAssignment, TraceableTable
from purgeline.assets.tracing.traced_row import OriginLabels, TracedRow, get_feature_values
from purgeline.warehouse.arrays import to_time_column
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.input_lineage import read_input_lineage
from purgeline.warehouse.lineage.store_reader import filter_overlapping_blocks
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.splits.step_records import SplitsArguments
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.timestamps import NEVER, format_timestamp


@dataclass(frozen=True)
class RowFinder:
    """Finds the rows of `symbol` at `origin`, optionally restricted to one `fold` and one `horizon`."""

    study: StudyReader
    symbol: str
    origin: int
    fold: int | None = None
    horizon: int | None = None

    def find_prediction(self, model: str) -> TracedRow:
        """Return the prediction of `model`. Raise `DataError` with the cause if there is none."""
        study = self.study
        prediction_blocks = self.study.require_prediction_blocks(model)
        predicates = pl.col("model") == model, pl.lit(True) if self.fold is None else pl.col("fold") == self.fold
        candidate_blocks = [
            *self._filter_origin_blocks(prediction_blocks),
            *(block for block in prediction_blocks if not block.symbols),
        ]
        matches = [
            (block, rows)
            for block in candidate_blocks
            if (rows := self._read_origin_rows([block], "predictions", *predicates)).height
        ]
        if not matches:
            raise self._create_missing_row_error(
                f"forecast from {model}", prediction_blocks, "predictions", self._explain_missing_forecast(model)
            )
        block, rows = matches[-1]
        stored_fit, fold, fit_block = study.find_fit(block, model, rows[-1, "fold"])
        blocks_by_table = {table: study.get_input_blocks([block], table) for table in MODEL_INPUT_TABLES}
        traced_row = self._create_traced_row("predictions", blocks_by_table, stored_fit)
        in_fold = pl.col("fold") == fold.number
        traced_row = replace(
            traced_row, fold=fold, runs=(study.get_block_run(block), study.get_block_run(fit_block), *traced_row.runs)
        )
        label_blocks = blocks_by_table["labels"] or study.get_input_blocks(
            study.get_input_blocks([block], "splits"), "labels"
        )
        return self.attach_forecast(
            traced_row,
            rows.filter(in_fold),
            self._read_origin_rows([block], "steps", predicates[0], in_fold),
            label_blocks,
        )

    def find_table_row(self, table: TraceableTable, model: str | None) -> TracedRow:
        """Return the row of `table`: features, labels or splits. Raise `DataError` with the cause if there is none.

        With `model`, the result includes its fit and only the features that it reads.
        """
        study = self.study
        table_blocks = self.study.require_blocks(table)
        source_table = "labels" if table == "splits" else table
        if not self._read_origin_rows(
            blocks := self._filter_origin_blocks(study.require_blocks(source_table)), source_table
        ).height:
            raise self._create_missing_row_error(
                f"row of {table}", table_blocks, table, explain_missing_origin(study, self.symbol, self.origin)
            )
        if table == "splits" and (reason := explain_excluded_symbol(study, self.symbol)):
            raise self._create_missing_row_error("row of splits", table_blocks, table, reason)
        stored_fit, fold = self._get_fit(model) if model else (None, None)
        traced_row = replace(self._create_traced_row(table, {source_table: blocks}, stored_fit), fold=fold)
        runs = [
            study.get_block_run(block) for block in self._filter_origin_blocks(table_blocks)[:1] if table == "splits"
        ]
        return replace(
            traced_row,
            origin_labels=self.read_origin_labels(blocks) if source_table == "labels" else None,
            roles=self.get_roles(stored_fit),
            folds=tuple(self._get_folds()) if table == "splits" else (),
            runs=(*runs, *traced_row.runs),
        )

    def get_roles(self, stored_fit: StoredFit | None = None) -> tuple[RoleAssignment, ...]:
        """Return the origin's role in each fold, using the target and `fit_stride` of `stored_fit`, if any."""
        study = self.study
        split_blocks = self._filter_origin_blocks(study.store_reader.get_blocks(study.get_asset_key("splits")))
        split_blocks = (
            split_blocks
            or [
                block
                for block in study.store_reader.get_blocks(study.get_asset_key("splits"))
                if self.symbol in block.symbols
            ][:1]
        )
        labels = self._read_origin_rows(
            self._filter_origin_blocks(study.store_reader.get_blocks(study.get_asset_key("labels"))), "labels"
        )
        if not split_blocks or labels.is_empty():
            return ()
        target = (
            stored_fit.model_metadata.task.target if stored_fit else SplitsArguments.from_plan(split_blocks[0]).target
        )
        stride = stored_fit.metadata.fit_stride if stored_fit else 1
        explainer = RoleExplainer(
            study.split_plan, study.snapshot.dataset.trading_calendar, study.grid_metadata, labels, target, stride
        )
        return tuple(explainer.explain_roles(self._get_folds(), self._read_origin_rows(split_blocks, "splits")))

    def read_origin_labels(
        self, blocks: Sequence[Block], forecasts: pl.DataFrame | None = None, path_target: str = ""
    ) -> OriginLabels | None:
        """Return the origin's labels in `blocks`, or None if it has none.

        With `forecasts`, only their targets and the plain return at their horizons are returned, plus each step of
        `path_target`.
        """
        if (
            not (origin_blocks := self._filter_origin_blocks(blocks))
            or (rows := self._read_origin_rows(origin_blocks, "labels")).is_empty()
        ):
            return None
        if forecasts is None:
            rows = self.filter_by_horizon(rows)
        else:
            targets = [*forecasts["target"], "return"]
            horizons = forecasts["horizon"].to_list()
            predicate = pl.col("target").is_in(targets) & pl.col("horizon").is_in(horizons)
            rows = rows.filter(predicate | ((pl.col("target") == path_target) & (pl.col("horizon") <= max(horizons))))
        return OriginLabels(
            rows, read_input_lineage(self.study.store_reader, self.study.name, {"labels": origin_blocks})
        )

    def attach_forecast(
        self, traced_row: TracedRow, rows: pl.DataFrame, steps: pl.DataFrame, label_blocks: Sequence[Block]
    ) -> TracedRow:
        """Return `traced_row` with the forecast's `rows`, its `steps` up to `horizon`, and their outcomes.

        A forward row in a sealed holdout gets no outcomes if it was issued, and raises `DataError` otherwise.
        """
        assert traced_row.stored_fit
        rows = self.filter_by_horizon(rows)
        path_target = traced_row.stored_fit.model_metadata.task.target if steps.height else ""
        if rows[0, "role"] == Role.FORWARD and self._is_sealed(traced_row, rows):
            if not traced_row.issued_at:
                raise DataError("This row now lies in a sealed holdout. `purgeline run` brings the study up to date.")
            label_blocks = ()
            note = "It now lies in a sealed holdout, so no outcome or loss is shown."
            traced_row = replace(traced_row, notes=(*traced_row.notes, note))
        caveats = rows["caveat"].drop_nulls().unique() if "caveat" in rows.columns else ()
        return replace(
            traced_row,
            predictions=rows,
            steps=steps.filter(pl.col("step") <= self.horizon) if steps.height and self.horizon else steps,
            origin_labels=self.read_origin_labels(label_blocks, rows, path_target),
            notes=(*traced_row.notes, *(f"Caveat: {caveat}." for caveat in caveats)),
        )

    def filter_by_horizon(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the `rows` at `horizon`, or all of them if it is None. Raise an error if it matches no row."""
        if self.horizon is None:
            return rows
        look_up_name(str(self.horizon), dict.fromkeys(map(str, rows["horizon"])), "--horizon")
        return rows.filter(pl.col("horizon") == self.horizon)

    def _is_sealed(self, traced_row: TracedRow, rows: pl.DataFrame) -> bool:
        end_times = to_time_column(
            traced_row.calendar.get_close_times(traced_row.slot + rows["horizon"].to_numpy().astype(np.int64))
        )
        return bool(rows.select(self.study.build_sealed_mask(end_times).any()).item())

    def _create_traced_row(
        self, table: TraceableTable, blocks_by_table: Mapping[str, Sequence[Block]], stored_fit: StoredFit | None
    ) -> TracedRow:
        study = self.study
        blocks_by_table = {
            name: [block for block in blocks if self.symbol in block.symbols]
            for name, blocks in blocks_by_table.items()
        }
        input_lineage = read_input_lineage(study.store_reader, study.name, blocks_by_table)
        origin_blocks = {name: self._filter_origin_blocks(blocks) for name, blocks in blocks_by_table.items()}
        runs = [study.get_block_run(block) for blocks in origin_blocks.values() for block in blocks]
        bars_key = f"{input_lineage.snapshot.name}/bars"
        bar_blocks = filter_overlapping_blocks(
            study.store_reader.get_input_blocks(next(iter(origin_blocks.values())), bars_key),
            self.symbol,
            -NEVER,
            self.origin - 1,
        )
        runs += [study.get_block_run(block) for block in bar_blocks[-1:]]
        features = get_feature_values(self._read_origin_rows(origin_blocks.get("features", ()), "features"), stored_fit)
        return TracedRow(
            study.name, table, self.symbol, self.origin, input_lineage, tuple(runs), features, stored_fit=stored_fit
        )

    def _get_fit(self, model: str) -> tuple[StoredFit, Fold]:
        """Return the fit of `model` and its fold: the requested fold, or else the last one."""
        fold = self._get_folds()[-1]
        self.study.require_prediction_blocks(model)
        fits = self.study.store_reader.require_manifest(self.study.get_fit_key(model)).blocks
        fit_block = next(block for block in fits if FitArguments.from_plan(block).fold == fold.number)
        return self.study.read_fit(fit_block), fold

    def _get_folds(self) -> Sequence[Fold]:
        folds = {str(fold.number): fold for fold in self.study.split_plan.folds}
        return list(folds.values()) if self.fold is None else [look_up_name(str(self.fold), folds, "--fold")]

    def _explain_missing_forecast(self, model: str) -> str:
        study = self.study
        if not (roles := self.get_roles()) and (reason := explain_excluded_symbol(study, self.symbol)):
            return reason
        if not roles:
            return explain_missing_origin(study, self.symbol, self.origin)
        role = next((assignment for assignment in reversed(roles) if assignment.role != "none"), roles[-1])
        if role.role == Role.FORWARD:
            return "It is a forward row that another study's holdout withholds, or that came after the last forecasts."
        hint = "" if role.role == Role.HOLDOUT else " Only later rows are forecast; `--table splits` traces this one."
        return f"In fold {role.fold} its role is {role.role}: {role.why}.{hint}"

    def _create_missing_row_error(
        self, description: str, blocks: Sequence[Block], table: str, reason: str
    ) -> DataError:
        nearest_origins = describe_nearest_rows(self.study, blocks, table, self.symbol, self.origin)
        message = f"{self.study.name} has no {description} for {self.symbol} at {format_timestamp(self.origin)}."
        return DataError(f"{message} {reason} {nearest_origins}".strip())

    def _filter_origin_blocks(self, blocks: Sequence[Block]) -> list[Block]:
        return filter_overlapping_blocks(blocks, self.symbol, self.origin, self.origin)

    def _read_origin_rows(self, blocks: Sequence[Block], table: str, *predicates: pl.Expr) -> pl.DataFrame:
        return self.study.store_reader.read_table(
            blocks, table, build_origin_predicate(self.symbol, self.origin), *predicates
        )
