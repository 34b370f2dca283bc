"""Refits a model on the altered rows of one control, and scores the refit."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.training.fits import FitStep, compute_target_std
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.assets.study.settings import CONTROL_LABELS
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.distributions.marginals import compute_marginal_quantiles
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores import controls
from purgeline.ml.scores.sample import Sample
from purgeline.warehouse.arrays import to_time_column
from purgeline.warehouse.contracts.evaluation import CONTROLS_CONTRACT
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES

UNALTERED = "unaltered"
CONTROL_ROLES = (*TRAINING_ROLES, Role.VALIDATION)
_PERTURBATIONS = {
    UNALTERED: lambda data, rng: data,
    "time_shift": controls.shift_outcomes_in_time,
    "independent": controls.draw_independent_outcomes,
    "decodable": controls.plant_decodable_target,
    "shuffled_embeddings": controls.shuffle_tokens,
}


def load_control_data(loader: ModelDataLoader, model: StudyModel, fold: int, control: str) -> controls.ControlData:
    """Return a sample of the rows of `fold`, altered as `control` requires."""
    origins = [_select_origins(loader, model, fold, role) for role in CONTROL_ROLES]
    parts = [loader.load_examples(role_origins, model) for role_origins in origins]
    if model.needs.history:
        inputs = loader.load_inputs(origins[-1], model)
        parts[-1] = replace(
            parts[-1], inputs=inputs if control == UNALTERED else controls.clear_outcome_history(inputs)
        )
    data = controls.ControlData(parts, model.task.kind, model.needs.labels)
    if label := CONTROL_LABELS.get(control):
        return data.replace_target([loader.load_outcomes(role_origins, label) for role_origins in origins])
    rng = np.random.default_rng([model.task.seed, *control.encode()])
    perturbed: controls.ControlData = _PERTURBATIONS[control](data, rng)
    return perturbed


def refit_and_predict(
    loader: ModelDataLoader, fit: FitStep, data: controls.ControlData, parent_directories: Mapping[str, Path]
) -> Forecast:
    """Fit the model of `fit` on `data` and forecast its validation rows. A path becomes the quantiles of its steps."""
    training, stop, validation = data.splits
    model = fit.fit_model(loader.context, training, stop, parent_directories=parent_directories)
    forecast = fit.forecast_kind.validate(model.predict(validation.inputs), len(validation), fit.model)
    if forecast.steps:
        return Forecast(quantiles=compute_marginal_quantiles(forecast.steps, fit.model.task.levels))
    return forecast


def score_control(
    fit: FitStep, fold: int, control: str, data: controls.ControlData, forecast: Forecast
) -> pl.DataFrame:
    """Return the rows of the controls table for `forecast`, without the scores that are not finite."""
    task = fit.model.task
    training, stop, validation = data.splits
    unit = np.broadcast_to(compute_target_std(training, stop), validation.target.shape)
    bootstrap = make_day_bootstrap(fit.study, to_time_column(validation.inputs.origin))
    sample = Sample(forecast, {}, validation.target, unit, task.levels, bootstrap, symbol=validation.inputs.symbol)
    records = []
    with np.errstate(divide="ignore", invalid="ignore"):
        for score in controls.compute_control_scores(sample, training):
            horizon = None if score.horizon is None else task.horizons[score.horizon]
            records.append(
                (control, fit.model.name, fold, horizon, score.metric, score.value, *score.interval, score.n)
            )
    return pl.DataFrame(records, dict(CONTROLS_CONTRACT.columns), orient="row").filter(pl.col("value").is_finite())


def _select_origins(loader: ModelDataLoader, model: StudyModel, fold: int, role: Role) -> pl.DataFrame:
    """Return those origins of a seeded sample of `fold` and `role`, of at most `control_rows`, that have a target."""
    origins = loader.load_origins(fold, [role])
    max_rows = loader.tables.study.settings.control_rows
    if origins.height > max_rows:
        rng = np.random.default_rng(model.task.seed)
        origins = origins[np.sort(rng.choice(origins.height, max_rows, replace=False))]
    return origins[np.flatnonzero(~np.isnan(loader.load_outcomes(origins, model.task.target)).all(axis=1))]
