"""Linear and nonlinear probes: point forecasts that test whether a target can be decoded from the inputs."""

from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from purgeline.ml.arrays import Floats
from purgeline.ml.backbones.tokens import Readout
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params, Task
from purgeline.ml.models.neural import NeuralModel
from purgeline.ml.models.scaling import apply_scaler, fit_scaler, subsample_for_scaler
from purgeline.ml.training.config import TrainingConfig

if TYPE_CHECKING:
    from purgeline.ml.training.network import TrainableNetwork

_CHUNK_ROWS = 4096


class ProbeParams(Params):
    """The choice of inputs that both probes share."""

    features: bool = True
    tokens: bool = False
    readouts: tuple[Readout, ...] = Field(("mean", "max", "std"), min_length=1)

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        if not (self.features or self.tokens):
            raise ValueError("enable `features`, `tokens` or both")
        return self

    def get_needs(self, task: Task) -> Needs:
        return Needs(learns=self.features, tokens=self.tokens, kinds=(task.kind,))

    def build_input_matrix(self, inputs: Inputs) -> Floats:
        """Return the input matrix (rows, columns): the features, then each token readout at each scale."""
        tokens = inputs.tokens
        pooled = [tokens.load_readout(name).reshape(len(inputs), -1) for name in self.readouts] if tokens else []
        return np.hstack([inputs.features, *pooled], dtype=np.float32)

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        """Return the input scaler, and the target's mean (`centre`) and standard deviation (`unit`), from `fit`."""
        centre = np.nanmean(fit.target, axis=0)
        unit = np.nanstd(fit.target, axis=0)
        return {
            "scaler": fit_scaler(self.build_input_matrix(subsample_for_scaler(fit.inputs))),
            "centre": centre,
            "unit": unit,
        }


class RidgeProbeParams(ProbeParams):
    penalties: tuple[PositiveFloat, ...] = Field(
        (1e-3, 1e-2, 0.1, 1, 10, 100),
        min_length=1,
        description="Candidates, added to the mean squared error; selected on `stop`",
    )
    token_penalties: tuple[PositiveFloat, ...] = Field(
        (1, 100), min_length=1, description="With features too: candidate multipliers of the tokens' penalty"
    )


class RidgeProbe(ArrayModel):
    """Ridge regression, with each horizon's penalty chosen on the stop rows."""

    type_id = "purgeline.ml.models.quantile.probes.Ridge"
    params_type = RidgeProbeParams
    params: RidgeProbeParams

    def needs(self) -> Needs:
        return self.params.get_needs(self.task)

    def fit(self, fit: Examples, stop: Examples) -> None:
        from scipy.linalg import cho_factor, cho_solve

        self.state = self.params.fit_preprocessing(fit)
        target = np.nan_to_num(fit.target - self.state["centre"])
        is_missing = np.isnan(fit.target)
        gram, moments = self._compute_moments(fit.inputs, target)
        stop_design = self._build_design_matrix(stop.inputs)
        weights = []
        for horizon, stop_target in enumerate((stop.target - self.state["centre"]).T):
            is_excluded = is_missing[:, horizon]
            horizon_gram = gram - self._compute_moments(fit.inputs[is_excluded], target[is_excluded])[0]
            candidates = [
                cho_solve(cho_factor(horizon_gram + np.diag((~is_excluded).sum() * penalty)), moments[:, horizon])
                for penalty in self._build_penalty_grid(len(fit.inputs.names), len(gram))
            ]
            errors = np.nanmean(
                np.square(stop_design @ np.array(candidates, np.float32).T - stop_target[:, None]), axis=0
            )
            weights.append(candidates[errors.argmin()])
        self.state["weights"] = np.array(weights)

    def predict(self, inputs: Inputs) -> Forecast:
        # Unlike a matrix product, einsum makes each row's result bitwise independent of the other rows.
        return Forecast(
            point=np.einsum("rc,hc->rh", self._build_design_matrix(inputs), self.state["weights"])
            + self.state["centre"]
        )

    def _build_design_matrix(self, inputs: Inputs) -> Floats:
        """Return the design matrix: the scaled columns, followed by an intercept column of ones."""
        return np.pad(
            apply_scaler(self.params.build_input_matrix(inputs), self.state["scaler"]),
            ((0, 0), (0, 1)),
            constant_values=1,
        )

    def _compute_moments(self, inputs: Inputs, target: Floats) -> tuple[Floats, Floats]:
        """Return X'X and X'y, accumulated in chunks because the design matrix X may not fit in memory."""
        column_count = self.state["scaler"].shape[1] + 1
        gram = np.zeros((column_count, column_count))
        moments = np.zeros((column_count, target.shape[1]))
        for start in range(0, len(inputs), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            design = self._build_design_matrix(inputs[rows]).astype(np.float64)
            gram += design.T @ design
            moments += design.T @ target[rows]
        return gram, moments

    def _build_penalty_grid(self, feature_count: int, column_count: int) -> list[Floats]:
        """Return the candidate penalty vectors, each with one value per column.

        With a single penalty, thousands of token columns would dominate a few features.
        """
        params = self.params
        multipliers = params.token_penalties if params.features and params.tokens else (1.0,)
        counts = feature_count, column_count - feature_count - 1, 1
        return [
            np.repeat([penalty, penalty * multiplier, 0], counts)
            for penalty in params.penalties
            for multiplier in multipliers
        ]


class MlpProbeParams(ProbeParams, TrainingConfig):
    width: int = Field(64, ge=1)
    token_dropout: float = Field(0.5, ge=0, lt=1)


class MlpProbe(NeuralModel):
    """A two-layer perceptron, trained on the squared error."""

    type_id = "purgeline.ml.models.quantile.probes.Mlp"
    params_type = MlpProbeParams
    params: MlpProbeParams

    def needs(self) -> Needs:
        return self.params.get_needs(self.task)

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        return self.params.fit_preprocessing(fit) | {"features": np.array([len(fit.inputs.names)], np.float64)}

    def build_network(self) -> "TrainableNetwork":
        from purgeline.ml.networks.probe import ProbeNetwork

        return ProbeNetwork(self.state, self.params.width, self.params.token_dropout)

    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        return {"columns": self.params.build_input_matrix(inputs)}

    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        return {"target": examples.target.astype(np.float32)}

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(point=self.compute_network_outputs(inputs))
