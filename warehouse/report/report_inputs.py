"""The data that a report is rendered from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from operator import not_
from typing import Annotated

import polars as pl
from pydantic import BaseModel, Field

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.report.figures.rendering import DeferredFrame
from purgeline.warehouse.report.formatting import format_metric_name
from purgeline.warehouse.report.leaderboard import is_leaky, select_metric_rows, select_pooled_scores
from purgeline.warehouse.report.metric_info import MetricFinder, MetricInfo
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest
from purgeline.warehouse.timestamps import format_duration


class LedgerSummary(BaseModel):
    """What the ledger records about a study's rows.

    `reads` lists the holdout reads, and is None if there is no holdout. `tried` counts the configurations tried on the
    validation rows. `results` lists every result with the same comparison key as this study's.
    `is_incomplete` is true if ledger entries on those rows may have been lost, so that both counts are lower bounds.
    """

    reads: list[str] | None
    tried: int
    results: list[tuple[str, str, datetime, float, float | None, float | None]]
    is_incomplete: Annotated[bool, Field(exclude_if=not_)] = False

    @property
    def opening_count(self) -> int:
        """The number of `reads` that are holdout openings."""
        return sum(" opened it for " in read for read in self.reads or ())

    def format_sentences(self) -> list[str]:
        """Return one sentence on the number of configurations tried and one on the holdout reads."""
        trial_sentence = (
            f"{self.tried} configuration{'s have' if self.tried != 1 else ' has'} been tried on these validation rows."
        )
        if self.is_incomplete:
            trial_sentence = f"Ledger entries were lost, so these counts are lower bounds. {trial_sentence}"
        if not self.reads:
            return [
                trial_sentence,
                "The study has no holdout." if self.reads is None else "The holdout is sealed: 0 reads.",
            ]
        return [trial_sentence, f"The holdout has had {len(self.reads)} read{'s' if len(self.reads) > 1 else ''}."]

    def to_results_frame(self, metric: str) -> pl.DataFrame:
        """Return `results` as a table, with the score column named `metric`."""
        schema = {"model": pl.String(), "study": pl.String(), "first run": TIME}
        return pl.DataFrame(
            self.results, {**schema, **dict.fromkeys((metric, "low", "high"), pl.Float64)}, orient="row"
        )


class DataQualitySummary(BaseModel):
    """Ingestion counts, and the results of the asset checks upstream of the report.

    `left_out` counts the rejected rows by reason. Each of `warnings` is (asset, check, message).
    """

    rows_read: int
    bars: int
    left_out: dict[str, int]
    passed: int
    warnings: list[tuple[str, str, str]]


@dataclass(frozen=True)
class ReportData:
    """All inputs of a report. A table that the study does not have is an empty frame.

    `boards` maps a role to its leaderboard. `models` maps a model name to its description and feature count, and
    `failed` maps one to the reason why it has no forecasts. `scored(model, one_symbol)` reads a model's validation
    forecasts, each with its outcome as `value`. `probable_leaks` maps a model name to the evidence against it, and
    each of `skipped_controls` is a sentence that gives the reason.
    """

    study: str
    simulated: bool
    interval: int
    baselines: Sequence[str]
    ranking_metric: MetricInfo
    find_metric: MetricFinder
    boards: Mapping[str, pl.DataFrame]
    metrics: pl.DataFrame
    split_plan: SplitPlan
    periods: pl.DataFrame
    ledger_summary: LedgerSummary
    failed: Mapping[str, str]
    probable_leaks: Mapping[str, str]
    skipped_controls: Sequence[str]
    checks: DataQualitySummary
    coverage: pl.DataFrame
    scored: Callable[[str, bool], pl.DataFrame]
    significance: pl.DataFrame
    backtests: pl.DataFrame
    controls: pl.DataFrame
    training: pl.DataFrame
    importances: pl.DataFrame
    protocol: Mapping[str, str]
    models: Mapping[str, tuple[str, int]]
    features: Sequence[Feature]

    @property
    def validation_board(self) -> pl.DataFrame:
        return self.boards[Role.VALIDATION]

    @property
    def leader(self) -> str:
        return str(self.validation_board[0, "model"])

    @property
    def is_leaky_control(self) -> bool:
        return is_leaky(self.validation_board)

    @cached_property
    def is_path_study(self) -> bool:
        return "crps" in self.metrics["metric"]

    @cached_property
    def validation_scores(self) -> pl.DataFrame:
        """The validation scores, pooled over folds."""
        return self.metrics.filter(pl.col("role") == Role.VALIDATION, pl.col("fold").is_null())

    @cached_property
    def ranking_scores(self) -> pl.DataFrame:
        """The rows of `validation_scores` for the ranking metric."""
        return select_metric_rows(self.validation_scores, self.ranking_metric.name, self.baselines[0])

    @property
    def ranking_label(self) -> str:
        words = format_metric_name(self.ranking_metric.name)
        return f"{words} over {self.baselines[0]}" if self.ranking_metric.is_relative else words

    def format_horizon(self, horizon: int) -> str:
        """Format `horizon`, a number of bars, as a duration."""
        return format_duration(horizon * self.interval)

    def select_top_models(self, rows: pl.DataFrame, count: int) -> pl.DataFrame:
        """Return the `rows` of the best `count` models that have any, in leaderboard order."""
        models = self.validation_board.select("model").join(rows, "model", "semi", maintain_order="left").head(count)
        return models.join(rows, "model", maintain_order="left_right")

    def defer_rows(self, models: Sequence[str], read: Callable[[], pl.DataFrame]) -> DeferredFrame:
        """Wrap `read`, which derives rows from the validation forecasts of `models`, for lazy evaluation.

        The version is a hash of their scores, because the forecasts cannot change without changing a score.
        """
        scores = self.validation_scores.filter(pl.col("model").is_in(models))
        return DeferredFrame(compute_digest(models, self.split_plan, compute_frame_digest(scores)), read)

    def pivot_pooled_scores(self, metrics: Sequence[str]) -> pl.DataFrame:
        """Return a column for each of the validation `metrics` that any model has, with models in leaderboard order."""
        table = self.validation_board.select("model")
        scores = select_pooled_scores(self.validation_scores)
        for metric in metrics:
            if (metric_scores := select_metric_rows(scores, metric, self.baselines[0])).height:
                table = table.join(
                    metric_scores.select("model", pl.col("value").alias(metric)),
                    on="model",
                    how="left",
                    maintain_order="left",
                )
        return (
            table.filter(pl.any_horizontal(False, pl.exclude("model").is_not_null()))
            if table.width > 1
            else pl.DataFrame()
        )
