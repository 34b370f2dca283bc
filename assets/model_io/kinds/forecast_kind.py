"""The `ForecastKind` and `Scorer` base classes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import Score
from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.role import Role

# The tables by name, and the number of rows that had crossing quantiles.
type PredictionTables = tuple[dict[str, pl.DataFrame], int]
# Named arrays whose first axis is the origin.
type RowLosses = dict[str, Floats]
# The standard deviation of the training target at each horizon, by model name and fold.
type TargetStds = Mapping[str, Mapping[int, Floats]]


@dataclass(frozen=True)
class MetricLosses:
    """The loss `name` of each origin, for tracing. `severity` breaks ties, and `horizon` is the one to display."""

    name: str
    horizon: int
    values: Floats
    severity: Floats


@dataclass(frozen=True)
class Scorer(ABC):
    """Scores one model at `origins`, which has the columns `role`, `fold`, `symbol` and `origin`."""

    study: Study
    model: StudyModel
    origins: pl.DataFrame

    @abstractmethod
    def compute_scores(self, row_indices: Ints, brief: bool) -> Iterator[tuple[str, int | None, Score]]:
        """Yield (target, horizon, score) for `row_indices`. `brief` omits the detailed scores."""

    @abstractmethod
    def get_row_losses(self, loss: str) -> Floats | None:
        """Return `loss` for each row, or None if the forecast does not support it."""

    def get_stored_losses(self) -> RowLosses:
        """Return the losses that a `StoredLossKind` stores. Other kinds have none."""
        return {}

    def get_independent_losses(self) -> RowLosses:
        """Return the row losses of this forecast without its dependence structure, by the name of the loss to test."""
        return {}


class ForecastKind(ABC):
    """One form of model output. Every kind writes rows of `predictions`, and may add a table of its own."""

    # The table that holds a model's direct output, and the column that distinguishes the rows of one origin.
    table: ClassVar[str]
    index_column: ClassVar[str]
    # Features that the kind itself reads. They are added to each of its models.
    required_features: ClassVar[tuple[str, ...]] = ()
    # Losses for significance tests, in order of preference. They precede those of the ranking metric.
    loss_names: ClassVar[tuple[str, ...]] = ()
    # Whether a forecast converts to rows without a workspace, as an export or a standalone pyfunc model requires.
    is_standalone: ClassVar[bool] = False
    # Whether `to_table` is multithreaded, so that blocks are built one at a time.
    uses_all_cores: ClassVar[bool] = False

    @abstractmethod
    def validate(self, forecast: Forecast, row_count: int, model: StudyModel) -> Forecast:
        """Return a float64 copy of the output of `model`, or raise `ModelError` if its type or shape is wrong."""

    @abstractmethod
    def to_table(
        self, loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, forecast: Forecast
    ) -> PredictionTables:
        """Return a validated `forecast` as rows of `table` and of `predictions`, with the columns of `origins`."""

    @abstractmethod
    def from_table(self, rows: pl.DataFrame, model: StudyModel, keys: Sequence[str]) -> tuple[pl.DataFrame, Forecast]:
        """Return the sorted distinct `keys` of the `rows` of `model` in `table`, and the forecast for each."""

    @abstractmethod
    def contract(self, study: Study, rows: pl.DataFrame, roles: Sequence[Role]) -> TableContract:
        """Return the contract of `table` for the columns present in `rows`, allowing only `roles`."""

    @abstractmethod
    def score(
        self, loader: ModelDataLoader, origins: pl.DataFrame, forecasts: Mapping[str, Forecast], target_stds: TargetStds
    ) -> dict[str, Scorer]:
        """Return a scorer for each model in `target_stds`, against those of its benchmarks that are in `forecasts`.

        `forecasts` holds forecasts of this kind at `origins`, by model name.
        """

    def get_settings_error(self, study: Study) -> str | None:
        """Return why the settings of `study` are invalid for models of this kind, or None."""
        return None

    def get_horizon_target(self, target: str) -> str:
        """Return the label on which the `predictions` rows of a model of `target` are traded, plotted and monitored."""
        return target

    def get_horizons(self, study: Study, model: StudyModel) -> tuple[int, ...]:
        """Return the horizons of the `predictions` rows of `model`."""
        return model.task.horizons

    def has_signal(self, study: Study, target: str) -> bool:
        """Return whether forecasts of `target` give a direction to trade."""
        return study.labels[self.get_horizon_target(target)].signed

    def is_finite(self, forecast: Forecast) -> bool:
        """Return whether a validated `forecast` has values, all of them finite."""
        arrays = [values for values in vars(forecast).values() if values is not None and values.size]
        return bool(arrays) and all(np.isfinite(values).all() for values in arrays)

    def compute_tolerance_scale(self, magnitudes: Floats, columns: Sequence[str]) -> Floats:
        """Return the scale of the causality audit's tolerance for `columns`, whose mean sizes are `magnitudes`.

        By default all columns share one unit.
        """
        return np.full_like(magnitudes, magnitudes.max())


class StoredLossKind(ForecastKind):
    """A kind whose row losses are expensive, so the losses asset computes them once and scores are built from them."""

    @abstractmethod
    def compute_losses(
        self, loader: ModelDataLoader, model: StudyModel, origins: pl.DataFrame, forecast: Forecast
    ) -> RowLosses:
        """Return the losses of `forecast` at each of `origins`."""

    @abstractmethod
    def get_loss_columns(self, losses: RowLosses) -> list[pl.Series]:
        """Return the columns of the losses table: `crps` and `steps`, the number of outcomes that it averages."""

    @abstractmethod
    def select_metric_losses(
        self, stored_losses: RowLosses, metric: str, horizon: int | None, horizons: Sequence[int]
    ) -> MetricLosses:
        """Return the losses that `metric` averages at `horizon`, or pooled if None. `horizons` are the study's."""

    @abstractmethod
    def score_losses(
        self, study: Study, model: StudyModel, origins: pl.DataFrame, losses: Mapping[str, RowLosses]
    ) -> Scorer:
        """Return the scorer of `model`. `losses` holds its own and its benchmarks' losses, by model name."""

    def score(
        self, loader: ModelDataLoader, origins: pl.DataFrame, forecasts: Mapping[str, Forecast], target_stds: TargetStds
    ) -> dict[str, Scorer]:
        study = loader.tables.study
        losses = {
            name: self.compute_losses(loader, study.models[name], origins, forecast)
            for name, forecast in forecasts.items()
        }
        return {name: self.score_losses(study, study.models[name], origins, losses) for name in target_stds}


def select_benchmarks(study: Study, model: StudyModel, candidates: Collection[str]) -> list[str]:
    """Return the baselines of `study` that are among `candidates` and have the horizons of `model`."""
    return [
        name
        for name in study.baselines
        if name in candidates and study.models[name].task.horizons == model.task.horizons
    ]
