"""A network that outputs quantiles and the log odds of a positive return, which always agree in direction."""

import torch
from torch import Tensor, nn

from purgeline.ml.networks.losses import compute_masked_mean, compute_masked_pinball
from purgeline.ml.training.network import Batch, TrainableNetwork

# Direction is nearly unpredictable, so this gain makes it learn more slowly than the scale, to limit overfitting.
_LOG_ODDS_GAIN = 0.25


class DirectionalNetwork(TrainableNetwork):
    """Predicts a per-row shift, scale and gap stretch of the standard logistic distribution, its initial output.

    The median of a logistic distribution is its scale times the log odds of a positive value, so one output determines
    both. Gaps between quantiles are only multiplied by positive factors, so quantiles never cross.
    """

    levels: Tensor
    steps: Tensor

    def __init__(self, trunk: nn.Module, width: int, horizon_count: int, levels: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        # steps[gap, level] is the signed length of each gap that lies between the median and that level.
        edges = torch.tensor(sorted({*levels, 0.5})).logit()
        clamped_logits = self.levels.logit().clamp(edges[:-1, None], edges[1:, None])
        self.register_buffer("steps", clamped_logits - torch.zeros(1).clamp(edges[:-1, None], edges[1:, None]), False)
        self.trunk = trunk
        self.horizons = horizon_count
        self.head = nn.Linear(width, horizon_count * (2 + len(self.steps)))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, batch: Batch) -> Tensor:
        """Return (rows, horizons, 1 + levels) for `batch`: the log odds of a positive return, then the quantiles."""
        outputs = self.head(self.trunk(batch["features"])).unflatten(-1, (self.horizons, -1))
        log_odds = _LOG_ODDS_GAIN * outputs[..., :1]
        log_scale = outputs[..., 1:2]
        stretch = outputs[..., 2:]
        offsets = (stretch - stretch.mean(-1, keepdim=True)).clamp(-3, 3).exp() @ self.steps
        return torch.cat([log_odds, log_scale.clamp(-5, 5).exp() * (log_odds + offsets)], dim=-1)

    def compute_loss(self, batch: Batch) -> Tensor:
        outputs = self(batch)
        loss = compute_masked_pinball(outputs[..., 1:], batch["target"], self.levels)
        if (up := batch.get("up")) is None:
            return loss
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(
            outputs[..., 0], up.nan_to_num(), reduction="none"
        )
        return loss + compute_masked_mean(cross_entropy, up)
