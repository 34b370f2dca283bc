"""A Gaussian copula with a low-rank-plus-diagonal correlation matrix."""

import math

import torch
from torch import Tensor, nn

from purgeline.ml.networks.paths.patches import create_embedding
from purgeline.ml.training.network import Batch, TrainableNetwork


def compute_copula_log_density(weights: Tensor, scores: Tensor) -> Tensor:
    """Return the copula's log density (rows,) at the normal `scores` (rows, steps), marginalising out NaN scores.

    The correlation is I + W W', scaled to a unit diagonal, for `weights` W (rows, steps, rank). Marginalising a
    Gaussian drops rows of W, and by the Woodbury identity only a rank x rank matrix is factorised.
    """
    weights = weights * ~scores.isnan()[..., None]
    scores = scores.nan_to_num()
    variance = 1 + weights.square().sum(-1)
    scaled_scores = scores * variance.sqrt()
    capacitance = weights.mT @ weights + torch.eye(weights.shape[-1], device=weights.device, dtype=weights.dtype)
    cholesky_factor = torch.linalg.cholesky_ex(capacitance).L
    explained = torch.linalg.solve_triangular(cholesky_factor, weights.mT @ scaled_scores[..., None], upper=False)
    log_determinant = 2 * cholesky_factor.diagonal(dim1=1, dim2=2).log().sum(-1) - variance.log().sum(-1)
    density: Tensor = (
        explained.square().sum((1, 2)) - (scaled_scores.square() - scores.square()).sum(-1) - log_determinant
    )
    return density / 2


class CopulaNetwork(TrainableNetwork):
    """Predicts loadings (rows, steps, rank). Each factor's strength depends on the row's `statistics`, if any.

    It is initialised near independence, because the gradient is zero at exact independence.
    """

    def __init__(self, step_count: int, rank: int, statistic_count: int) -> None:
        super().__init__()
        self.weights = create_embedding(step_count, rank)
        self.strength = nn.Parameter(torch.zeros(statistic_count, rank))

    def forward(self, batch: Batch) -> Tensor:
        weights = self._compute_weights(batch)
        return weights * (1 + weights.square().sum(-1, keepdim=True)).rsqrt()

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the negative log likelihood of the normal scores in `batch`, per observed step."""
        scores = batch["scores"]
        independent_loss = (scores.square() + math.log(2 * math.pi)).nansum() / 2
        return (independent_loss - compute_copula_log_density(self._compute_weights(batch), scores).sum()) / (
            ~scores.isnan()
        ).sum().clamp(min=1)

    def _compute_weights(self, batch: Batch) -> Tensor:
        return self.weights * 2 * (batch["statistics"] @ self.strength).sigmoid()[:, None]
