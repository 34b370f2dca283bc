"""The input layers of a quantile head: feature scaling, token pooling, and lookup of the base quantiles."""

import torch
from torch import Tensor, nn

from purgeline.ml.arrays import Floats
from purgeline.ml.models.scaling import CLIP_LIMIT


class ScalingLayer(nn.Module):
    """The array scaling of `models.scaling` as a layer, so that an exported head accepts raw values."""

    scaler: Tensor

    def __init__(self, scaler: Floats) -> None:
        super().__init__()
        self.register_buffer("scaler", torch.tensor(scaler), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        scaled = (values.float() - self.scaler[0]) / self.scaler[1]
        return scaled.masked_fill(scaled.isnan(), 0).clamp(-CLIP_LIMIT, CLIP_LIMIT)


class AttentionPool(nn.Module):
    """Pools (rows, scales, patches, width) to (rows, scales x width) by content and position; initially a mean."""

    def __init__(self, scale_count: int, patch_count: int, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(scale_count, 1, width))
        self.position = nn.Parameter(torch.zeros(scale_count, 1, patch_count))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.float()
        weights = (self.query @ tokens.transpose(2, 3) + self.position).softmax(-1)
        return (weights @ tokens).flatten(1)


class RegimeLookup(nn.Module):
    """A regime table as a layer: maps `regime` (rows,) to its row of `table` (buckets + 1, horizons, levels)."""

    edges: Tensor
    table: Tensor

    def __init__(self, edges: Floats, table: Floats) -> None:
        super().__init__()
        self.register_buffer("edges", torch.tensor(edges, dtype=torch.float32), persistent=False)
        self.register_buffer("table", torch.tensor(table, dtype=torch.float32), persistent=False)

    def forward(self, regime: Tensor) -> Tensor:
        bucket = (regime[:, None] >= self.edges).sum(-1)
        return self.table[bucket.masked_fill(regime.isnan(), len(self.table) - 1)]
