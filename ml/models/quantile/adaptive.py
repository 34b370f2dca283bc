"""Adaptive quantile head: fine-tuning on the newest rows, and rolling conformal recalibration of its intervals."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from purgeline.ml.arrays import Bools, Floats
from purgeline.ml.distributions.levels import (
    estimate_standard_deviation,
    find_symmetric_pairs,
    has_only_central_intervals,
)
from purgeline.ml.models.contract import Examples, Forecast, History, Inputs, Needs, Task
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.ml.models.quantile.head_params import HeadParams

# The grid of log scale factors at which coverage is measured. It is interpolated linearly between them.
_LOG_SCALE_GRID = np.linspace(-0.7, 0.7, 15)
# The same for the shift of a single level, as a fraction of its distance from the median of a normal distribution.
_SHIFT_GRID = np.linspace(-1.25, 1.25, 21)
_MIN_NORMAL_SCORE = 0.5
_FINAL_LEARNING_RATE_FACTOR = 0.3


class AdaptiveParams(HeadParams):
    final_epochs: int = Field(2, ge=0, description="More epochs, on the fit and stop rows together")
    conformal_days: int = Field(
        90, ge=0, le=3650, description="Lookback over which coverage is measured; 0 disables recalibration"
    )
    conformal_prior: float = Field(
        200, gt=0, description="The number of one-bar outcomes at which half the adjustment applies"
    )


class AdaptiveHead(QuantileHeadModel):
    """An ensemble of quantile heads whose intervals are rescaled by the coverage of their past forecasts."""

    type_id = "purgeline.ml.models.quantile.adaptive.AdaptiveHead"
    params_type = AdaptiveParams
    params: AdaptiveParams
    behavior_version = 2

    @classmethod
    def get_behavior_version(cls, task: Task, symbol_count: int) -> int:
        # Version 1 paired levels by index, which is the same for central intervals around the median.
        return 1 if has_only_central_intervals(task.levels) else cls.behavior_version

    def needs(self) -> Needs:
        return replace(super().needs(), history=self.params.conformal_days * self.task.bars_per_day)

    def fit(self, fit: Examples, stop: Examples) -> None:
        """Train with early stopping, then fine-tune on `fit` and `stop` together, since `stop` has the newest rows."""
        super().fit(fit, stop)
        params = self.params
        best_epoch = min(self.training_log, key=lambda entry: entry["stop_loss"])["step"]
        if params.final_epochs and best_epoch:
            overrides = {
                "epochs": params.final_epochs,
                "learning_rate": _FINAL_LEARNING_RATE_FACTOR * params.learning_rate,
            }
            self.train(
                self.load_trained_network(),
                _concatenate_examples(fit, stop),
                None,
                params.model_copy(update=overrides),
                stage=1,
            )

    def predict(self, inputs: Inputs) -> Forecast:
        quantiles = self.compute_network_outputs(inputs)
        if inputs.history is None:
            return Forecast(quantiles=quantiles)
        recalibrate = self._rescale_intervals if has_only_central_intervals(self.task.levels) else self._shift_levels
        past_quantiles = self.compute_network_outputs(inputs.history.inputs)
        return Forecast(quantiles=np.sort(recalibrate(quantiles, inputs.history, past_quantiles)))

    def _rescale_intervals(self, quantiles: Floats, history: History, past_quantiles: Floats) -> Floats:
        """Scale each central interval about the median, so that it has its nominal coverage on `history`."""
        levels = self.task.levels
        target = history.target
        log_scale = np.zeros_like(quantiles)
        for low, high in find_symmetric_pairs(levels):
            candidates = (_rescale_quantiles(past_quantiles, candidate) for candidate in _LOG_SCALE_GRID)
            is_covered = np.stack(
                [(bounds[..., low] <= target) & (target <= bounds[..., high]) for bounds in candidates], axis=-1
            )
            log_scale[..., low] = log_scale[..., high] = self._estimate_adjustment(
                history, _LOG_SCALE_GRID, is_covered, levels[high] - levels[low]
            )
        return _rescale_quantiles(quantiles, log_scale)

    def _shift_levels(self, quantiles: Floats, history: History, past_quantiles: Floats) -> Floats:
        """Shift each level but the median, so that it has its nominal breach rate on `history`."""
        levels = self.task.levels
        scale, past_scale = (
            estimate_standard_deviation(values, levels, self.state["unit"]) for values in (quantiles, past_quantiles)
        )
        shifted = quantiles.copy()
        for index, level in enumerate(levels):
            if level != 0.5:
                grid = _SHIFT_GRID * max(abs(ndtri(level)), _MIN_NORMAL_SCORE)
                is_below = np.stack(
                    [history.target <= past_quantiles[..., index] + shift * past_scale for shift in grid], axis=-1
                )
                shifted[..., index] += scale * self._estimate_adjustment(history, grid, is_below, level)
        return shifted

    def _estimate_adjustment(self, history: History, grid: Floats, is_covered: Bools, coverage: float) -> Floats:
        """Return the value (rows, horizons) within `grid` at which `coverage` is reached on `history`, shrunk to 0.

        `is_covered` (past rows, horizons, grid) rises along `grid`. This is split conformal prediction on a rolling
        window.
        """
        covered_count = history.sum_over_window(1.0 * is_covered)
        outcome_count = history.sum_over_window(1.0 * ~np.isnan(history.target))
        expected_count = coverage * outcome_count[..., None]
        segment_fractions = np.clip(
            (expected_count - covered_count[..., :-1]) / np.maximum(np.diff(covered_count), 1e-9), 0, 1
        )
        # Outcomes at longer horizons overlap, so their effective sample size is smaller.
        effective_count = outcome_count / np.sqrt(self.task.horizons)
        shrinkage_weight = effective_count / (effective_count + self.params.conformal_prior)
        return np.asarray(shrinkage_weight * (grid[0] + (segment_fractions * np.diff(grid)).sum(axis=-1)))


def _rescale_quantiles(quantiles: Floats, log_scale: Floats | float) -> Floats:
    centre = quantiles[..., quantiles.shape[-1] // 2, None]
    return centre + np.exp(log_scale) * (quantiles - centre)


def _concatenate_examples(first: Examples, second: Examples) -> Examples:
    def concatenate_fields(left: object, right: object, *names: str) -> dict[str, Any]:
        return {name: np.concatenate([getattr(left, name), getattr(right, name)]) for name in names}

    inputs = replace(first.inputs, **concatenate_fields(first.inputs, second.inputs, "symbol", "origin", "features"))
    if tokens := inputs.tokens:
        token_fields = concatenate_fields(
            tokens, second.inputs.tokens, "directory_indices", "window_indices", "digests", "statistics"
        )
        inputs = replace(inputs, tokens=replace(tokens, **token_fields))
    labels = {name: np.concatenate([values, second.labels[name]]) for name, values in first.labels.items()}
    return Examples(inputs, np.concatenate([first.target, second.target]), labels)
