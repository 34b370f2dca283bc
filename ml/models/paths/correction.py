"""Base class of the models that learn a correction to a base path forecast from the origin's features."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params, Task
from purgeline.ml.models.paths.inputs import PATH_LABEL_KINDS
from purgeline.ml.models.paths.scale_regression import compute_scale_multiplier, fit_scale
from purgeline.ml.models.paths.volatility import Seasonal

CORRECTION_COMPONENTS = ("drift", "size")
_SEGMENT_STARTS = np.array([0, 1, 5, 15, 30, 60, 120, 240])
# Both limits are in units of the base forecast's scale.
_MAX_ABS_RESIDUAL = 5.0
_SIZE_OFFSET = 0.2
_BASE_KEY_PREFIX = "base_"


class CorrectionParams(Params):
    parent: str | None = Field(None, description="The path model to correct; by default, a `seasonal` of its own")


@dataclass(frozen=True)
class TrainingData:
    """`features` (rows, names), and the `targets` (rows, segments) of one component, which are NaN where unknown."""

    features: Floats
    targets: Floats


class CorrectionModel(ArrayModel):
    """For each segment of the path, learns the mean return and the log mean absolute return, in base scales.

    The shrinkage of each correction and the degrees of freedom are then estimated on the `stop` rows.
    """

    params_type: ClassVar[type[Params]] = CorrectionParams
    params: CorrectionParams

    def __init__(self, params: Params, task: Task) -> None:
        super().__init__(params, task)
        self.seasonal_model = Seasonal(Params(), task)

    @abstractmethod
    def fit_correction_component(self, component: str, fit: TrainingData, stop: TrainingData) -> Floats:
        """Fit the regression for `component` ("drift" or "size"), and return its feature importances."""

    @abstractmethod
    def predict_component(self, component: str, features: Floats) -> Floats:
        """Return the prediction of `component` from `features`, with shape (rows, segments)."""

    def needs(self) -> Needs:
        if self.params.parent:
            return Needs(kinds=PATH_LABEL_KINDS, parents=(self.params.parent,))
        return Needs(features=self.seasonal_model.needs().features, kinds=PATH_LABEL_KINDS)

    def fit(self, fit: Examples, stop: Examples) -> None:
        self.state = {}
        step_count = fit.target.shape[1]
        if not self.params.parent:
            self.seasonal_model.fit(fit, stop)
            self.state = {_BASE_KEY_PREFIX + name: values for name, values in self.seasonal_model.state.items()}
        residuals = [self._compute_residuals(examples) for examples in (fit, stop)]
        importances = {}
        for component, fit_targets, stop_targets in zip(
            CORRECTION_COMPONENTS, *map(_compute_segment_targets, residuals), strict=True
        ):
            datasets = TrainingData(fit.inputs.features, fit_targets), TrainingData(stop.inputs.features, stop_targets)
            importances[component] = self.fit_correction_component(component, *datasets)
        self.importances = dict(zip(fit.inputs.names, importances["size"].tolist(), strict=True))
        drift, size = self._predict_corrections(stop.inputs, step_count)
        self.state["trust"] = _estimate_drift_shrinkage(drift, residuals[1])
        self.state |= fit_scale(residuals[1] - self.state["trust"] * drift, [size])

    def predict(self, inputs: Inputs) -> Forecast:
        base = self._predict_base(inputs)
        drift, size = self._predict_corrections(inputs, base.mu.shape[1])
        scale = base.scale * compute_scale_multiplier(self.state["coefficients"], [size])
        mu = base.mu + base.scale * self.state["trust"] * drift
        return Forecast(steps=Steps(mu, scale, np.full_like(scale, self.state["df"][0]), loadings=base.loadings))

    def load(self, folder: Path) -> None:
        super().load(folder)
        self.seasonal_model.state = {
            name.removeprefix(_BASE_KEY_PREFIX): values
            for name, values in self.state.items()
            if name.startswith(_BASE_KEY_PREFIX)
        }

    def _predict_base(self, inputs: Inputs) -> Steps:
        parent = self.params.parent
        if (steps := (inputs.parents[parent] if parent else self.seasonal_model.predict(inputs)).steps) is None:
            raise ModelError(f"`parent: {parent}` forecasts no path. Name a path model, such as seasonal-har.")
        return steps

    def _compute_residuals(self, examples: Examples) -> Floats:
        base = self._predict_base(examples.inputs)
        return (examples.target - base.mu) / base.scale

    def _predict_corrections(self, inputs: Inputs, step_count: int) -> list[Floats]:
        """Return the drift and size corrections, each with shape (rows, `step_count`)."""
        segment = np.searchsorted(get_segment_starts(step_count), np.arange(step_count), side="right") - 1
        return [self.predict_component(component, inputs.features)[:, segment] for component in CORRECTION_COMPONENTS]


def get_segment_starts(step_count: int) -> Ints:
    """Return the first step of each segment. Later segments are longer, because forecasts change more slowly there."""
    return np.asarray(_SEGMENT_STARTS[: np.searchsorted(_SEGMENT_STARTS, step_count)])


def _compute_segment_targets(residuals: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the log mean absolute value of the clipped `residuals`, each (rows, segments)."""
    starts = get_segment_starts(residuals.shape[1])
    is_observed = ~np.isnan(residuals)
    clipped = np.clip(np.nan_to_num(residuals), -_MAX_ABS_RESIDUAL, _MAX_ABS_RESIDUAL)
    drift, size, count = (
        np.add.reduceat(values, starts, axis=1) for values in (clipped, np.abs(clipped), 1.0 * is_observed)
    )
    with np.errstate(invalid="ignore"):
        return drift / count, np.log(size / count + _SIZE_OFFSET)


def _estimate_drift_shrinkage(drift: Floats, residuals: Floats) -> Floats:
    """Return the slope of `residuals` on `drift` in each segment, clipped to [0, 1], with shape (steps,)."""
    starts = get_segment_starts(drift.shape[1])
    step_count = drift.shape[1]
    products = drift * np.clip(residuals, -_MAX_ABS_RESIDUAL, _MAX_ABS_RESIDUAL)
    cross_products, drift_squares = (
        np.add.reduceat(np.nansum(values, axis=0), starts) for values in (products, drift**2 + 0 * products)
    )
    return np.repeat(
        np.clip(cross_products / np.maximum(drift_squares, 1e-12), 0, 1), np.diff(starts, append=step_count)
    )
