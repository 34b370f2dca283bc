"""Computes rows of the metrics table from forecasts and labels."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.forecast_kind import (
    ForecastKind,
    Scorer,
    TargetStds,
    select_benchmarks,
)
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind, get_study_kinds
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.ml.models.contract import Forecast
from purgeline.warehouse.arrays import Ints
from purgeline.warehouse.contracts.study import METRIC_COLUMNS

ROW_KEYS = ["role", "fold", "symbol", "origin"]


def get_benchmark_names(study: Study, model: StudyModel) -> list[str]:
    """Return the baselines of `study` that have the forecast kind and the horizons of `model`."""
    return select_benchmarks(
        study, model, _filter_names_by_kind(study, study.models, get_forecast_kind(model.task.kind))
    )


def build_scorers(
    loader: ModelDataLoader, origins: pl.DataFrame, forecasts: Mapping[str, Forecast], target_stds: TargetStds
) -> dict[str, Scorer]:
    """Return a scorer for each of `forecasts`, of any kind, against those of its baselines that are in `forecasts`."""
    study = loader.tables.study
    scorers: dict[str, Scorer] = {}
    for kind in get_study_kinds(study):
        if names := _filter_names_by_kind(study, forecasts, kind):
            kind_forecasts = {name: forecasts[name] for name in names}
            scorers |= kind.score(loader, origins, kind_forecasts, {name: target_stds[name] for name in names})
    return scorers


def _filter_names_by_kind(study: Study, names: Iterable[str], kind: ForecastKind) -> list[str]:
    return [name for name in names if get_forecast_kind(study.models[name].task.kind) is kind]


def build_metrics_table(scorer: Scorer, slices: pl.DataFrame, caveats: Mapping[int, str | None]) -> pl.DataFrame:
    """Return the metrics of `scorer` overall, by fold and by slice.

    `slices` has one text column per way of grouping the rows. Each of `caveats` applies to its fold and to every group
    that includes rows of that fold.
    """
    records = []
    previous_indices: Ints = np.zeros(0, np.int64)
    for role, fold, slice_name, row_indices in _iter_row_groups(scorer.origins, slices):
        folds = np.unique(scorer.origins["fold"].to_numpy()[row_indices])
        caveat = "; ".join(dict.fromkeys(filter(None, map(caveats.get, folds)))) or None
        # A single fold has the same rows as the pooled group just before it, so the scores are reused.
        if not np.array_equal(row_indices, previous_indices):
            previous_indices = row_indices
            scores = list(scorer.compute_scores(row_indices, brief=slice_name is not None))
        for target, horizon, score in scores:
            scope = scorer.model.name, fold, role, target, horizon, slice_name
            records.append((*scope, score.metric, score.baseline, score.value, *score.interval, score.n, caveat))
    return pl.DataFrame(records, schema=METRIC_COLUMNS, orient="row")


def _iter_row_groups(origins: pl.DataFrame, slices: pl.DataFrame) -> Iterator[tuple[str, int | None, str | None, Ints]]:
    """Yield (role, fold, slice, row indices) for each group to score. None means all folds or all slices."""
    table = slices.with_columns(_role=origins["role"], _fold=origins["fold"]).with_row_index("_row")
    for (role,), role_rows in table.group_by("_role", maintain_order=True):
        yield role, None, None, role_rows["_row"].to_numpy()
        for (fold,), group_rows in role_rows.group_by("_fold", maintain_order=True):
            yield role, fold, None, group_rows["_row"].to_numpy()
        for name in slices.columns:
            for (value,), group_rows in sorted(role_rows.drop_nulls(name).group_by(name), key=lambda group: group[0]):
                if group_rows.height < role_rows.height:
                    yield role, None, f"{name}={value}", group_rows["_row"].to_numpy()
