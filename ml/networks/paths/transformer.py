"""Pre-norm transformer layers. Tokens are (rows, tokens, width)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from purgeline.ml.models.mrpt.params import TransformerShape
from purgeline.ml.networks.attention import compute_attention
from purgeline.ml.networks.dropout import FastDropout


@dataclass(frozen=True)
class MaskedTokens:
    """`tokens` to attend to, with a `bias` (rows, tokens) that is 0, or minus infinity for a masked token."""

    tokens: Tensor
    bias: Tensor

    @staticmethod
    def concatenate(parts: "list[MaskedTokens]") -> "MaskedTokens":
        """Concatenate `parts` along the token axis."""
        return MaskedTokens(torch.cat([part.tokens for part in parts], 1), torch.cat([part.bias for part in parts], 1))


class ResidualAttention(nn.Module):
    """Returns the residual update of self-attention, or of cross-attention to an already normalised `context`."""

    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.norm = nn.LayerNorm(shape.width)
        self.dropout = FastDropout(shape.dropout)
        self.query = nn.Linear(shape.width, shape.width)
        self.mix = nn.Linear(shape.width, shape.width)
        self.key, self.value = (nn.Linear(shape.width, shape.width, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor, bias: Tensor | None, context: Tensor | None = None) -> Tensor:
        normalized = cast_to_autocast_dtype(self.norm(tokens))
        context = normalized if context is None else context
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normalized), self.key(context), self.value(context))
        )
        attended = compute_attention(
            query, key, value, None if bias is None else bias[:, None, None], query.shape[-1] ** -0.5
        )
        update: Tensor = self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return update


def cast_to_autocast_dtype(tokens: Tensor) -> Tensor:
    """Cast `tokens` to the autocast dtype, if autocast is enabled, so that several products share one cast."""
    device = tokens.device.type
    return tokens.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tokens


class TransformerLayer(nn.Module):
    """Optional self-attention, optional cross-attention to a memory, then a feed-forward block."""

    def __init__(
        self, shape: TransformerShape, has_self_attention: bool = True, has_cross_attention: bool = False
    ) -> None:
        super().__init__()
        self.inward, self.outward = (
            ResidualAttention(shape) if is_enabled else None for is_enabled in (has_self_attention, has_cross_attention)
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(shape.width),
            nn.Linear(shape.width, shape.hidden),
            nn.GELU(),
            nn.Linear(shape.hidden, shape.width),
            FastDropout(shape.dropout),
        )

    def forward(self, tokens: Tensor, bias: Tensor | None = None, memory: MaskedTokens | None = None) -> Tensor:
        if self.inward:
            tokens = tokens + self.inward(tokens, bias)
        if self.outward and memory:
            tokens = tokens + self.outward(tokens, memory.bias, memory.tokens)
        output: Tensor = tokens + self.feed(tokens)
        return output


class TransformerEncoder(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, memory: MaskedTokens) -> MaskedTokens:
        tokens = memory.tokens
        for layer in self.layers:
            tokens = layer(tokens, memory.bias)
        return MaskedTokens(cast_to_autocast_dtype(self.norm(tokens)), memory.bias)
