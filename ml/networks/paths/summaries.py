"""Fixed window averages, which attention could learn only from far more rows than a few symbols provide."""

import math

import torch
from torch import Tensor, nn

from purgeline.ml.models.mrpt.layout import BranchLayout
from purgeline.ml.models.scaling import CLIP_LIMIT
from purgeline.ml.networks.paths.preprocessing import NormalizedWindow

_AVERAGED_COLUMNS = ("return", "range", "volatility", "relative_volume")
# Half-lives of the exponential moving averages.
_HALF_LIFE_BUCKETS = (1.0, 4.0, 16.0, 64.0, 256.0)
# Keeps the log of a magnitude finite for flat bars, and keeps standard deviations positive.
_FLOOR = 0.05
# Scales time-of-day deviations to the order of 1.
_SEASONAL_GAIN = 3.0


class WindowSummary(nn.Module):
    """Computes `RECENT_WIDTH` statistics per row and `SEASONAL_WIDTH` per step, with no learnable weights."""

    RECENT_WIDTH = len(_HALF_LIFE_BUCKETS) * len(_AVERAGED_COLUMNS)
    SEASONAL_WIDTH = 6
    averaged: Tensor
    decays: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, branch: BranchLayout, bars_per_day: int) -> None:
        super().__init__()
        self.bucket = branch.bucket
        self.bars_per_day = bars_per_day
        decays = 0.5 ** (torch.arange(branch.length - 1, -1, -1) / torch.tensor(_HALF_LIFE_BUCKETS)[:, None])
        self.register_buffer(
            "averaged", torch.tensor([*map(branch.columns.index, _AVERAGED_COLUMNS)]), persistent=False
        )
        self.register_buffer("decays", decays.clamp(min=1e-12), persistent=False)
        self.register_buffer("centre", torch.zeros(self.RECENT_WIDTH))
        self.register_buffer("spread", torch.ones(self.RECENT_WIDTH))

    def fit_standardization(self, window: NormalizedWindow) -> None:
        """Set the mean and standard deviation of the moving averages from the training rows in `window`."""
        means = self._compute_weighted_means(window, self.decays).flatten(1)
        self.centre = means.mean(0)
        self.spread = means.std(0, correction=0) + _FLOOR

    def compute_recent_averages(self, window: NormalizedWindow) -> Tensor:
        """Return the moving averages of `window` (rows, RECENT_WIDTH), standardised on the training rows."""
        return ((self._compute_weighted_means(window, self.decays).flatten(1) - self.centre) / self.spread).clamp(
            -CLIP_LIMIT, CLIP_LIMIT
        )

    def compute_seasonal_deviations(self, window: NormalizedWindow, since_open: Tensor) -> Tensor:
        """Return how each step's time of day, then the origin's, deviated from the mean of `window`.

        The shape is (rows, steps, SEASONAL_WIDTH). It measures the drift of the intraday seasonality since the fit.
        """
        last_bar = ((window.session_angle * (self.bars_per_day / (2 * math.pi))).round() - 1)[
            :, None
        ] % self.bars_per_day
        bars = torch.cat([(since_open[:, :1] - 1) % self.bars_per_day, since_open], 1)[..., None].float()
        time_of_day_means = self._compute_weighted_means(
            window, ((last_bar - self.bucket < bars) & (bars <= last_bar)).float()
        )
        overall_means = self._compute_weighted_means(window, torch.ones_like(last_bar))
        log_ratios = ((time_of_day_means[..., 1:3] + _FLOOR) / (overall_means[..., 1:3] + _FLOOR)).log()
        deviations = (
            _SEASONAL_GAIN
            * torch.cat([log_ratios, time_of_day_means[..., 3:] - overall_means[..., 3:]], -1)
            * time_of_day_means.any(-1, keepdim=True)
        )
        return torch.cat([deviations[:, 1:], deviations[:, :1].expand_as(deviations[:, 1:])], -1)

    def _compute_weighted_means(self, window: NormalizedWindow, weights: Tensor) -> Tensor:
        """Return the means (rows, means, columns) over present buckets, for `weights` (..., means, length)."""
        sums = weights @ torch.cat([window.values.index_select(-1, self.averaged), window.is_present[..., None]], -1)
        return sums[..., :-1] / sums[..., -1:].clamp(min=1e-9)
