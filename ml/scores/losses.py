"""Per-row losses, by which any two forecasts of the same rows can be compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.sample import Sample


@dataclass(frozen=True)
class LossInputs:
    """A `forecast` and its outcomes. The fields are those of `Sample`."""

    forecast: Forecast
    truth: Floats
    levels: tuple[float, ...]
    direction: Floats | None = None
    returns: Floats | None = None

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        return cls(sample.forecast, sample.truth, sample.levels, sample.direction, sample.returns)


@dataclass(frozen=True)
class RowLoss:
    """A non-negative loss for each row and horizon, which the significance table calls `name`.

    `compute` returns (rows, horizons), with NaN where a row is not scored, or None if the forecast does not support the
    loss. To pool horizons, it is divided by the training standard deviation to the `unit_power`. A loss that
    `is_directional` reads `direction` or `returns` instead of `truth`. Traces break ties by descending
    `compute_severity`, and call the loss `singular_name` if it has one.
    """

    name: str
    compute: Callable[[LossInputs], Floats | None]
    unit_power: int = 0
    is_directional: bool = False
    compute_severity: Callable[[LossInputs], Floats | None] | None = None
    singular_name: str | None = None

    @property
    def trace_name(self) -> str:
        return self.singular_name or self.name


def compute_mean_pinball(quantiles: Floats, truth: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the pinball loss of `quantiles` (..., levels) against `truth` (...), averaged over `levels`.

    At level t it is max(t e, (t - 1) e), where e = truth - quantile.
    """
    error = truth[..., None] - quantiles
    loss: Floats = (error * (np.array(levels) - (error < 0))).mean(axis=-1)
    return loss


def interpolate_median(quantiles: Floats, levels: tuple[float, ...]) -> Floats:
    """Return the median of `quantiles`, interpolated if 0.5 is not in `levels`."""
    weights = np.array([np.interp(0.5, levels, basis_vector) for basis_vector in np.eye(len(levels))])
    return quantiles @ weights


def get_forecast_location(forecast: Forecast, levels: tuple[float, ...]) -> Floats | None:
    """Return the point of `forecast`, else its median, else None."""
    if forecast.point is not None or forecast.quantiles is None:
        return forecast.point
    return interpolate_median(forecast.quantiles, levels)


def compute_signal(forecast: Forecast, levels: tuple[float, ...]) -> Floats:
    """Return the directional signal of `forecast`: positive for up, with the confidence as its magnitude."""
    signal = forecast.p_up - 0.5 if forecast.p_up is not None else get_forecast_location(forecast, levels)
    assert signal is not None
    return signal


def compute_brier(p_up: Floats, direction: Floats) -> Floats:
    """Return the squared error of the probability `p_up` against `direction`, which is 1 or -1."""
    return np.square(p_up - (1 + direction) / 2)


def compute_row_losses(sample: Sample, loss: RowLoss) -> Floats | None:
    """Return `loss` per row (rows,), or None if the forecast does not support it.

    It is a weighted sum over the observed horizons, in units of the training standard deviation.
    """
    if (losses := loss.compute(LossInputs.from_sample(sample))) is None:
        return None
    if loss.unit_power:
        losses = losses / sample.unit**loss.unit_power
    # Each horizon has the same total weight, as on the leaderboard, however few of its outcomes are observed.
    is_observed = ~np.isnan(losses)
    weights = (
        is_observed.any(axis=1).sum() / np.maximum(is_observed.sum(axis=0), 1) / max(1, is_observed.any(axis=0).sum())
    )
    return np.where(is_observed.any(axis=1), np.nansum(losses * weights, axis=1), np.nan)


def _compute_pinball_loss(inputs: LossInputs) -> Floats | None:
    quantiles = inputs.forecast.quantiles
    return None if quantiles is None else compute_mean_pinball(quantiles, inputs.truth, inputs.levels)


def _compute_squared_error(inputs: LossInputs) -> Floats | None:
    location = get_forecast_location(inputs.forecast, inputs.levels)
    return None if location is None else np.square(inputs.truth - location)


def _compute_brier_loss(inputs: LossInputs) -> Floats | None:
    if inputs.forecast.p_up is None or inputs.direction is None:
        return None
    return compute_brier(inputs.forecast.p_up, inputs.direction)


def _compute_opposing_signal(inputs: LossInputs) -> Floats | None:
    """Return the signal's magnitude, positive where its sign is wrong and negative where it is right."""
    forecast = inputs.forecast
    if inputs.direction is None or all(
        output is None for output in (forecast.point, forecast.quantiles, forecast.p_up)
    ):
        return None
    return -inputs.direction * compute_signal(forecast, inputs.levels)


def _compute_sign_error(inputs: LossInputs) -> Floats | None:
    opposing_signal = _compute_opposing_signal(inputs)
    return None if opposing_signal is None else (1 + np.sign(opposing_signal)) / 2


def _remove_direction_filter(inputs: LossInputs) -> LossInputs:
    """Return `inputs` with the sign of every non-zero return as its `direction`."""
    returns = inputs.returns
    return replace(inputs, direction=None if returns is None else np.where(returns == 0, np.nan, np.sign(returns)))


PINBALL_LOSS = RowLoss("pinball", _compute_pinball_loss, unit_power=1)
SQUARED_ERROR = RowLoss("squared error", _compute_squared_error, unit_power=2)
BRIER_LOSS = RowLoss("brier", _compute_brier_loss, is_directional=True, compute_severity=_compute_opposing_signal)
SIGN_ERROR = RowLoss(
    "wrong calls",
    _compute_sign_error,
    is_directional=True,
    compute_severity=_compute_opposing_signal,
    singular_name="wrong call",
)
UNFILTERED_SIGN_ERROR = replace(
    SIGN_ERROR,
    name="wrong calls on all rows",
    compute=lambda inputs: _compute_sign_error(_remove_direction_filter(inputs)),
    compute_severity=lambda inputs: _compute_opposing_signal(_remove_direction_filter(inputs)),
)
