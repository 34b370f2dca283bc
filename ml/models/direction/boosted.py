"""Gradient-boosted direction classifier (LightGBM)."""

from pathlib import Path

import numpy as np
from pydantic import Field

from purgeline.ml.models.boosting import BoostedModel, BoostingParams, train_boosters
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Needs
from purgeline.ml.models.direction.binary_labels import SIGNED_LABEL_KINDS, binarize_direction, compute_up_fraction


class BoostedDirectionParams(BoostingParams):
    """LightGBM hyperparameters, with the defaults of the published minute study."""

    n_estimators: int = Field(2000, ge=1)
    early_stopping_rounds: int = Field(100, ge=1)
    learning_rate: float = Field(0.03, gt=0)
    num_leaves: int = Field(31, ge=2)
    max_depth: int = 6
    min_child_samples: int = Field(200, ge=1)
    subsample: float = Field(0.85, gt=0, le=1)
    colsample_bytree: float = Field(0.85, gt=0, le=1)
    reg_alpha: float = Field(0.5, ge=0)
    max_bin: int = Field(255, ge=2)


class BoostedDirection(BoostedModel):
    """A LightGBM classifier for each horizon, with the classes weighted equally."""

    type_id = "purgeline.ml.models.direction.boosted.BoostedDirection"
    params_type = BoostedDirectionParams
    params: BoostedDirectionParams

    def needs(self) -> Needs:
        return Needs(kinds=SIGNED_LABEL_KINDS)

    def fit(self, fit: Examples, stop: Examples) -> None:
        feature_names = fit.inputs.names
        up = binarize_direction(fit.target)
        stop_up = binarize_direction(stop.target)
        self.boosters = [
            train_boosters(
                self.params,
                [{"objective": "binary", "scale_pos_weight": float((1 - up_fraction) / up_fraction)}],
                (fit.inputs.features, up[:, horizon_index]),
                (stop.inputs.features, stop_up[:, horizon_index]),
                self.task.seed,
                feature_names,
            )[0]
            for horizon_index, up_fraction in enumerate(compute_up_fraction(up))
        ]
        gains = np.sum([booster.compute_gains() for booster in self.boosters], axis=0)
        self.importances = dict(zip(feature_names, gains.tolist(), strict=True))

    def predict(self, inputs: Inputs) -> Forecast:
        return Forecast(
            p_up=np.column_stack([np.asarray(booster.predict(inputs.features)) for booster in self.boosters])
        )

    def _get_booster_paths(self, directory: Path) -> list[Path]:
        return [directory / f"h{horizon}.txt" for horizon in self.task.horizons]
