"""Output heads that map a step's vector to its distribution, in units of the step's initial scale.

An untrained head returns the initial distribution.
"""

import math
from abc import abstractmethod

import torch
from scipy.special import stdtrit
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from purgeline.ml.distributions.steps import STEP_LEVELS
from purgeline.ml.networks.losses import compute_elementwise_pinball

_MIN_DF = 2.05
# The mean is nearly unpredictable, so this gain makes it learn more slowly than the scale, to limit overfitting.
_MEAN_GAIN = 0.05
# The likelihood is flat in the degrees of freedom, so this gain enlarges their updates.
_DF_GAIN = 4.0
_SOFTPLUS_OF_ONE = math.log(math.e - 1)


def _compute_scale_factor(output: Tensor) -> Tensor:
    return softplus(output + _SOFTPLUS_OF_ONE).clamp(min=1e-4)


class StepHead(nn.Module):
    """The base class of step heads. `size` is the number of linear outputs per step."""

    size: int

    def __init__(self, width: int, initial_df: float) -> None:
        super().__init__()
        self.linear = nn.Linear(width, self.size)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    @abstractmethod
    def forward(self, vectors: Tensor, df: Tensor) -> Tensor:
        """Return (rows, steps, 3 or more): the mean, the scale, the degrees of freedom, then any quantiles."""

    @abstractmethod
    def compute_step_losses(self, parameters: Tensor, target: Tensor, log_scale: Tensor) -> Tensor:
        """Return the losses (rows, steps) of `parameters` against `target`, in units of the origin's scale.

        `log_scale` is the log of each step's initial scale in those units.
        """


class StudentStepHead(StepHead):
    size = 3

    def forward(self, vectors: Tensor, df: Tensor) -> Tensor:
        mean, scale, df_excess = self.linear(vectors).unbind(-1)
        excess = (df - _MIN_DF).clamp(min=1e-3)
        df_excess = softplus(_DF_GAIN * df_excess + excess + (-(-excess).expm1()).log())
        return torch.stack([_MEAN_GAIN * mean, _compute_scale_factor(scale), _MIN_DF + df_excess], -1)

    def compute_step_losses(self, parameters: Tensor, target: Tensor, log_scale: Tensor) -> Tensor:
        mean, scale, df = parameters.unbind(-1)
        log_normalizer = (df / 2).lgamma() - ((df + 1) / 2).lgamma() + (math.pi * df).log() / 2
        return (
            log_normalizer + log_scale + scale.log() + (df + 1) / 2 * (((target - mean) / scale).square() / df).log1p()
        )


class GaussianStepHead(StepHead):
    """A normal distribution, initialised with the variance of the Student-t."""

    size = 2

    def forward(self, vectors: Tensor, df: Tensor) -> Tensor:
        mean, scale = self.linear(vectors).unbind(-1)
        standard_deviation = (1 - 2 / df.clamp(min=3)).rsqrt()
        return torch.stack(
            [_MEAN_GAIN * mean, standard_deviation * _compute_scale_factor(scale), torch.full_like(df, math.inf)], -1
        )

    def compute_step_losses(self, parameters: Tensor, target: Tensor, log_scale: Tensor) -> Tensor:
        mean, scale, _ = parameters.unbind(-1)
        return math.log(2 * math.pi) / 2 + log_scale + scale.log() + ((target - mean) / scale).square() / 2


class QuantileStepHead(StepHead):
    """Quantiles, initialised to those of a Student-t with `initial_df`. Gaps are scaled, so they never cross."""

    size = len(STEP_LEVELS) + 1
    levels: Tensor
    gaps: Tensor

    def __init__(self, width: int, initial_df: float) -> None:
        super().__init__(width, initial_df)
        self.df = initial_df
        self.middle = STEP_LEVELS.index(0.5)
        self.register_buffer("levels", torch.tensor(STEP_LEVELS), persistent=False)
        self.register_buffer("gaps", torch.tensor(stdtrit(initial_df, STEP_LEVELS)).diff().float(), persistent=False)

    def forward(self, vectors: Tensor, df: Tensor) -> Tensor:
        outputs = self.linear(vectors)
        mean = _MEAN_GAIN * outputs[..., :1]
        scale = _compute_scale_factor(outputs[..., 1:2])
        offsets = pad((self.gaps * _compute_scale_factor(outputs[..., 2:] / 4)).cumsum(-1), (1, 0))
        knots = mean + scale * (offsets - offsets[..., self.middle, None])
        return torch.cat([mean, scale, torch.full_like(mean, self.df), knots], -1)

    def compute_step_losses(self, parameters: Tensor, target: Tensor, log_scale: Tensor) -> Tensor:
        return compute_elementwise_pinball(parameters[..., 3:], target, self.levels) * log_scale.exp()


HEADS: dict[str, type[StepHead]] = {
    "student-t": StudentStepHead,
    "gaussian": GaussianStepHead,
    "quantile": QuantileStepHead,
}
