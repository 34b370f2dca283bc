"""Shared code of the LightGBM models: hyperparameters, serialization, and training with early stopping."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats
from purgeline.ml.models.contract import Model, Params
from purgeline.ml.openmp import call_without_torch

if TYPE_CHECKING:
    import lightgbm


@dataclass(frozen=True)
class Booster:
    """A fitted LightGBM model, held as its text so that this process need not load LightGBM."""

    text: str

    def predict(self, features: Floats) -> Floats:
        return call_without_torch(_predict, self.text, features)

    def compute_gains(self) -> Floats:
        """Return the total gain of the splits on each feature."""
        return call_without_torch(_compute_gains, self.text)


class BoostingParams(Params):
    """Hyperparameters, named as in LightGBM."""

    n_estimators: int = Field(400, ge=1)
    early_stopping_rounds: int = Field(20, ge=1)
    learning_rate: float = Field(0.1, gt=0)
    num_leaves: int = Field(16, ge=2)
    max_depth: int = -1
    min_child_samples: int = Field(400, ge=1)
    subsample: float = Field(1.0, gt=0, le=1)
    colsample_bytree: float = Field(0.8, gt=0, le=1)
    reg_alpha: float = Field(0.0, ge=0)
    reg_lambda: float = Field(1.0, ge=0)
    max_bin: int = Field(63, ge=2)


class BoostedModel(Model):
    """A model whose fitted state is `boosters`, each saved in LightGBM's text format."""

    boosters: list[Booster]

    @abstractmethod
    def _get_booster_paths(self, directory: Path) -> list[Path]:
        """Return the path of each booster's file in `directory`, in the order of `boosters`."""

    def save(self, folder: Path) -> None:
        for path, booster in zip(self._get_booster_paths(folder), self.boosters, strict=True):
            path.write_text(booster.text, encoding="utf-8")

    def load(self, folder: Path) -> None:
        self.boosters = [Booster(path.read_text(encoding="utf-8")) for path in self._get_booster_paths(folder)]


def train_boosters(
    params: BoostingParams,
    objectives: Sequence[Mapping[str, str | float]],
    fit: tuple[Floats, Floats],
    stop: tuple[Floats, Floats],
    seed: int,
    feature_names: Sequence[str] = (),
) -> list[Booster]:
    """Train one booster for each of `objectives`, and keep its best iteration on the `stop` rows.

    `fit` and `stop` are (features, targets) pairs, which are binned once. Rows with a NaN target are excluded.
    `feature_names` are written to the model file if all of them are valid in LightGBM.
    """
    return call_without_torch(_train, params, objectives, fit, stop, seed, feature_names)


def _train(
    params: BoostingParams,
    objectives: Sequence[Mapping[str, str | float]],
    fit: tuple[Floats, Floats],
    stop: tuple[Floats, Floats],
    seed: int,
    feature_names: Sequence[str],
) -> list[Booster]:
    import lightgbm

    settings = params.model_dump(exclude={"n_estimators"})
    # LightGBM ignores `subsample` unless `subsample_freq` is set.
    settings |= {"subsample_freq": 1, "seed": seed, "deterministic": True, "force_col_wise": True, "verbosity": -1}

    def drop_missing_targets(features: Floats, targets: Floats) -> tuple[Floats, Floats]:
        is_observed = ~np.isnan(targets)
        return (features, targets) if is_observed.all() else (features[is_observed], targets[is_observed])

    has_valid_names = feature_names and all(re.fullmatch(r"[\w.-]+", name) for name in feature_names)
    training_set = lightgbm.Dataset(
        *drop_missing_targets(*fit), feature_name=list(feature_names) if has_valid_names else "auto", params=settings
    )
    validation_sets = [training_set.create_valid(*drop_missing_targets(*stop))]
    boosters = [
        lightgbm.train(settings | dict(objective), training_set, params.n_estimators, validation_sets)
        for objective in objectives
    ]
    return [Booster(booster.model_to_string()) for booster in boosters]


def _predict(text: str, features: Floats) -> Floats:
    return np.asarray(_parse_booster(text).predict(features))


def _compute_gains(text: str) -> Floats:
    return _parse_booster(text).feature_importance("gain")


@lru_cache(maxsize=64)
def _parse_booster(text: str) -> "lightgbm.Booster":
    import lightgbm

    return lightgbm.Booster(model_str=text)
