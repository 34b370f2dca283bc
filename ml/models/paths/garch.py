"""GARCH and EGARCH with Student-t errors, on the returns of five-bar buckets."""

import warnings
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples, Inputs
from purgeline.ml.models.paths.volatility import VolatilityFilter

_MIN_RETURNS = 100
_MAX_WINDOWS = 400
# The bound on the log variance, relative to the window's, so that the recursion recovers from a crash or a trading
# halt.
_MAX_LOG_VARIANCE = 8.0


class Garch(VolatilityFilter):
    """GARCH(1,1)-t (Bollerslev, 1987) on the returns of five-bar buckets.

    Each window is divided by its root mean square. So the parameters are scale-free and shared by all symbols,
    and the variance reverts to the level of the last days.
    """

    type_id = "purgeline.ml.models.paths.garch.Garch"
    sequences = ("medium",)
    arch_options: ClassVar[dict[str, str | int]] = {"vol": "GARCH"}
    # Starting values for a second attempt if the optimiser fails: the process parameters, then the degrees of freedom.
    fallback_starting_values: ClassVar[tuple[float, ...]] = (0.1, 0.05, 0.85, 8.0)

    def fit_preprocessing(self, subsets: Sequence[Examples]) -> dict[str, Floats]:
        from arch import arch_model

        returns = np.concatenate(
            [_standardize_windows(_select_disjoint_windows(subset.inputs))[0].ravel() for subset in subsets]
        )
        # A zero return usually means no trades, and many of them would make the likelihood unbounded.
        returns = returns[np.abs(returns) > 0]
        if len(returns) < _MIN_RETURNS:
            raise ModelError(
                f"GARCH needs {_MIN_RETURNS} nonzero five-bar returns, but the training rows have "
                f"{len(returns)}. Add history, or remove the model."
            )
        model = arch_model(returns, mean="Zero", dist="t", rescale=False, **self.arch_options)
        for starting_values in (None, np.array(self.fallback_starting_values)):
            with warnings.catch_warnings(action="ignore"):
                result = model.fit(
                    disp="off", show_warning=False, starting_values=starting_values, options={"maxiter": 500}
                )
            if not result.convergence_flag:
                return {"process": result.params.to_numpy()[:-1]}
        raise ModelError(f"GARCH did not converge ({result.optimization_result.message}). Add history.")

    def compute_terms(self, inputs: Inputs, step_count: int) -> list[Floats]:
        returns, window_rms = _standardize_windows(inputs)
        bucket = inputs.sequences["medium"].bucket
        bucket_offsets = (
            inputs.feature("bars_since_open").astype(np.int64)[:, None] % bucket + np.arange(step_count)
        ) // bucket
        # A missing or future shock is replaced by its expectation, so the forecast needs no simulation.
        future = np.full(((step_count + bucket) // bucket, len(inputs)), np.nan)
        variances = [np.ones(len(inputs))]
        for shock in (*returns.T.copy(), *future):
            variances.append(
                np.clip(
                    self.update_variance(variances[-1], shock), np.exp(-_MAX_LOG_VARIANCE), np.exp(_MAX_LOG_VARIANCE)
                )
            )
        variance = np.take_along_axis(np.column_stack(variances[returns.shape[1] :]), bucket_offsets, axis=1)
        return [np.log(np.sqrt(variance / bucket) * window_rms / self.compute_origin_scale(inputs))]

    def update_variance(self, variance: Floats, shock: Floats) -> Floats:
        """Return the next `variance` after the return `shock`. A NaN shock is replaced by its expectation."""
        omega, alpha, beta = self.state["process"]
        return np.asarray(omega + alpha * np.where(np.isnan(shock), variance, np.square(shock)) + beta * variance)


class Egarch(Garch):
    """Nelson's (1991) EGARCH(1,1)-t, with an asymmetric response to negative returns. Forecast in logs."""

    type_id = "purgeline.ml.models.paths.garch.Egarch"
    arch_options: ClassVar[dict[str, str | int]] = {"vol": "EGARCH", "o": 1}
    fallback_starting_values = (0.0, 0.1, 0.0, 0.9, 8.0)

    def update_variance(self, variance: Floats, shock: Floats) -> Floats:
        omega, alpha, gamma, beta = self.state["process"]
        standardized_shock = np.clip(shock / np.sqrt(variance), -_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE)
        news_impact = np.nan_to_num(
            alpha * (np.abs(standardized_shock) - np.sqrt(2 / np.pi)) + gamma * standardized_shock
        )
        return np.asarray(np.exp(omega + news_impact + beta * np.log(variance)))


def _select_disjoint_windows(inputs: Inputs) -> Inputs:
    """Return evenly spaced rows of `inputs` whose windows barely overlap."""
    branch = inputs.sequences["medium"]
    rows = np.unique(branch.end // branch.length, return_index=True)[1]
    return inputs[rows[:: max(1, -(-len(rows) // _MAX_WINDOWS))]]


def _standardize_windows(inputs: Inputs) -> tuple[Floats, Floats]:
    """Return each row's window divided by its root mean square, and that value (rows, 1).

    Both are NaN if the window is empty or has only zero returns.
    """
    returns = inputs.sequences["medium"].windows("return").astype(np.float64)
    total = np.nansum(np.square(returns), axis=1, keepdims=True)
    count = (~np.isnan(returns)).sum(axis=1, keepdims=True)
    window_rms = np.sqrt(np.where(total > 0, total, np.nan) / np.maximum(count, 1))
    return returns / window_rms, window_rms
