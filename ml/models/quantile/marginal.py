"""The marginal (unconditional) distribution, which is the baseline for quantile forecasts."""

from functools import partial

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs
from purgeline.ml.models.per_symbol import PerSymbolModel


def compute_empirical_quantiles(target: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the quantiles of `target` (rows, horizons), with shape (horizons, levels). NaN is ignored."""
    return np.nanquantile(target, levels, axis=0).T


class Marginal(PerSymbolModel):
    """The unconditional quantiles of each symbol's training outcomes."""

    type_id = "purgeline.ml.models.quantile.marginal.Marginal"

    def needs(self) -> Needs:
        return Needs(learns=False, kinds=(self.task.kind,))

    def fit(self, fit: Examples, stop: Examples) -> None:
        target = np.concatenate([fit.target, stop.target])
        estimate = partial(compute_empirical_quantiles, levels=self.task.levels)
        self.state = {"quantiles": estimate(target)}
        self.fit_symbol_constants("quantiles", estimate, target, fit, stop)

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(quantiles=self.get_constants("quantiles", inputs.symbol))
