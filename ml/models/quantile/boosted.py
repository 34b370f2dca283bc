"""Gradient-boosted quantile regression (LightGBM)."""

from pathlib import Path

import numpy as np

from purgeline.ml.models.boosting import BoostedModel, BoostingParams, train_boosters
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs

# LightGBM's quantile objective takes steps of a fixed size, which suit basis points and not plain returns.
_BPS = 1e4


class BoostedQuantiles(BoostedModel):
    """One LightGBM booster for each horizon and level, on the pinball loss."""

    type_id = "purgeline.ml.models.quantile.boosted.BoostedQuantiles"
    params_type = BoostingParams
    params: BoostingParams

    def needs(self) -> Needs:
        return Needs(kinds=(self.task.kind,))

    def fit(self, fit: Examples, stop: Examples) -> None:
        self.boosters = []
        for horizon_index in range(len(self.task.horizons)):
            self.boosters += train_boosters(
                self.params,
                [{"objective": "quantile", "alpha": level} for level in self.task.levels],
                (fit.inputs.features, _BPS * fit.target[:, horizon_index]),
                (stop.inputs.features, _BPS * stop.target[:, horizon_index]),
                self.task.seed,
            )
        gains = np.array([booster.compute_gains() for booster in self.boosters])
        gain_fractions = gains / np.maximum(gains.sum(axis=1, keepdims=True), 1e-300)
        self.importances = dict(zip(fit.inputs.names, gain_fractions.mean(axis=0).tolist(), strict=True))

    def predict(self, inputs: Inputs) -> Forecast:
        columns = np.stack([np.asarray(booster.predict(inputs.features)) for booster in self.boosters], axis=1)
        return Forecast(quantiles=columns.reshape(len(inputs), len(self.task.horizons), -1) / _BPS)

    def _get_booster_paths(self, directory: Path) -> list[Path]:
        return [directory / f"h{horizon}-q{level}.txt" for horizon in self.task.horizons for level in self.task.levels]
