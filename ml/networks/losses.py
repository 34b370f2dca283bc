"""Masked losses, which ignore NaN targets."""

from torch import Tensor


def compute_masked_mean(losses: Tensor, target: Tensor) -> Tensor:
    """Return the mean of `losses` (rows, horizons) where `target` is not NaN, without host synchronisation."""
    is_observed = ~target.isnan()
    return (losses * is_observed).sum() / is_observed.sum().clamp(min=1)


def compute_masked_pinball(quantiles: Tensor, target: Tensor, levels: Tensor) -> Tensor:
    """Return the mean pinball loss of `quantiles` (rows, horizons, levels) against `target` (rows, horizons)."""
    return compute_masked_mean(compute_elementwise_pinball(quantiles, target, levels), target)


def compute_elementwise_pinball(quantiles: Tensor, target: Tensor, levels: Tensor) -> Tensor:
    """Return the pinball loss per row and horizon, averaged over `levels`. It is invalid where `target` is NaN."""
    error = target.nan_to_num().unsqueeze(-1) - quantiles
    return (error * (levels - (error < 0).to(error.dtype))).mean(-1)
