"""The monitoring asset: rolling skill and coverage of issued forecasts, and feature drift."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    StepSummary,
    UnpublishedVersion,
    get_content_digests,
)
from purgeline.assets.steps.serving.drift import check_drift, compute_drift
from purgeline.assets.steps.serving.forecast_evaluation import FORECAST_KEYS, ForecastsWithOutcomes
from purgeline.assets.steps.serving.forecasts import ForecastsStep
from purgeline.assets.steps.serving.forward_origins import exclude_sealed_origins, get_forward_seals
from purgeline.assets.steps.serving.step_records import MonitoringNotes
from purgeline.assets.steps.training.predictions import filter_blocks_by_model
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.store.file_names import PERCENTILES_FILE
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest
from purgeline.warehouse.timestamps import NEVER, to_microseconds

_MIN_WINDOW = timedelta(days=30)
_CHECK_DESCRIPTIONS = {
    "rolling_skill": "Recent issued forecasts are not significantly worse than the baseline's.",
    "rolling_coverage": "Recent issued forecasts are calibrated.",
    "feature_drift": "Recent features lie mostly within their range in training.",
}
_DAILY_SCHEMA = pl.Schema(
    {
        "day": pl.Date,
        "n": pl.Int64,
        **dict.fromkeys(("loss", "baseline_loss", "coverage", "rolling_skill", "rolling_coverage"), pl.Float64),
    }
)


class MonitoringStep(Step):
    """Scores issued forecasts as they mature. If an origin has several, only the first issued is scored."""

    table = "monitoring"
    time_column_name = None
    uses_all_cores = True

    def __init__(self, forecasts: ForecastsStep) -> None:
        self.served = forecasts.served
        self.tables = forecasts.tables
        self.study = forecasts.served.study
        self.window = max(_MIN_WINDOW, timedelta(microseconds=self.served.min_evaluation_duration))
        self.predictions = self.served.metrics.predictions
        super().__init__(
            f"{self.study.name}/monitoring",
            "Issued forecasts scored as they mature, by day, and each feature's drift from training.",
            [forecasts, *forecasts.parents],
            {"baseline": self.study.baselines[0], "window": self.window},
        )

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        split_plan = self.served.get_split_plan(context)
        archive = self.served.get_archive(context.root)
        span = self.study.calendar.get_origin_bar_span(to_microseconds(split_plan.refit_anchor), NEVER)
        steps = (self.tables.labels, self.tables.features, self.predictions)
        inputs: dict[Step, list[Block]] = {
            step: context.get_current_manifest(step).find_overlapping_blocks(split_plan.universe, *span)
            for step in steps
        }
        inputs[self.predictions] = filter_blocks_by_model(inputs[self.predictions], self.study.baselines[0])
        champion = archive.read_promotions().champion
        issued = (
            [batch_directory.name for batch_directory in archive.list_batch_directories()],
            champion and champion.content,
        )
        yield self.make_plan(
            self.table, [get_content_digests(*inputs.values()), issued, get_forward_seals(context, self.served)], inputs
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        pending_result = CheckResult(passed=True, message="Too few forward rows have matured to tell.")
        skill_result = coverage_result = drift_result = pending_result
        tables = {self.table: pl.DataFrame(schema=_DAILY_SCHEMA)}
        if matured := self._load_matured_forecasts(context, plan):
            model_forecasts, baseline = matured
            recent = model_forecasts.filter_rows(pl.col("origin") > pl.col("origin").max() - self.window)
            if recent.has_enough_origins:
                skill_result = recent.check_not_worse(baseline, self.study.baselines[0])
                coverage_result = recent.check_calibration()
            tables[self.table] = _compute_daily_metrics(model_forecasts, baseline, self.window)
        if (drift := self._compute_recent_drift(context, plan)) is not None:
            tables["drift"] = drift
            drift_result = check_drift(drift)
        notes = MonitoringNotes(
            rolling_skill=skill_result, rolling_coverage=coverage_result, feature_drift=drift_result
        )
        return BuildResult(tables, notes=notes.to_dict())

    def _filter_forward_rows(self, context: Context, rows: pl.LazyFrame) -> pl.DataFrame:
        """Return the `rows` of the universe that follow the study's holdout and are in no other holdout."""
        split_plan = self.served.get_split_plan(context)
        forward_rows = rows.filter(
            pl.col("origin") >= split_plan.refit_anchor, pl.col("symbol").is_in(split_plan.universe)
        ).collect()
        unsealed_origins = exclude_sealed_origins(
            self.served, forward_rows.select("symbol", "origin").unique(), get_forward_seals(context, self.served)
        )
        return forward_rows.join(unsealed_origins, on=["symbol", "origin"], how="semi", maintain_order="left")

    def _load_matured_forecasts(
        self, context: Context, plan: BlockPlan
    ) -> tuple[ForecastsWithOutcomes, ForecastsWithOutcomes] | None:
        """Return the matured forecasts of all versions of the champion's model, and those of the baseline."""
        archive = self.served.get_archive(context.root)
        study = self.study
        issued = archive.scan_forecasts()
        champion = archive.read_promotions().champion
        if (
            issued is None
            or not champion
            or not context.store.get_table_paths(context.get_input_blocks(plan, self.predictions), "predictions")
        ):
            return None
        first_issued = issued.filter(pl.col("model") == champion.model).unique([*FORECAST_KEYS, "target"], keep="first")
        labels = context.scan_input(plan, self.tables.labels)
        baseline = study.models[study.baselines[0]]
        return (
            ForecastsWithOutcomes.from_forecasts(
                study, study.models[champion.model], self._filter_forward_rows(context, first_issued), labels
            ),
            ForecastsWithOutcomes.from_forecasts(
                study, baseline, self._filter_forward_rows(context, context.scan_input(plan, self.predictions)), labels
            ),
        )

    def _compute_recent_drift(self, context: Context, plan: BlockPlan) -> pl.DataFrame | None:
        archive = self.served.get_archive(context.root)
        blocks = context.get_input_blocks(plan, self.tables.features)
        if not (champion := archive.read_promotions().champion) or not any(block.rows for block in blocks):
            return None
        names = [feature.name for feature in self.study.models[champion.model].features if not feature.is_time_only]
        start = max(block.last or 0 for block in blocks) - to_microseconds(self.window)
        rows = context.scan_input(plan, self.tables.features).filter(pl.col("origin").to_physical() > start)
        recent = self._filter_forward_rows(context, rows.select("symbol", "origin", *names))
        # A slowly varying feature is nearly constant over a few days, so half a window is the minimum.
        if recent.is_empty() or 2 * np.ptp(to_epoch_microseconds(recent["origin"])) < to_microseconds(self.window):
            return None
        percentiles = pl.read_ipc((archive.get_fit_directory(champion.content) / PERCENTILES_FILE).read_bytes())
        return compute_drift(recent, percentiles, names)

    def get_checks(self) -> list[AssetCheck]:
        def make_result_reader(name: str) -> Callable[[UnpublishedVersion], CheckResult]:
            return lambda version: getattr(MonitoringNotes.from_block(version.manifest.blocks[0]), name)

        return [
            AssetCheck(name, description, make_result_reader(name), blocking=False)
            for name, description in _CHECK_DESCRIPTIONS.items()
        ]

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        days = context.scan_table(manifest.blocks, self.table).collect()
        rolling = days.tail(1).select("rolling_skill", "rolling_coverage").unpivot().drop_nulls()
        return StepSummary(metrics=dict(rolling.rows()), tables={"latest_days": days.tail(7)})


def _compute_daily_metrics(
    model_forecasts: ForecastsWithOutcomes, baseline: ForecastsWithOutcomes, window: timedelta
) -> pl.DataFrame:
    if not (paired := model_forecasts.compute_paired_losses(baseline)):
        return pl.DataFrame(schema=_DAILY_SCHEMA)
    common = paired[1]
    inside = coverage[0].cast(pl.Float64) if (coverage := common.compute_coverage()) else pl.lit(None, pl.Float64)
    days = common.rows.with_columns(inside=inside).group_by(day=pl.col("origin").dt.date(), maintain_order=True)
    means = days.agg(n=pl.len(), loss=pl.mean("loss"), baseline_loss=pl.mean("other_loss"), coverage=pl.mean("inside"))

    def compute_rolling_sum(values: pl.Expr) -> pl.Expr:
        return (pl.col("n") * values).rolling_sum_by("day", window)

    return means.with_columns(
        rolling_skill=1 - compute_rolling_sum(pl.col("loss")) / compute_rolling_sum(pl.col("baseline_loss")),
        rolling_coverage=compute_rolling_sum(pl.col("coverage")) / compute_rolling_sum(pl.lit(1)),
    ).cast(_DAILY_SCHEMA)
