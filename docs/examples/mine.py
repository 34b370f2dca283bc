"""A feature and a model of your own. Name this file under `plugins:` in purgeline.yaml."""

import numpy as np
import polars as pl
from sklearn.linear_model import QuantileRegressor

import purgeline


@purgeline.feature(lookback=96, unit="log return")
def momentum(bars: pl.DataFrame) -> pl.Series:
    """The return of the last 96 bars."""
    return (bars["close"] / bars["close"].shift(96)).log()


@purgeline.model("linear-quantiles")
class LinearQuantiles(purgeline.ArrayModel):
    """A linear quantile regression for each horizon and level."""

    def fit(self, fit: purgeline.Examples, stop: purgeline.Examples) -> None:
        rows = fit[~np.isnan(fit.target).any(axis=1) & ~np.isnan(fit.inputs.features).any(axis=1)]
        rows = rows[:: max(1, len(rows) // 1500)]  # The solver is slow on many rows.
        fits = [
            [QuantileRegressor(quantile=level, alpha=0).fit(rows.inputs.features, y) for level in self.task.levels]
            for y in rows.target.T
        ]
        weights = np.array([[[*regressor.coef_, regressor.intercept_] for regressor in horizon] for horizon in fits])
        self.state = {"weights": weights, "medians": np.median(rows.inputs.features, axis=0)}

    def predict(self, inputs: purgeline.Inputs) -> purgeline.Forecast:
        features = np.where(np.isnan(inputs.features), self.state["medians"], inputs.features)
        padded = np.column_stack([features, np.ones(len(inputs))])
        return purgeline.Forecast(quantiles=np.einsum("rf,hlf->rhl", padded, self.state["weights"]))
