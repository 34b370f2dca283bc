"""Empirical quantiles for each regime of one feature."""

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params
from purgeline.ml.models.quantile.marginal import compute_empirical_quantiles


class RegimeTableParams(Params):
    feature: str = "volatility_96"
    buckets: int = Field(10, ge=1, le=1000)
    shrinkage: float = Field(100, ge=0, description="A bucket of this many rows is shrunk halfway to the marginal")


class RegimeTable(ArrayModel):
    """Quantiles within equal-count buckets of one feature, shrunk toward the marginal."""

    type_id = "purgeline.ml.models.quantile.table.RegimeTable"
    params_type = RegimeTableParams
    params: RegimeTableParams

    def needs(self) -> Needs:
        return Needs(learns=False, features=(self.params.feature,), kinds=(self.task.kind,))

    def fit(self, fit: Examples, stop: Examples) -> None:
        regime = np.concatenate([self._get_regime(fit.inputs), self._get_regime(stop.inputs)])
        self.state = fit_regime_table(regime, np.concatenate([fit.target, stop.target]), self.task.levels, self.params)

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(quantiles=self.state["table"][_assign_buckets(self._get_regime(inputs), self.state["edges"])])

    def _get_regime(self, inputs: Inputs) -> Floats:
        """Return the regime feature (rows,), or NaN if `feature` is a set, like `funding`, that the dataset lacks."""
        if len(inputs.names) > 1:
            raise ModelError(
                f"A table needs one feature, but `feature: {self.params.feature}` is a set of {len(inputs.names)}."
            )
        return inputs.features[:, 0] if inputs.names else np.full(len(inputs), np.nan)


def fit_regime_table(
    regime: Floats, target: Floats, levels: tuple[float, ...], params: RegimeTableParams
) -> dict[str, Floats]:
    """Return the bucket `edges` of `regime`, and a `table` (buckets + 1, horizons, levels) of `target` quantiles."""
    observed = regime[~np.isnan(regime)]
    edge_levels = np.arange(1, params.buckets) / params.buckets
    edges = (np.quantile(observed, edge_levels) if len(observed) else np.zeros(0)).astype(np.float32)
    # The last row, for a missing regime value, remains the marginal.
    table = np.tile(compute_empirical_quantiles(target, levels), (len(edges) + 2, 1, 1))
    buckets = _assign_buckets(regime, edges)
    for bucket, horizon in np.ndindex(len(edges) + 1, target.shape[1]):
        outcomes = target[(buckets == bucket) & ~np.isnan(target[:, horizon]), horizon]
        if len(outcomes):
            weight = len(outcomes) / (len(outcomes) + params.shrinkage)
            table[bucket, horizon] += weight * (np.quantile(outcomes, levels) - table[bucket, horizon])
    return {"edges": edges, "table": table}


def _assign_buckets(regime: Floats, edges: Floats) -> Ints:
    return np.where(np.isnan(regime), len(edges) + 1, np.searchsorted(edges, regime, side="right"))
