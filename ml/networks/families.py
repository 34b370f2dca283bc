"""Quantile head families: parameterisations that transform base quantiles without quantile crossing.

Each takes `adjustment` (..., horizons, size) and `base` (..., horizons, levels). Except in the plain family, a zero
adjustment returns `base`, and an adjustment is relative to the width of `base`, so it has the same meaning in every
regime.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

# The location is nearly unpredictable, so this gain makes it learn more slowly than the scale, to limit overfitting.
_CENTRE_GAIN = 0.02
_LOG_LIMIT = 5.0


def get_quantile_width(quantiles: Tensor) -> Tensor:
    """Return the range (..., 1) of `quantiles` (..., levels), or 1 if there is only one level."""
    if quantiles.shape[-1] == 1:
        return torch.ones_like(quantiles)
    return quantiles[..., -1:] - quantiles[..., :1]


def compute_median(quantiles: Tensor, median_weights: Tensor) -> Tensor:
    """Return the median (..., 1) of `quantiles`, as their sum weighted by `median_weights` (levels,)."""
    return (quantiles * median_weights).sum(-1, keepdim=True)


def _compute_scale_factor(log_scale: Tensor) -> Tensor:
    return log_scale.clamp(-_LOG_LIMIT, _LOG_LIMIT).exp()


def _compute_gaps(quantiles: Tensor) -> Tensor:
    return quantiles[..., 1:] - quantiles[..., :-1]


class HeadFamily(nn.Module):
    """The base class of families. `size` is the number of network outputs per horizon."""

    size: int
    median_weights: Tensor

    def __init__(self, horizon_count: int, median_weights: Tensor) -> None:
        super().__init__()
        self.size = self.level_count = len(median_weights)
        self.register_buffer("median_weights", median_weights, persistent=False)

    def _accumulate_gaps(self, gaps: Tensor) -> Tensor:
        """Return quantiles that are separated by `gaps`, with the median at zero."""
        quantiles = pad(gaps.cumsum(-1), (1, 0))
        return quantiles - compute_median(quantiles, self.median_weights)

    def _transform_base(self, base: Tensor, shift: Tensor, scale: Tensor, gaps: Tensor) -> Tensor:
        return compute_median(base, self.median_weights) + scale * (
            _CENTRE_GAIN * get_quantile_width(base) * shift + self._accumulate_gaps(gaps)
        )


class PlainFamily(HeadFamily):
    """Predicts a location and positive gaps, and ignores `base`."""

    def forward(self, adjustment: Tensor, base: Tensor) -> Tensor:
        return adjustment[..., :1] + self._accumulate_gaps(softplus(adjustment[..., 1:]))


class ResidualFamily(HeadFamily):
    """Adds a residual to each base quantile, then sorts the result."""

    def forward(self, adjustment: Tensor, base: Tensor) -> Tensor:
        return (base + get_quantile_width(base) * adjustment / 10).sort().values


class LocationScaleFamily(HeadFamily):
    """Applies one shift and one scale factor to all base quantiles."""

    def __init__(self, horizon_count: int, median_weights: Tensor) -> None:
        super().__init__(horizon_count, median_weights)
        self.size = 2
        # Conditional on its scale, a return has thinner tails than the base, which is a mixture of scales.
        self.shape = nn.Parameter(torch.zeros(horizon_count, self.level_count - 1))

    def forward(self, adjustment: Tensor, base: Tensor) -> Tensor:
        return self._transform_base(
            base,
            adjustment[..., :1],
            _compute_scale_factor(adjustment[..., 1:]),
            _compute_gaps(base) * self.shape.exp(),
        )


class GapsFamily(HeadFamily):
    """Applies a shift and a scale factor, and also scales each gap separately."""

    def __init__(self, horizon_count: int, median_weights: Tensor) -> None:
        super().__init__(horizon_count, median_weights)
        self.size = self.level_count + 1

    def forward(self, adjustment: Tensor, base: Tensor) -> Tensor:
        return self._transform_base(
            base,
            adjustment[..., :1],
            _compute_scale_factor(adjustment[..., 1:2]),
            _compute_gaps(base) * _compute_scale_factor(adjustment[..., 2:] / 4),
        )


class MixtureFamily(HeadFamily):
    """Mixes the quantiles of learned regimes, initialised from low to high volatility with the base as their mean."""

    def __init__(self, horizon_count: int, median_weights: Tensor) -> None:
        super().__init__(horizon_count, median_weights)
        self.size = 4
        scales = torch.linspace(-2, 1, self.size).exp()
        self.shapes = nn.Parameter(
            (scales / scales.mean()).log()[:, None].repeat(horizon_count, 1, self.level_count - 1)
        )
        self.shifts = nn.Parameter(torch.zeros(horizon_count, self.size, 1))

    def forward(self, adjustment: Tensor, base: Tensor) -> Tensor:
        weights = adjustment.softmax(-1).unsqueeze(-1)
        shift = (weights * self.shifts).sum(-2)
        stretch = (weights * self.shapes.exp()).sum(-2)
        return self._transform_base(base, shift, torch.ones_like(shift), _compute_gaps(base) * stretch)


FAMILIES: dict[str, type[HeadFamily]] = {
    "plain": PlainFamily,
    "residual": ResidualFamily,
    "location-scale": LocationScaleFamily,
    "gaps": GapsFamily,
    "mixture": MixtureFamily,
}
