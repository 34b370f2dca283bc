"""Gradient-boosted correction of a base path forecast (LightGBM)."""

from pathlib import Path

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import Floats
from purgeline.ml.models.boosting import BoostedModel, BoostingParams, train_boosters
from purgeline.ml.models.contract import Examples
from purgeline.ml.models.paths.correction import CORRECTION_COMPONENTS, CorrectionModel, CorrectionParams, TrainingData


class BoostedPathParams(BoostingParams, CorrectionParams):
    learning_rate: float = Field(0.05, gt=0)
    min_child_samples: int = Field(1000, ge=1)


class BoostedPath(CorrectionModel, BoostedModel):
    """LightGBM on the origin's features and the path segment, with one booster for drift and one for scale."""

    type_id = "purgeline.ml.models.paths.boosted.BoostedPath"
    params_type = BoostedPathParams
    params: BoostedPathParams

    def fit(self, fit: Examples, stop: Examples) -> None:
        self.boosters = []
        super().fit(fit, stop)

    def fit_correction_component(self, component: str, fit: TrainingData, stop: TrainingData) -> Floats:
        self.state["stretches"] = np.arange(float(fit.targets.shape[1]))
        settings = BoostingParams(**self.params.model_dump(exclude={"parent"}))
        datasets = [(self._expand_by_segment(data.features), data.targets.ravel()) for data in (fit, stop)]
        self.boosters += train_boosters(settings, [{"objective": "l2"}], datasets[0], datasets[1], self.task.seed)
        return np.asarray(self.boosters[-1].compute_gains()[:-1])

    def predict_component(self, component: str, features: Floats) -> Floats:
        values = (
            self.boosters[CORRECTION_COMPONENTS.index(component)].predict(self._expand_by_segment(features))
            if len(features)
            else np.empty(0)
        )
        return np.asarray(values).reshape(len(features), len(self.state["stretches"]))

    def save(self, folder: Path) -> None:
        CorrectionModel.save(self, folder)
        BoostedModel.save(self, folder)

    def load(self, folder: Path) -> None:
        CorrectionModel.load(self, folder)
        BoostedModel.load(self, folder)

    def _expand_by_segment(self, features: Floats) -> Floats:
        """Return one row per origin and segment: its `features`, followed by the segment index."""
        segments = self.state["stretches"].astype(np.float32)
        return np.column_stack([features.repeat(len(segments), axis=0), np.tile(segments, len(features))])

    def _get_booster_paths(self, directory: Path) -> list[Path]:
        return [directory / f"{component}.txt" for component in CORRECTION_COMPONENTS]
