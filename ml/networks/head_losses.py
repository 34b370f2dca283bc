"""The five terms of a quantile head's loss. Each function's name is the model param that weights the term."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss, softplus

from purgeline.ml.networks.families import compute_median, get_quantile_width
from purgeline.ml.networks.losses import compute_elementwise_pinball, compute_masked_mean

_MIN_WIDTH = 1e-6
# The temperature of the sigmoid that smooths the indicator "below the quantile", as a fraction of the forecast's width.
_SIGMOID_TEMPERATURE = 0.02


@dataclass(frozen=True)
class HeadLossInputs:
    """Predicted `quantiles` (members, rows, horizons, levels), their `base`, and the `target` (rows, horizons).

    `weight` (rows, 1) has a mean of 1. `realized` (rows, horizons) is the subsequent log realized volatility.
    """

    quantiles: Tensor
    base: Tensor
    target: Tensor
    levels: Tensor
    median_weights: Tensor
    weight: Tensor
    realized: Tensor | None = None

    @property
    def width(self) -> Tensor:
        return get_quantile_width(self.quantiles).clamp(min=_MIN_WIDTH)

    def average_losses(self, losses: Tensor, outcome: Tensor) -> Tensor:
        """Return the weighted mean of `losses` (members, rows, horizons) where `outcome` is not NaN."""
        return compute_masked_mean(losses.mean(0) * self.weight, outcome)


def pinball(inputs: HeadLossInputs) -> Tensor:
    return inputs.average_losses(
        compute_elementwise_pinball(inputs.quantiles, inputs.target, inputs.levels), inputs.target
    )


def shrinkage(inputs: HeadLossInputs) -> Tensor:
    """Return the mean squared distance of the quantiles from the base."""
    return (inputs.quantiles - inputs.base).square().mean()


def calibration(inputs: HeadLossInputs) -> Tensor:
    """Return the mean squared difference between each level and the fraction of outcomes below its quantile."""
    is_observed = ~inputs.target.isnan().unsqueeze(-1)
    margin = (inputs.quantiles - inputs.target.nan_to_num().unsqueeze(-1)) / inputs.width.detach()
    excess = ((margin / _SIGMOID_TEMPERATURE).sigmoid() - inputs.levels) * is_observed
    return (excess.sum(1) / is_observed.sum(0).clamp(min=1)).square().mean()


def direction(inputs: HeadLossInputs) -> Tensor:
    """Return the log loss of the outcome's sign, with the median over the width as the logit of a rise.

    The 5% and 95% quantiles of a logistic distribution are about six scales apart.
    """
    logit = 6 * (compute_median(inputs.quantiles, inputs.median_weights) / inputs.width.detach()).squeeze(-1)
    return inputs.average_losses(softplus(-inputs.target.nan_to_num().sign() * logit), inputs.target)


def distillation(inputs: HeadLossInputs) -> Tensor:
    """Return the Huber loss between log width and log realized volatility.

    Their mean difference is removed, so that the pinball loss alone determines it.
    """
    assert inputs.realized is not None
    is_observed = ~inputs.realized.isnan()
    residual = (inputs.width.squeeze(-1).log() - inputs.realized.nan_to_num()) * is_observed
    residual = residual - residual.sum(1, keepdim=True) / is_observed.sum(0).clamp(min=1)
    return inputs.average_losses(
        smooth_l1_loss(residual, torch.zeros_like(residual), reduction="none"), inputs.realized
    )


LOSS_TERMS: dict[str, Callable[[HeadLossInputs], Tensor]] = {
    term.__name__: term for term in (pinball, shrinkage, calibration, direction, distillation)
}
