"""Neural conformalized quantile regression (CQR) with a direction probability."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.levels import find_unpaired_indices
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs, Task
from purgeline.ml.models.direction.binary_labels import binarize_direction
from purgeline.ml.models.direction.conformal import apply_margins, fit_margins, split_for_calibration
from purgeline.ml.models.neural import NeuralModel
from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from purgeline.ml.training.config import TrainingConfig

if TYPE_CHECKING:
    from torch import nn

    from purgeline.ml.training.network import TrainableNetwork


class CqrParams(TrainingConfig):
    width: int = Field(64, ge=1)
    layers: int = Field(2, ge=1)
    dropout: float = Field(0, ge=0, lt=1)
    direction: str | None = Field(None, description="A `sign` label whose cross-entropy is added to the pinball loss")
    most_rows: int | None = Field(None, ge=200, description="Train on a seeded sample of at most this many fit rows")


class CqrModel(NeuralModel):
    """Trains on `fit`, stops early on the first half of `stop`, and calibrates on the second half.

    The quantiles are fitted and calibrated on all rows, so a filter on the label does not restrict their coverage.
    """

    params: CqrParams
    behavior_version = 2

    @classmethod
    def get_behavior_version(cls, task: Task, symbol_count: int) -> int:
        # Version 1 calibrated only the central intervals.
        return cls.behavior_version if find_unpaired_indices(task.levels) else 1

    @abstractmethod
    def build_trunk(self, feature_count: int) -> "nn.Module":
        """Return a module that maps (rows, `feature_count`) to (rows, width)."""

    def needs(self) -> Needs:
        labels = {self.params.direction: "sign"} if self.params.direction else {}
        return Needs(kinds=("return", "scaled_return"), labels=labels)

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        # The scale of the logistic distribution that has the target's mean absolute value.
        target_scale = np.nanmean(np.abs(fit.target), axis=0) / np.log(4)
        return {"scaler": fit_scaler(fit.inputs.features), "unit": target_scale}

    def build_network(self) -> "TrainableNetwork":
        from purgeline.ml.networks.directional import DirectionalNetwork

        trunk = self.build_trunk(self.state["scaler"].shape[1])
        return DirectionalNetwork(trunk, self.params.width, len(self.task.horizons), self.task.levels)

    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        return {"features": apply_scaler(inputs.features, self.state["scaler"])}

    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        targets: dict[str, Floats] = {"target": examples.target / self.state["unit"]}
        if self.params.direction:
            targets["up"] = binarize_direction(examples.labels[self.params.direction])
        return {name: values.astype(np.float32) for name, values in targets.items()}

    def fit(self, fit: Examples, stop: Examples) -> None:
        validation, calibration = split_for_calibration(stop, max(self.task.horizons))
        if (max_rows := self.params.most_rows) and len(fit) > max_rows:
            fit = fit[np.sort(np.random.default_rng(self.task.seed).choice(len(fit), max_rows, replace=False))]
        super().fit(fit, validation)
        self.state["margins"] = fit_margins(
            self._predict_uncalibrated(calibration.inputs)[1], calibration.target, self.task.levels
        )

    def predict(self, inputs: Inputs) -> Forecast:
        p_up, quantiles = self._predict_uncalibrated(inputs)
        return Forecast(quantiles=apply_margins(quantiles, self.state["margins"], self.task.levels), p_up=p_up)

    def _predict_uncalibrated(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """Return the up probabilities and the quantiles for `inputs`, before conformal adjustment."""
        outputs = self.compute_network_outputs(inputs)
        return expit(outputs[..., 0]), outputs[..., 1:] * self.state["unit"][:, None]


class MlpCqr(CqrModel):
    """A multilayer perceptron with conformal quantiles and a direction probability."""

    type_id = "purgeline.ml.models.direction.cqr.MlpCqr"
    params_type = CqrParams

    def build_trunk(self, feature_count: int) -> "nn.Module":
        from purgeline.ml.networks.tabular import build_mlp

        return build_mlp(feature_count, self.params.width, self.params.layers, self.params.dropout)


class TransformerCqrParams(CqrParams):
    heads: int = Field(4, ge=1)

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"`width` ({self.width}) must be a multiple of `heads` ({self.heads})")
        return self


class TransformerCqr(CqrModel):
    """An FT-Transformer with conformal quantiles and a direction probability."""

    type_id = "purgeline.ml.models.direction.cqr.TransformerCqr"
    params_type = TransformerCqrParams
    params: TransformerCqrParams

    def build_trunk(self, feature_count: int) -> "nn.Module":
        from purgeline.ml.networks.tabular import FeatureTransformer

        params = self.params
        return FeatureTransformer(feature_count, params.width, params.layers, params.heads, params.dropout)
