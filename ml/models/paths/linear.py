"""Ridge and elastic net corrections of a base path forecast."""

import warnings

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats
from purgeline.ml.models.paths.correction import CorrectionModel, CorrectionParams, TrainingData
from purgeline.ml.models.scaling import apply_scaler, fit_scaler

_PENALTIES = np.logspace(2, -4, 19)


class PathRidge(CorrectionModel):
    """Ridge regression on the origin's features, with the penalty selected on the `stop` rows."""

    type_id = "purgeline.ml.models.paths.linear.Ridge"

    def compute_regularization_path(self, features: Floats, targets: Floats) -> Floats:
        """Return the weights (features, penalties) for every penalty, from centred `features` and `targets`."""
        gram = features.T @ features / len(features)
        moment = features.T @ targets / len(features)
        return np.column_stack([np.linalg.solve(gram + penalty * np.eye(len(gram)), moment) for penalty in _PENALTIES])

    def fit_correction_component(self, component: str, fit: TrainingData, stop: TrainingData) -> Floats:
        self.state["scaler"] = fit_scaler(fit.features)
        features, stop_features = (
            apply_scaler(data.features, self.state["scaler"]).astype(np.float64) for data in (fit, stop)
        )
        weights = np.zeros((fit.targets.shape[1], 1 + features.shape[1]))
        for segment_weights, targets, stop_targets in zip(weights, fit.targets.T, stop.targets.T, strict=True):
            if (is_observed := ~np.isnan(targets)).any():
                centre = features[is_observed].mean(axis=0)
                mean = targets[is_observed].mean()
                candidates = self.compute_regularization_path(
                    features[is_observed] - centre, targets[is_observed] - mean
                )
                errors = (stop_features - centre) @ candidates + mean - stop_targets[:, None]
                best = candidates[:, np.nansum(np.square(errors), axis=0).argmin()]
                segment_weights[:] = (mean - centre @ best, *best)
        self.state[component] = weights
        return np.asarray(np.abs(weights[:, 1:]).mean(axis=0))

    def predict_component(self, component: str, features: Floats) -> Floats:
        weights = self.state[component]
        return np.asarray(
            weights[:, 0] + (apply_scaler(features, self.state["scaler"])[:, None] * weights[:, 1:]).sum(axis=2)
        )


class ElasticNetParams(CorrectionParams):
    l1_ratio: float = Field(0.5, gt=0, le=1)


class PathElasticNet(PathRidge):
    """An elastic net on the origin's features, with the penalty selected on the `stop` rows."""

    type_id = "purgeline.ml.models.paths.linear.ElasticNet"
    params_type = ElasticNetParams
    params: ElasticNetParams

    def compute_regularization_path(self, features: Floats, targets: Floats) -> Floats:
        from sklearn.linear_model import enet_path

        # Convergence warnings are harmless: an unconverged solution is only a candidate for validation.
        with warnings.catch_warnings(action="ignore"):
            path = enet_path(features, targets, l1_ratio=self.params.l1_ratio, alphas=_PENALTIES, precompute=True)
        return np.asarray(path[1])
