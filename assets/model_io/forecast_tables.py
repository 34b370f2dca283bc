"""Converts between a `Forecast` and rows of the predictions table, and validates its shapes."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Forecast, Task
from purgeline.ml.scores.quantiles import format_level_name
from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.contracts.study import build_predictions_contract
from purgeline.warehouse.role import Role

PREDICTIONS_TABLE = "predictions"
SCALAR_COLUMNS = ("point", "p_up")


def get_forecast_columns(levels: Sequence[float]) -> list[str]:
    return ["point", *map(format_level_name, levels), "p_up"]


def forecast_to_rows(
    origins: pl.DataFrame, forecast: Forecast, task: Task, model_name: str
) -> tuple[pl.DataFrame, int]:
    """Return `forecast` as one row per horizon and origin, and the number of rows whose quantiles crossed.

    Quantiles are sorted. Raises `ModelError`, naming `model_name`, if `forecast` has the wrong type or shape.
    """
    forecast = validate_forecast(forecast, origins.height, task, model_name)
    columns = {name: values for name in SCALAR_COLUMNS if (values := getattr(forecast, name)) is not None}
    crossing_count = 0
    if (quantiles := forecast.quantiles) is not None:
        crossing_count = int((np.diff(quantiles) < 0).any(axis=-1).sum())
        columns |= dict(zip(map(format_level_name, task.levels), np.sort(quantiles).transpose(2, 0, 1), strict=True))
    frames = (
        origins.with_columns(
            pl.lit(task.target).alias("target"),
            pl.lit(horizon, pl.Int32).alias("horizon"),
            *(
                pl.Series(name, columns[name][:, index])
                for name in get_forecast_columns(task.levels)
                if name in columns
            ),
        )
        for index, horizon in enumerate(task.horizons)
    )
    return pl.concat(frames), crossing_count


def rows_to_forecast(rows: pl.DataFrame, task: Task, keys: Sequence[str]) -> tuple[pl.DataFrame, Forecast]:
    """Return the sorted distinct `keys` of one model's `rows`, and the forecast for each."""
    rows = rows.sort(*keys, "horizon")
    horizon_count = len(task.horizons)
    scalars = {
        name: rows[name].to_numpy().reshape(-1, horizon_count) for name in SCALAR_COLUMNS if name in rows.columns
    }
    levels = [format_level_name(level) for level in task.levels]
    quantiles = (
        rows.select(levels).to_numpy().reshape(-1, horizon_count, len(levels)) if levels[0] in rows.columns else None
    )
    return rows.select(keys).gather_every(horizon_count), Forecast(scalars.get("point"), quantiles, scalars.get("p_up"))


def get_predictions_contract(levels: Sequence[float], rows: pl.DataFrame, roles: Sequence[Role]) -> TableContract:
    """Return the contract for the forecast columns present in `rows`, allowing only `roles`."""
    columns = [name for name in get_forecast_columns(levels) if name in rows.columns]
    return build_predictions_contract(columns, [name for name in columns if name not in SCALAR_COLUMNS], roles)


def validate_forecast(forecast: Forecast, row_count: int, task: Task, model_name: str) -> Forecast:
    """Return a float64 copy of `forecast`. Raises `ModelError`, naming `model_name`, for a wrong type or shape."""
    if not isinstance(forecast, Forecast):
        raise ModelError(f"{model_name} returned {type(forecast).__name__}. Return a `purgeline.Forecast`.")
    shape = {"rows": row_count, "horizons": len(task.horizons)}
    shapes = dict.fromkeys(SCALAR_COLUMNS, shape) | {"quantiles": shape | {"levels": len(task.levels)}}
    arrays = {
        name: validate_shape(values, lengths, model_name, name)
        for name, lengths in shapes.items()
        if (values := getattr(forecast, name)) is not None
    }
    return Forecast(arrays.get("point"), arrays.get("quantiles"), arrays.get("p_up"))


def validate_shape(values: Floats, lengths: Mapping[str, int], model_name: str, field_name: str) -> Floats:
    """Return `values` in float64, or raise `ModelError` unless its axes have `lengths`.

    The result is a copy, because a model may reuse its output array.
    """
    if np.shape(values) != (shape := tuple(lengths.values())):
        axes = ", ".join(lengths)
        raise ModelError(
            f"{model_name} returned `{field_name}` of shape {np.shape(values)}. It must be ({axes}), here {shape}."
        )
    return np.array(values, dtype=np.float64)
