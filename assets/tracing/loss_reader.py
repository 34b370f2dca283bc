"""The predictions of one model in one role, each with the loss that a metric aggregates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.assets.model_io.kinds.forecast_kind import (
    StoredLossKind,
)
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.assets.tracing.row_losses import build_loss_inputs
from purgeline.assets.tracing.study_reader import StudyReader
from purgeline.ml.scores.registry import find_metric
from purgeline.ml.scores.scorers import get_candidate_losses
from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.fit_metadata import TaskMetadata
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.step_records import SplitsArguments
from purgeline.warehouse.store.records import Block

ORIGIN_KEY_COLUMNS = ["fold", "symbol", "origin"]
_LABEL_KEY_COLUMNS = ["symbol", "origin", "horizon"]


@dataclass(frozen=True)
class MetricLossReader:
    """Computes the per-row losses of a metric that is stored in `block`.

    A row's `loss` is averaged over its horizons. The mean of the losses, weighted by `weight`, equals the metric's.
    """

    study: StudyReader
    block: Block
    model: str
    role: str

    @cached_property
    def prediction_blocks(self) -> list[Block]:
        if self.role == Role.HOLDOUT:
            return [self.block]
        return [
            block
            for block in self.study.get_input_blocks([self.block], "predictions")
            if ModelArguments.from_plan(block).model == self.model
        ]

    @cached_property
    def task(self) -> TaskMetadata:
        fits = self.study.store_reader.get_input_blocks(self.prediction_blocks[:1], self.study.get_fit_key(self.model))
        return self.study.read_fit(fits[0]).model_metadata.task

    def compute_losses(self, origins: pl.DataFrame, metric: str, horizon: int | None) -> tuple[str, pl.DataFrame]:
        """Return the name of the loss of `metric`, and a row for each of `origins` that has that loss.

        The columns are `ORIGIN_KEY_COLUMNS`, `horizon`, `loss`, `severity` and `weight`.
        """
        if isinstance(kind := get_forecast_kind(self.task.kind), StoredLossKind):
            return self._select_stored_losses(kind, origins, metric, horizon)
        rows = self._read_forecasts(self.task.target).join(
            origins.select(ORIGIN_KEY_COLUMNS), ORIGIN_KEY_COLUMNS, "semi"
        )
        rows = rows if horizon is None else rows.filter(pl.col("horizon") == horizon)
        name, rows = self._compute_horizon_losses(rows, metric, pooled=horizon is None)
        rows = rows.filter(pl.col("loss").is_not_nan())
        # Each horizon has the same total weight, as in the metric, however few of its outcomes are known.
        rows = rows.with_columns(weight=1 / pl.len().over("horizon")).sort("loss", "severity", "horizon")
        return name, rows.group_by(ORIGIN_KEY_COLUMNS).agg(
            pl.col("horizon", "severity").last(),
            pl.sum("weight"),
            loss=pl.col("loss").dot(pl.col("weight")) / pl.sum("weight"),
        )

    def join_forecasts(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the forecast and `outcome` at each row's `horizon`. For a path model, these are of the return."""
        target = get_forecast_kind(self.task.kind).get_horizon_target(self.task.target)
        predicate = pl.col("origin").is_in(rows["origin"].to_list())
        rows = rows.join(
            self._read_forecasts(target, predicate), [*ORIGIN_KEY_COLUMNS, "horizon"], "left", maintain_order="left"
        )
        return rows.with_columns(outcome=self._read_outcomes(rows, target))

    def _compute_horizon_losses(self, rows: pl.DataFrame, metric: str, pooled: bool) -> tuple[str, pl.DataFrame]:
        observed = self._read_outcomes(rows, self.task.target, filtered=True).to_numpy()
        for loss in get_candidate_losses(find_metric(metric)):
            direction = self._read_directions(rows) if loss.is_directional else None
            returns = self._read_outcomes(rows, "return").to_numpy() if loss.is_directional else None
            inputs = build_loss_inputs(rows, self.task.levels, observed, direction, returns)
            if (values := loss.compute(inputs)) is None:
                continue
            severity = loss.compute_severity(inputs) if loss.compute_severity else None
            rows = rows.with_columns(loss=values[:, 0], severity=0.0 if severity is None else severity[:, 0])
            if pooled and loss.unit_power:
                rows = rows.with_columns(pl.col("loss") / self._read_target_stds(rows) ** loss.unit_power)
                return f"{loss.trace_name} in training standard deviations", rows
            return loss.trace_name, rows
        raise DataError(f"The forecasts of model {self.model!r} have no row loss for metric {metric!r}.")

    def _read_directions(self, rows: pl.DataFrame) -> Floats:
        """Return the sign of each row's outcome, or NaN where it is not scored.

        A class target, of the model or else of the study, is preferred because it applies the filter.
        """
        split_block = self.study.require_blocks("splits")[0]
        class_targets = [
            name
            for name in (self.task.target, SplitsArguments.from_plan(split_block).target)
            if self._label_metadata[name].unit == "class"
        ]
        target = [*class_targets, self.task.target][0]
        outcomes = self._read_outcomes(rows, target).to_numpy()
        return np.where(outcomes == 0, np.nan, np.sign(outcomes))

    def _read_target_stds(self, rows: pl.DataFrame) -> pl.Series:
        """Return the training standard deviation for each row's fold and horizon. Holdout rows use the last fold."""
        keys = [key for key in self.block.inputs if "/models/" in key]
        model_keys = [key for key in keys if self.role == Role.HOLDOUT and key == self.study.get_fit_key(self.model)]
        fits = self.study.store_reader.read_table(
            self.study.store_reader.get_input_blocks([self.block], (model_keys or keys)[0]), "fits"
        )
        folds = rows.select("horizon", pl.col("fold").clip(upper_bound=max(fits["fold"])))
        return folds.join(fits, ["fold", "horizon"], "left", maintain_order="left")["target_std"]

    def _select_stored_losses(
        self, kind: StoredLossKind, origins: pl.DataFrame, metric: str, horizon: int | None
    ) -> tuple[str, pl.DataFrame]:
        rows, stored_losses = self._read_stored_losses(origins)
        horizons = self._read_forecasts(kind.get_horizon_target(self.task.target))["horizon"].unique().sort().to_list()
        losses = kind.select_metric_losses(stored_losses, metric, horizon, horizons)
        return losses.name, rows.with_columns(
            horizon=pl.lit(losses.horizon, pl.Int32),
            loss=losses.values.astype(np.float64),
            severity=losses.severity,
            weight=1.0,
        ).filter(pl.col("loss").is_not_nan())

    def _read_stored_losses(self, origins: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, Floats]]:
        from safetensors.numpy import load_file

        store_reader = self.study.store_reader
        if self.role == Role.HOLDOUT:
            rows = origins
            parts = [load_file(store_reader.get_file_path(self.block, f"losses-{self.model}.safetensors"))]
        else:
            blocks = [
                block
                for block in self.study.get_input_blocks([self.block], "losses")
                if ModelArguments.from_plan(block).model == self.model
            ]
            rows = (
                store_reader.read_table(blocks, "losses")
                .select(ORIGIN_KEY_COLUMNS)
                .with_row_index("row_index")
                .join(origins, ORIGIN_KEY_COLUMNS, "semi")
            )
            parts = [load_file(store_reader.get_file_path(block, "losses.safetensors")) for block in blocks]
        names = [name for name in parts[0] if all(name in part for part in parts)]
        row_indices = rows["row_index"].to_numpy()
        return rows.select(ORIGIN_KEY_COLUMNS), {
            name: np.concatenate([part[name] for part in parts])[row_indices] for name in names
        }

    def _read_forecasts(self, target: str, *predicates: pl.Expr) -> pl.DataFrame:
        model_predicates = pl.col("model") == self.model, pl.col("role") == self.role, pl.col("target") == target
        return self.study.store_reader.read_table(self.prediction_blocks, "predictions", *model_predicates, *predicates)

    @cached_property
    def _label_blocks(self) -> list[Block]:
        return self.study.get_input_blocks([self.block], "labels")

    @cached_property
    def _label_metadata(self) -> dict[str, ColumnMetadata]:
        return {
            label.name: label for label in self.study.store_reader.read_table_metadata(self._label_blocks[0]).columns
        }

    def _read_outcomes(self, rows: pl.DataFrame, target: str, filtered: bool = False) -> pl.Series:
        """Return the `target` label of each of `rows`. With `filtered`, labels that the filter excludes are null."""
        predicates = pl.col("target") == target, pl.col("origin").is_between(rows["origin"].min(), rows["origin"].max())
        labels = self.study.store_reader.read_table(
            self._label_blocks, "labels", *predicates if rows.height else [pl.lit(False)]
        )
        values = rows.select(_LABEL_KEY_COLUMNS).join(labels, _LABEL_KEY_COLUMNS, "left", maintain_order="left")[
            "value"
        ]
        return values.replace(0, None) if filtered and self._label_metadata[target].filter else values
