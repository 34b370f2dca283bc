"""Labels computed from close-to-close returns."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.labels.label import Label, compute_gap_free_mask, compute_trailing_volatility


class ReturnLabel(Label):
    """The log return from the origin's close to the close `horizon` slots later."""

    kind = "return"
    unit = "log return"
    signed = True

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        return bar_series.compute_log_returns(indices, indices + horizon), indices + horizon


class TradedReturn(Label):
    """The log return that an order can realise: from the next bar's open to the horizon's last close."""

    kind = "traded_return"
    unit = "log return"
    signed = True

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        first_bar_return = np.log(bar_series["close"][indices + 1] / bar_series["open"][indices + 1])
        return first_bar_return + bar_series.compute_log_returns(indices + 1, indices + horizon), indices + horizon


class ScaledReturn(Label):
    """The return over what the last `window` bars' volatility implies for the horizon."""

    kind = "scaled_return"
    unit = "standard deviations"
    signed = True
    window: int = Field(96, ge=2, le=100_000)

    @property
    def lookback(self) -> int:
        return self.window + 1

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        horizon_volatility = compute_trailing_volatility(bar_series, indices, self.window) * np.sqrt(horizon)
        return bar_series.compute_log_returns(indices, indices + horizon) / horizon_volatility, indices + horizon


class RealizedVariance(Label):
    """The summed squared bar returns."""

    kind = "realized_variance"
    unit = "squared log return"

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        cumulative_squares = np.cumsum(np.nan_to_num(bar_series.returns) ** 2)
        return compute_gap_free_mask(bar_series, indices, horizon) * (
            cumulative_squares[indices + horizon] - cumulative_squares[indices]
        ), indices + horizon


class RealizedVolatility(RealizedVariance):
    """The log of the root of the summed squared bar returns. Null if the price never moved."""

    kind = "log_realized_volatility"
    unit = "log of log return"

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        variance, end_indices = super().compute_outcomes(bar_series, indices, horizon)
        return np.log(variance) / 2, end_indices


class SignLabel(Label):
    """The return's sign, or 0 inside a no-trade band of `band_bps` on each side."""

    kind = "sign"
    unit = "class"
    classes = (-1, 0, 1)
    signed = True
    band_bps: float = Field(0, ge=0, le=10_000)

    @property
    def filter(self) -> str:
        return f"|return| > {self.band_bps:g} bps"

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        returns = bar_series.compute_log_returns(indices, indices + horizon)
        return np.where(np.abs(returns) <= self.band_bps / 1e4, 0.0, np.sign(returns)), indices + horizon


class StepReturn(Label):
    """A path: the return of each single bar up to the longest horizon, with its step as `horizon`.

    A step that is missing, or past the session's close, is null and does not affect the other steps.
    """

    kind = "step_return"
    unit = "log return"

    def get_horizons(self, study_horizons: Sequence[int]) -> tuple[int, ...]:
        return tuple(range(1, max(study_horizons) + 1))

    def get_required_horizon(self, study_horizons: Sequence[int]) -> int:
        return 1

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        return bar_series.returns[indices + horizon], indices + horizon
