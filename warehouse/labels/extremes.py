"""Labels computed from highs and lows: excursions and the triple barrier.

Each requires every bar of its horizon, so whether it is null does not depend on the outcome.
"""

import numpy as np
from pydantic import Field

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.labels.label import Label, compute_gap_free_mask, compute_trailing_volatility


class HighExcursion(Label):
    """The log of the horizon's highest high over the origin's close.

    With `closes`, the highest close is used instead, including the origin's. A path of returns determines that value.
    """

    kind = "high_excursion"
    unit = "log return"
    closes: bool = False

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        highest = (
            _compute_forward_max(bar_series["close"], indices - 1, horizon + 1)
            if self.closes
            else _compute_forward_max(bar_series["high"], indices, horizon)
        )
        return compute_gap_free_mask(bar_series, indices, horizon) * np.log(
            highest / bar_series["close"][indices]
        ), indices + horizon


class LowExcursion(Label):
    """The log of the horizon's lowest low over the origin's close. With `closes`, as for the high."""

    kind = "low_excursion"
    unit = "log return"
    closes: bool = False

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        lowest = -(
            _compute_forward_max(-bar_series["close"], indices - 1, horizon + 1)
            if self.closes
            else _compute_forward_max(-bar_series["low"], indices, horizon)
        )
        return compute_gap_free_mask(bar_series, indices, horizon) * np.log(
            lowest / bar_series["close"][indices]
        ), indices + horizon


class TripleBarrier(Label):
    """Which barrier a high or a low touches first: 1 the upper, -1 the lower, 0 neither within the horizon.

    The label is null if one bar touches both, because a bar does not record their order. The barriers are `width_bps`
    from the origin's close in log price or, by default, `sigmas` times the volatility of the last `window` bars, scaled
    to the horizon.
    """

    kind = "triple_barrier"
    unit = "class"
    classes = (-1, 0, 1)
    signed = True
    width_bps: float | None = Field(None, gt=0, le=10_000)
    sigmas: float = Field(1, gt=0, le=100)
    window: int = Field(96, ge=2, le=100_000)

    @property
    def lookback(self) -> int:
        return 1 if self.width_bps else self.window + 1

    def compute_outcomes(self, bar_series: BarSeries, indices: Ints, horizon: int) -> tuple[Floats, Ints]:
        if self.width_bps:
            width = self.width_bps / 1e4 * compute_gap_free_mask(bar_series, indices, horizon)
        else:
            width = (
                self.sigmas
                * np.sqrt(horizon)
                * compute_trailing_volatility(bar_series, indices, self.window)
                * compute_gap_free_mask(bar_series, indices, horizon)
            )
        upper = bar_series["close"][indices] * np.exp(width)
        lower = bar_series["close"][indices] * np.exp(-width)
        values = 0 * width
        end_indices = indices + horizon
        pending = np.flatnonzero(~np.isnan(width))
        for step in range(1, horizon + 1):
            hits_upper = bar_series["high"][indices[pending] + step] >= upper[pending]
            hits_lower = bar_series["low"][indices[pending] + step] <= lower[pending]
            hit = hits_upper | hits_lower
            values[pending[hit]] = np.where(hits_upper & hits_lower, np.nan, 1.0 * hits_upper - hits_lower)[hit]
            end_indices[pending[hit]] = indices[pending[hit]] + step
            pending = pending[~hit]
        return values, end_indices


def _compute_forward_max(values: Floats, indices: Ints, horizon: int) -> Floats:
    """Return the maximum of the `horizon` entries of `values` after each of `indices`.

    Window maxima are built by doubling, since two windows of length 2^k cover any length.
    """
    span = 1
    while 2 * span <= horizon:
        values = np.maximum(values[:-span], values[span:])
        span = 2 * span
    return np.maximum(values[indices + 1], values[indices + 1 + horizon - span])
