"""Applies the row losses of `ml.scores` to rows of the predictions table."""

import re

import polars as pl

from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.losses import BRIER_LOSS, PINBALL_LOSS, SIGN_ERROR, SQUARED_ERROR, LossInputs
from purgeline.ml.scores.quantiles import format_level_name
from purgeline.warehouse.arrays import Floats

_FORECAST_COLUMN_PATTERN = re.compile(r"point|p_up|q\d+")


def get_forecast_value_columns(rows: pl.DataFrame) -> list[str]:
    """Return the names of the point, probability and quantile columns of `rows` that have no nulls."""
    return [name for name in rows.columns if _FORECAST_COLUMN_PATTERN.fullmatch(name) and not rows[name].has_nulls()]


def build_loss_inputs(
    rows: pl.DataFrame,
    levels: tuple[float, ...],
    observed: Floats,
    direction: Floats | None = None,
    returns: Floats | None = None,
) -> LossInputs:
    """Return the forecasts in `rows` and their outcomes (rows,) as arrays with a horizon axis of length 1."""
    available_columns = get_forecast_value_columns(rows)
    quantile_columns = [format_level_name(level) for level in levels]
    scalar_outputs = {name: rows.select(name).to_numpy() for name in ("point", "p_up") if name in available_columns}
    forecast = Forecast(
        scalar_outputs.get("point"),
        rows.select(quantile_columns).to_numpy()[:, None] if quantile_columns[0] in available_columns else None,
        scalar_outputs.get("p_up"),
    )
    return LossInputs(
        forecast,
        observed[:, None],
        levels,
        None if direction is None else direction[:, None],
        None if returns is None else returns[:, None],
    )


def compute_forecast_losses(
    rows: pl.DataFrame, levels: tuple[float, ...], observed: Floats, direction: Floats | None
) -> dict[str, Floats]:
    """Return each loss that the forecasts in `rows` support, keyed by name.

    `observed` is NaN where the outcome is unknown. `direction` is also NaN where the row is not scored for direction.
    """
    inputs = build_loss_inputs(rows, levels, observed, direction)
    losses = {loss.trace_name: loss.compute(inputs) for loss in (PINBALL_LOSS, SQUARED_ERROR, SIGN_ERROR, BRIER_LOSS)}
    if inputs.forecast.point is None:
        # A median has a squared error for comparisons, but no metric aggregates it.
        del losses[SQUARED_ERROR.trace_name]
    return {name: values[:, 0] for name, values in losses.items() if values is not None}
