"""The body of the multi-resolution patch transformer (MRPT)."""

import torch
from torch import Tensor, nn

from purgeline.ml.models.mrpt.layout import PathNetworkLayout
from purgeline.ml.models.mrpt.params import PATCH_SIZES, MrptParams, TransformerShape
from purgeline.ml.networks.paths.network import BodyInputs, get_body_input_widths
from purgeline.ml.networks.paths.patches import MARKER_EMBEDDING_SCALE, PatchEmbedding, create_embedding
from purgeline.ml.networks.paths.transformer import (
    MaskedTokens,
    TransformerEncoder,
    TransformerLayer,
    cast_to_autocast_dtype,
)

_CODEBOOK_SIZE = 8
# The fraction of training rows that use the unknown-symbol embedding, so that it is trained for held-out symbols.
_SYMBOL_DROPOUT_RATE = 0.2


class SharedEncoder(nn.Module):
    """One encoder over the global token and the patches of every scale."""

    def __init__(self, shape: TransformerShape, scale_count: int) -> None:
        super().__init__()
        self.encoder = TransformerEncoder(shape)

    def forward(self, global_token: MaskedTokens, scales: list[MaskedTokens]) -> MaskedTokens:
        memory: MaskedTokens = self.encoder(MaskedTokens.concatenate([global_token, *scales]))
        return memory


class PerScaleEncoder(nn.Module):
    """One encoder per scale, followed by a layer in which each scale attends to the others.

    Every scale has its own copy of the global token, so at least one key is always unmasked.
    """

    def __init__(self, shape: TransformerShape, scale_count: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(TransformerEncoder(shape) for _ in range(scale_count))
        self.fusion = TransformerLayer(shape, has_self_attention=False, has_cross_attention=True)
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, global_token: MaskedTokens, scales: list[MaskedTokens]) -> MaskedTokens:
        encoded_scales = [
            encoder(MaskedTokens.concatenate([global_token, scale]))
            for encoder, scale in zip(self.encoders, scales, strict=True)
        ]
        fused = []
        for memory in encoded_scales:
            others = MaskedTokens.concatenate([other for other in encoded_scales if other is not memory] or [memory])
            fused.append(
                MaskedTokens(
                    cast_to_autocast_dtype(self.norm(self.fusion(memory.tokens.float(), memory=others))), memory.bias
                )
            )
        return MaskedTokens.concatenate(fused)


class SymbolEmbedding(nn.Module):
    """An embedding for each training symbol. Index 0 represents any unseen symbol."""

    def __init__(self, symbol_count: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding.from_pretrained(
            create_embedding(1 + symbol_count, width, std=MARKER_EMBEDDING_SCALE), freeze=False
        )

    def forward(self, symbol: Tensor) -> Tensor:
        if self.training:
            symbol = symbol * (torch.rand(symbol.shape, device=symbol.device) >= _SYMBOL_DROPOUT_RATE)
        vectors: Tensor = self.vectors(symbol)
        return vectors


def _build_regime_encoder(kind: str, statistic_count: int, width: int) -> nn.Module | None:
    if kind == "codebook":
        return nn.Sequential(
            nn.Linear(statistic_count, _CODEBOOK_SIZE), nn.Softmax(-1), nn.Linear(_CODEBOOK_SIZE, width, bias=False)
        )
    return (
        nn.Sequential(nn.Linear(statistic_count, width), nn.GELU(), nn.Linear(width, width)) if kind == "mlp" else None
    )


class MrptBody(nn.Module):
    def __init__(self, params: MrptParams, shape: TransformerShape, layout: PathNetworkLayout) -> None:
        super().__init__()
        width = shape.width
        statistic_count, calendar_width = get_body_input_widths(layout)
        self.patches = nn.ModuleDict(
            {name: PatchEmbedding(branch, PATCH_SIZES[name], width) for name, branch in layout.branches.items()}
        )
        self.overall = nn.Linear(statistic_count, width)
        self.identity = SymbolEmbedding(layout.symbols, width) if params.identity else None
        self.encoder = (SharedEncoder if params.fusion == "shared" else PerScaleEncoder)(shape, len(self.patches))
        self.regime = _build_regime_encoder(params.regime, statistic_count, width)
        self.queries = create_embedding(layout.steps, width)
        self.calendar = nn.Linear(calendar_width, width)
        self.decoder = nn.ModuleList(
            TransformerLayer(shape, has_cross_attention=True) for _ in range(shape.decoder_layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, inputs: BodyInputs) -> Tensor:
        global_token = self.overall(inputs.statistics).float()
        queries = self.queries + self.calendar(inputs.calendar)
        if self.identity:
            identity = self.identity(inputs.symbol)
            global_token = global_token + identity
            queries = queries + identity[:, None]
        if self.regime:
            queries = queries + self.regime(inputs.statistics)[:, None]
        scales = [patches(inputs.windows[name]) for name, patches in self.patches.items()]
        memory = self.encoder(MaskedTokens(global_token[:, None], global_token.new_zeros(len(global_token), 1)), scales)
        for layer in self.decoder:
            queries = layer(queries, memory=memory)
        vectors: Tensor = self.norm(queries)
        return vectors
