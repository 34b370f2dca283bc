"""The default forecast kind: a point, quantiles or a probability at each horizon."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.forecast_tables import (
    PREDICTIONS_TABLE,
    forecast_to_rows,
    get_predictions_contract,
    rows_to_forecast,
    validate_forecast,
)
from purgeline.assets.model_io.kinds.forecast_kind import (
    ForecastKind,
    PredictionTables,
    Scorer,
    TargetStds,
    select_benchmarks,
)
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.assets.study.trading_days import make_day_bootstrap
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import compute_row_losses
from purgeline.ml.scores.registry import get_metric
from purgeline.ml.scores.sample import Sample
from purgeline.ml.scores.scorers import compute_all_scores, get_candidate_losses
from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.role import Role


class HorizonKind(ForecastKind):
    """Forecasts that are stored directly in `predictions`."""

    table = PREDICTIONS_TABLE
    index_column = "horizon"
    is_standalone = True

    def validate(self, forecast: Forecast, row_count: int, model: StudyModel) -> Forecast:
        return validate_forecast(forecast, row_count, model.task, model.name)

    def to_table(
        self, loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, forecast: Forecast
    ) -> PredictionTables:
        rows, crossing_count = forecast_to_rows(origins, forecast, model.task, model.name)
        return {self.table: rows}, crossing_count

    def from_table(self, rows: pl.DataFrame, model: StudyModel, keys: Sequence[str]) -> tuple[pl.DataFrame, Forecast]:
        return rows_to_forecast(rows, model.task, keys)

    def contract(self, study: Study, rows: pl.DataFrame, roles: Sequence[Role]) -> TableContract:
        return get_predictions_contract(study.settings.levels, rows, roles)

    def score(
        self, loader: ModelDataLoader, origins: pl.DataFrame, forecasts: Mapping[str, Forecast], target_stds: TargetStds
    ) -> dict[str, Scorer]:
        models = loader.tables.study.models
        return {
            name: _build_scorer(loader, models[name], origins, forecasts, stds) for name, stds in target_stds.items()
        }


@dataclass(frozen=True)
class ForecastScorer(Scorer):
    """Scores one model's forecasts against baselines and outcomes."""

    forecast: Forecast
    baselines: Mapping[str, Forecast]
    truth: Floats
    unit: Floats
    returns: Floats | None
    direction: Floats | None

    @cached_property
    def symbol_codes(self) -> Ints:
        return self.origins["symbol"].rank("dense").to_numpy().astype(np.int64) - 1

    def select_sample(self, row_indices: Ints, brief: bool = False) -> Sample:
        return Sample(
            self.forecast[row_indices],
            {name: baseline[row_indices] for name, baseline in self.baselines.items()},
            self.truth[row_indices],
            self.unit[row_indices],
            self.model.task.levels,
            make_day_bootstrap(self.study, self.origins["origin"].gather(row_indices)),
            None if self.returns is None else self.returns[row_indices],
            None if self.direction is None else self.direction[row_indices],
            self.model.task.kind,
            brief,
            self.symbol_codes[row_indices],
        )

    def compute_scores(self, row_indices: Ints, brief: bool) -> Iterator[tuple[str, int | None, Score]]:
        """Yield (target, horizon, score) for `row_indices`. `brief` omits the detailed scores."""
        task = self.model.task
        for score in compute_all_scores(self.select_sample(row_indices, brief)):
            yield task.target, None if score.horizon is None else task.horizons[score.horizon], score

    def get_row_losses(self, loss: str) -> Floats | None:
        """Return `loss` for each row, or None if the forecast does not support it."""
        for candidate in get_candidate_losses(get_metric(self.study.settings.ranking.by)):
            if candidate.name == loss:
                return compute_row_losses(self.select_sample(np.arange(self.origins.height)), candidate)
        return None


def _build_scorer(
    loader: ModelDataLoader,
    model: StudyModel,
    origins: pl.DataFrame,
    forecasts: Mapping[str, Forecast],
    target_stds: Mapping[int, Floats],
) -> ForecastScorer:
    """Return the scorer of `model` at `origins`.

    `forecasts` holds the model's and its baselines' forecasts by name, and `target_stds` each fold's training standard
    deviations.
    """
    study = loader.tables.study
    target = study.labels[model.task.target]
    # A baseline for another target can still be compared on direction.
    baselines = {
        name: forecasts[name] if study.models[name].task.target == target.name else Forecast(p_up=forecasts[name].p_up)
        for name in select_benchmarks(study, model, forecasts)
    }
    truth = loader.load_outcomes(origins, target.name)
    returns = None
    direction = None
    if target.signed:
        returns = truth if target.name == "return" else loader.load_outcomes(origins, "return")
        direction_outcomes = (
            truth if target.classes or not study.target.classes else loader.load_outcomes(origins, study.target.name)
        )
        direction = np.where(direction_outcomes == 0, np.nan, np.sign(direction_outcomes))
    folds, fold_indices = np.unique(origins["fold"].to_numpy(), return_inverse=True)
    unit = np.array([target_stds[fold] for fold in folds])[fold_indices]
    return ForecastScorer(study, model, origins, forecasts[model.name], baselines, truth, unit, returns, direction)
