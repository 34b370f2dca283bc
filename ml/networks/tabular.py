"""Trunks that map scaled features (rows, features) to one vector per row (rows, width)."""

import torch
from torch import Tensor, nn


def build_mlp(feature_count: int, width: int, layer_count: int, dropout: float) -> nn.Module:
    """Return `layer_count` blocks of a linear layer, SiLU and dropout, each of `width` units."""
    sizes = [feature_count, *[width] * (layer_count - 1)]
    return nn.Sequential(*(part for size in sizes for part in (nn.Linear(size, width), nn.SiLU(), nn.Dropout(dropout))))


class FeatureTransformer(nn.Module):
    """The FT-Transformer of Gorishniy et al. (2021): one token per feature, plus a readout token."""

    def __init__(self, feature_count: int, width: int, layer_count: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.empty(1 + feature_count, width).uniform_(-1, 1) / width**0.5)
        self.offset = nn.Parameter(torch.empty(1 + feature_count, width).uniform_(-1, 1) / width**0.5)
        self.layers = nn.ModuleList(
            _FeatureTransformerLayer(width, head_count, dropout, is_first=index == 0) for index in range(layer_count)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.ReLU())

    def forward(self, features: Tensor) -> Tensor:
        tokens = torch.addcmul(self.offset, nn.functional.pad(features, (1, 0)).unsqueeze(-1), self.slope)
        for layer in self.layers:
            # Only the readout token is used after the last layer, so that layer does not update the other tokens.
            tokens = layer(tokens, 1 if layer is self.layers[-1] else tokens.shape[1])
        readout: Tensor = self.out(tokens[:, 0])
        return readout


class _FeatureTransformerLayer(nn.Module):
    """A pre-norm layer. The first attention has no norm, which would erase the magnitude of each feature.

    There is no attention dropout, which would disable the fused kernel on a CPU.
    """

    def __init__(self, width: int, head_count: int, dropout: float, is_first: bool) -> None:
        super().__init__()
        self.heads = head_count
        self.norm = nn.Identity() if is_first else nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.contract = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, width))

    def forward(self, tokens: Tensor, output_token_count: int) -> Tensor:
        """Map `tokens` (rows, tokens, width) to (rows, output_token_count, width)."""
        normalized = self.norm(tokens)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normalized[:, :output_token_count]), self.key(normalized), self.value(normalized))
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens[:, :output_token_count] + self.mix(attended.transpose(1, 2).flatten(2))
        signal, gate = self.expand(tokens).chunk(2, dim=-1)
        updated: Tensor = tokens + self.contract(signal * gate.relu())
        return updated
