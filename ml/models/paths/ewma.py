"""Exponentially weighted moving average (EWMA) volatility model."""

from collections.abc import Sequence

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.models.contract import Examples, Inputs
from purgeline.ml.models.paths.volatility import VolatilityFilter

_HALF_LIVES = (5, 10, 20, 40, 80, 160)
_MIN_RATIO = 0.1


class Ewma(VolatilityFilter):
    """Student-t steps on an exponentially weighted mean of squared returns, at the half-life that fits best."""

    type_id = "purgeline.ml.models.paths.ewma.Ewma"
    sequences = ("fine",)

    def fit_preprocessing(self, subsets: Sequence[Examples]) -> dict[str, Floats]:
        """Select the half-life whose log volatility correlates most with the log mean absolute return of the path."""
        squares = np.concatenate([self._compute_squared_returns(subset.inputs) for subset in subsets])
        sizes = np.concatenate(
            [np.nanmean(np.abs(subset.target) / self.compute_origin_scale(subset.inputs), axis=1) for subset in subsets]
        )
        outcome = np.log(sizes + _MIN_RATIO)

        def compute_correlation(half_life: int) -> float:
            term = np.nan_to_num(_compute_log_ewma(squares, half_life))
            term -= term.mean()
            return float(term @ outcome / max(np.linalg.norm(term), 1e-9))

        return {"half_life": np.array([float(max(_HALF_LIVES, key=compute_correlation))])}

    def compute_terms(self, inputs: Inputs, step_count: int) -> list[Floats]:
        return [_compute_log_ewma(self._compute_squared_returns(inputs), self.state["half_life"][0])[:, None]]

    def _compute_squared_returns(self, inputs: Inputs) -> Floats:
        return np.square(
            inputs.sequences["fine"].windows("return") / self.compute_origin_scale(inputs), dtype=np.float32
        )


def _compute_log_ewma(squares: Floats, half_life: float) -> Floats:
    """Return the log EWMA volatility of each row of `squares`, ignoring NaN. It is NaN if all values are."""
    weights = 0.5 ** (np.arange(squares.shape[1])[::-1] / half_life)
    is_observed = ~np.isnan(squares)
    total, weight = (
        np.einsum("rb,b->r", values, weights) for values in (np.where(is_observed, squares, 0), is_observed)
    )
    with np.errstate(invalid="ignore"):
        return np.asarray(np.log(np.maximum(np.sqrt(total / weight), _MIN_RATIO)))
