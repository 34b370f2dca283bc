"""Stage B: a Gaussian copula for the dependence between a path's steps, fitted on a parent's frozen marginals."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions.marginals import compute_normal_scores
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs
from purgeline.ml.models.mrpt.stepwise import get_global_statistics, get_parent_steps
from purgeline.ml.models.neural import NeuralModel
from purgeline.ml.models.paths.inputs import GLOBAL_FEATURE_SET, PATH_LABEL_KINDS
from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from purgeline.ml.training.config import TrainingConfig

if TYPE_CHECKING:
    from purgeline.ml.training.network import TrainableNetwork


class CopulaParams(TrainingConfig):
    parent: str = Field("mrpt", description="The model whose marginals it joins")
    rank: int = Field(4, ge=1, le=32)
    conditional: bool = Field(False, description="Each factor's strength depends on the global statistics")

    epochs: int = Field(10, ge=1)
    patience: int = Field(3, ge=1)
    learning_rate: float = Field(0.01, gt=0)
    averaging: float = Field(0.1, ge=0, le=1)


class Copula(NeuralModel):
    """The parent's marginal distribution for each step, joined by a low-rank Gaussian copula."""

    type_id = "purgeline.ml.models.mrpt.copula.Copula"
    params_type = CopulaParams
    params: CopulaParams

    def needs(self) -> Needs:
        features = (GLOBAL_FEATURE_SET,) if self.params.conditional else ()
        return Needs(learns=False, features=features, kinds=PATH_LABEL_KINDS, parents=(self.params.parent,))

    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        return {
            "steps": np.array([fit.target.shape[1]], np.float64),
            "scaler": fit_scaler(self._get_conditioning_statistics(fit.inputs)),
        }

    def build_network(self) -> "TrainableNetwork":
        from purgeline.ml.networks.paths.copula import CopulaNetwork

        return CopulaNetwork(int(self.state["steps"][0]), self.params.rank, self.state["scaler"].shape[1])

    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        return {"statistics": apply_scaler(self._get_conditioning_statistics(inputs), self.state["scaler"])}

    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        scores = compute_normal_scores(get_parent_steps(examples.inputs, self.params.parent), examples.target)
        return {"scores": scores.astype(np.float32)}

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(
            steps=replace(get_parent_steps(inputs, self.params.parent), loadings=self.compute_network_outputs(inputs))
        )

    def _get_conditioning_statistics(self, inputs: Inputs) -> Floats:
        return get_global_statistics(inputs) if self.params.conditional else np.zeros((len(inputs), 1), np.float32)
