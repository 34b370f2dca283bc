"""Logistic regression, the linear baseline for direction."""

import numpy as np
from pydantic import Field
from scipy.special import expit

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params
from purgeline.ml.models.direction.binary_labels import SIGNED_LABEL_KINDS, binarize_direction, compute_up_fraction
from purgeline.ml.models.scaling import apply_scaler, fit_scaler


class LogisticParams(Params):
    penalty: float = Field(
        100, gt=0, description="L2 penalty (1 / C) on half the squared weights, added to the summed log loss"
    )


class Logistic(ArrayModel):
    """Ridge logistic regression on robustly scaled features."""

    type_id = "purgeline.ml.models.direction.logistic.Logistic"
    params_type = LogisticParams
    params: LogisticParams

    def needs(self) -> Needs:
        return Needs(kinds=SIGNED_LABEL_KINDS)

    def fit(self, fit: Examples, stop: Examples) -> None:
        """Train on both `fit` and `stop`, because this model has no early stopping."""
        features = np.concatenate([fit.inputs.features, stop.inputs.features])
        up = binarize_direction(np.concatenate([fit.target, stop.target]))
        scaler = fit_scaler(features)
        features = apply_scaler(features, scaler).astype(np.float64)
        coefficients = np.array(
            [
                self._solve(features, labels, fraction)
                for labels, fraction in zip(up.T, compute_up_fraction(up), strict=True)
            ]
        )
        self.state = {"scaler": scaler, "intercept": coefficients[:, 0], "weights": coefficients[:, 1:]}
        self.importances = dict(zip(fit.inputs.names, np.abs(coefficients[:, 1:]).sum(axis=0).tolist(), strict=True))

    def _solve(self, features: Floats, up: Floats, up_fraction: float) -> Floats:
        """Return the intercept followed by the weights that minimize the penalized log loss for the labels `up`."""
        from scipy.optimize import minimize

        is_observed = ~np.isnan(up)
        up = np.nan_to_num(up)
        row_count = is_observed.sum()
        penalty = self.params.penalty

        def compute_loss_and_gradient(solution: Floats) -> tuple[float, Floats]:
            weights = solution[1:]
            logits = solution[0] + features @ weights
            error = is_observed * (expit(logits) - up)
            total = (is_observed * (np.logaddexp(0, logits) - up * logits)).sum() + penalty * weights @ weights / 2
            return total / row_count, np.append(error.sum(), error @ features + penalty * weights) / row_count

        initial_solution = np.append(np.log(up_fraction / (1 - up_fraction)), np.zeros(features.shape[1]))
        result = minimize(
            compute_loss_and_gradient, initial_solution, jac=True, method="L-BFGS-B", options={"maxcor": 50}
        )
        if not result.success:
            raise ModelError(f"The logistic regression did not converge: {result.message}. Increase `penalty`.")
        return np.asarray(result.x)

    def predict(self, inputs: Inputs) -> Forecast:
        # Unlike a matrix product, einsum makes each row's result bitwise independent of the other rows.
        logits = np.einsum("rf,hf->rh", apply_scaler(inputs.features, self.state["scaler"]), self.state["weights"])
        return Forecast(p_up=expit(logits + self.state["intercept"]))
