"""Evaluates forecasts against their outcomes: calibration tests and paired loss comparisons."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.distributions.levels import find_symmetric_pairs
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.losses import compute_row_losses
from purgeline.ml.scores.quantiles import format_level_name
from purgeline.ml.scores.registry import get_metric
from purgeline.ml.scores.sample import Sample
from purgeline.ml.scores.scorers import get_candidate_losses
from purgeline.ml.scores.significance import compute_diebold_mariano
from purgeline.warehouse.arrays import Floats, to_epoch_microseconds
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.manifest import MIN_ROWS_BY_ROLE
from purgeline.warehouse.store.records import CheckResult

FORECAST_KEYS = ["symbol", "origin", "horizon"]
# Every test in this module is one-sided.
_SIGNIFICANCE_LEVEL = 0.05
# Coverage varies by a few percentage points with the market regime, even for a correct fit.
_CALIBRATION_TOLERANCE = 0.05


@dataclass(frozen=True)
class ForecastsWithOutcomes:
    """One model's forecasts whose outcome is known: the columns of `predictions`, plus `truth` and `direction`."""

    study: Study
    rows: pl.DataFrame

    @classmethod
    def from_forecasts(
        cls, study: Study, model: StudyModel, forecasts: pl.DataFrame, labels: pl.LazyFrame
    ) -> ForecastsWithOutcomes:
        """Join `forecasts` with their known `labels`, on the horizon target of the forecast kind of `model`."""
        target = study.labels[get_forecast_kind(model.task.kind).get_horizon_target(model.task.target)]
        direction_label = study.target if target.signed and study.target.classes and not target.classes else target

        def select_outcomes(name: str, column: str) -> pl.LazyFrame:
            return labels.filter(pl.col("target") == name).select(*FORECAST_KEYS, pl.col("value").alias(column))

        rows = (
            forecasts.lazy()
            .filter(pl.col("target") == target.name)
            .join(select_outcomes(target.name, "truth"), on=FORECAST_KEYS)
        )
        rows = rows.join(select_outcomes(direction_label.name, "direction"), on=FORECAST_KEYS).drop_nulls("truth")
        side = pl.when(target.signed & (pl.col("direction") != 0)).then(pl.col("direction").sign())
        rows = rows.filter(pl.col("truth") != 0) if target.filter else rows
        matured = rows.with_columns(direction=side).sort("origin", "symbol", "horizon").collect()
        return cls(
            study,
            matured.drop(
                column.name
                for column in matured
                if 0 < len(column) == column.null_count() and column.name != "direction"
            ),
        )

    @property
    def has_enough_origins(self) -> bool:
        return self.rows["origin"].n_unique() >= MIN_ROWS_BY_ROLE[Role.VALIDATION]

    def filter_rows(self, predicate: pl.Expr) -> ForecastsWithOutcomes:
        return ForecastsWithOutcomes(self.study, self.rows.filter(predicate))

    def compute_coverage(self) -> tuple[pl.Series, float] | None:
        """Return whether each outcome is in the widest central interval, and that interval's nominal coverage.

        Without a central interval, it is the one between the outermost levels, or below the only level. Returns None
        if the forecasts have no quantiles.
        """
        levels = self.study.settings.levels
        if format_level_name(levels[0]) not in self.rows.columns:
            return None
        if len(levels) == 1:
            return self.rows["truth"] <= self.rows[format_level_name(levels[0])], levels[0]
        low, high = next(iter(find_symmetric_pairs(levels)), (0, -1))
        inside = pl.col("truth").is_between(format_level_name(levels[low]), format_level_name(levels[high]))
        return self.rows.select(inside).to_series(), round(levels[high] - levels[low], 9)

    def check_calibration(self, tolerance: float = _CALIBRATION_TOLERANCE) -> CheckResult:
        """Return a result that fails if the calibration error significantly exceeds `tolerance`.

        The error is that of the interval's coverage or, without an interval, of the confidence of `p_up`.
        """
        if coverage := self.compute_coverage():
            errors = coverage[0].to_numpy() - coverage[1]
            nominal = coverage[1]
            message = f"Its {nominal:.0%} interval held {nominal + errors.mean():.1%} of {len(errors):,} outcomes"
        elif "p_up" in self.rows.columns:
            p_up = self.rows["p_up"].to_numpy()
            is_up = self.rows["truth"].to_numpy() > 0
            nominal = float(np.maximum(p_up, 1 - p_up).mean())
            errors = (is_up - p_up) * np.where(p_up < 0.5, -1, 1)
            message = (
                f"It claimed {nominal:.1%} of its {len(errors):,} calls, and {nominal + errors.mean():.1%} were right"
            )
        else:
            return CheckResult(passed=True, message="It gives no interval or probability to be calibrated.")
        is_miscalibrated = self._is_significantly_positive(np.sign(errors.mean()) * errors - tolerance)
        if is_miscalibrated:
            return CheckResult(passed=False, message=f"{message}: it is not calibrated.")
        return CheckResult(passed=True, message=f"{message}.")

    def compute_paired_losses(self, other: ForecastsWithOutcomes) -> tuple[str, ForecastsWithOutcomes] | None:
        """Return the first loss that this and `other` both support, and their common rows with `loss` and `other_loss`.

        Returns None if they have no row or no loss in common.
        """
        keys = self.rows.select(FORECAST_KEYS).join(
            other.rows.select(FORECAST_KEYS), on=FORECAST_KEYS, how="semi", maintain_order="left"
        )
        if keys.is_empty():
            return None
        model_rows, other_rows = (
            keys.join(forecasts.rows, on=FORECAST_KEYS, maintain_order="left") for forecasts in (self, other)
        )
        for loss in get_candidate_losses(get_metric(self.study.settings.ranking.by)):
            if loss.is_directional or model_rows[0, "target"] == other_rows[0, "target"]:
                pair = [
                    compute_row_losses(self._build_sample(forecasts, model_rows), loss)
                    for forecasts in (model_rows, other_rows)
                ]
                if pair[0] is not None and pair[1] is not None:
                    rows = model_rows.with_columns(loss=pair[0], other_loss=pair[1]).drop_nans(["loss", "other_loss"])
                    return loss.name, ForecastsWithOutcomes(self.study, rows)
        return None

    def check_not_worse(self, other: ForecastsWithOutcomes, other_name: str) -> CheckResult:
        """Return a result that fails if these forecasts are significantly worse than `other` on their common rows."""
        paired = self.compute_paired_losses(other)
        if not paired or not paired[1].has_enough_origins:
            return CheckResult(passed=True, message=f"Too few rows compare it with {other_name}.")
        loss, common = paired
        model_losses = common.rows["loss"].to_numpy()
        other_losses = common.rows["other_loss"].to_numpy()
        is_worse = common._is_significantly_positive(model_losses - other_losses)
        message = f"Its skill in {loss} over {other_name} was {1 - model_losses.sum() / other_losses.sum():+.2%}"
        if is_worse:
            return CheckResult(passed=False, message=f"{message}: it is significantly worse.")
        return CheckResult(passed=True, message=f"{message}.")

    def _build_sample(self, forecasts: pl.DataFrame, outcomes: pl.DataFrame) -> Sample:
        """Return `forecasts` as a single-horizon sample, scaled by the RMS of each horizon's `outcomes`."""
        levels = self.study.settings.levels
        names = [format_level_name(level) for level in levels]

        def get_column(rows: pl.DataFrame, name: str) -> Floats | None:
            return rows[name].cast(pl.Float64).to_numpy()[:, None] if name in rows.columns else None

        quantiles = forecasts.select(names).to_numpy()[:, None] if names[0] in forecasts.columns else None
        unit = outcomes.select(pl.col("truth").pow(2).mean().sqrt().over("horizon").replace(0, 1)).to_numpy()
        return Sample(
            Forecast(get_column(forecasts, "point"), quantiles, get_column(forecasts, "p_up")),
            {},
            outcomes.select("truth").to_numpy(),
            unit,
            levels,
            make_day_bootstrap(self.study, outcomes["origin"]),
            direction=get_column(outcomes, "direction"),
        )

    def _is_significantly_positive(self, values: Floats) -> bool:
        """Return whether the mean of `values` is significantly above zero.

        Values are averaged per origin. Origins within a day, or with overlapping labels, are treated as autocorrelated.
        """
        origin_indices = np.unique(to_epoch_microseconds(self.rows["origin"]), return_inverse=True)[1]
        series = np.bincount(origin_indices, values) / np.bincount(origin_indices)
        study = self.study
        label_overlap = -(-study.horizons[-1] // study.stride) - 1
        # In a short series, a full day would leave the test too few degrees of freedom to reject anything.
        day_overlap = min(study.calendar.slots_per_day // study.stride - 1, len(series) // 16)
        test = compute_diebold_mariano(series, max(label_overlap, day_overlap))
        return bool(series.mean() > 0 and (not test.variance or test.p_value / 2 < _SIGNIFICANCE_LEVEL))
