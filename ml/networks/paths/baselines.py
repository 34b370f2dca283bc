"""Baseline bodies that encode only the one-bar branch into one vector, from which all steps are decoded."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from purgeline.ml.models.mrpt.layout import BranchLayout, PathNetworkLayout
from purgeline.ml.models.mrpt.params import TransformerShape
from purgeline.ml.networks.dropout import FastDropout
from purgeline.ml.networks.paths.network import BodyInputs, get_body_input_widths
from purgeline.ml.networks.paths.patches import create_embedding
from purgeline.ml.networks.paths.transformer import MaskedTokens, TransformerEncoder
from purgeline.ml.networks.tabular import build_mlp

_KERNEL_SIZE = 3


class PooledBody(nn.Module):
    """A body whose `trunk` maps (rows, length, columns) to (rows, width). It uses MRPT's statistics and calendar."""

    def __init__(self, trunk: nn.Module, width: int, layout: PathNetworkLayout) -> None:
        super().__init__()
        statistic_count, calendar_width = get_body_input_widths(layout)
        self.trunk = trunk
        self.overall = nn.Linear(statistic_count, width)
        self.queries = create_embedding(layout.steps, width)
        self.calendar = nn.Linear(calendar_width, width)
        self.decoder = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU())

    def forward(self, inputs: BodyInputs) -> Tensor:
        context = self.trunk(inputs.windows["fine"].values) + self.overall(inputs.statistics)
        vectors: Tensor = self.decoder(context[:, None] + self.queries + self.calendar(inputs.calendar))
        return vectors


class MlpTrunk(nn.Module):
    """A multilayer perceptron on the flattened window."""

    def __init__(self, branch: BranchLayout, width: int, layer_count: int, dropout: float) -> None:
        super().__init__()
        input_width = branch.length * len(branch.columns)
        # Adam moves every weight at a similar rate, so thousands of unscaled inputs would change a unit too much in one
        # step.
        self.gain = min(1.0, (width / input_width) ** 0.5)
        self.layers = build_mlp(input_width, width, layer_count, dropout)

    def forward(self, values: Tensor) -> Tensor:
        vector: Tensor = self.layers(self.gain * values.flatten(1))
        return vector


class TcnTrunk(nn.Module):
    """The temporal convolutional network of Bai et al. (2018): residual causal convolutions of doubling dilation.

    Only the last position is read, and it depends on every second position of each layer's input. Each layer therefore
    uses a stride of two instead of dilation, with the same result. The receptive field covers the whole window.
    """

    def __init__(self, branch: BranchLayout, width: int, dropout: float) -> None:
        super().__init__()
        self.opening = nn.Linear(len(branch.columns), width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(_KERNEL_SIZE * width, width), nn.GELU(), FastDropout(dropout), nn.Linear(width, width)
            )
            for _ in range(branch.length.bit_length() - 1)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, values: Tensor) -> Tensor:
        series = gelu(self.opening(values))
        for layer in self.layers:
            padded = pad(series, (0, 0, 1 + series.shape[1] % 2, 0))
            taps = padded[:, :-2:2], padded[:, 1:-1:2], padded[:, 2::2]
            series = taps[-1] + layer(torch.cat(taps, -1))
        vector: Tensor = self.norm(series[:, -1])
        return vector


class ITransformerTrunk(nn.Module):
    """The iTransformer of Liu et al. (2024): each column's series is a token; the `return` token is the output."""

    def __init__(self, branch: BranchLayout, shape: TransformerShape) -> None:
        super().__init__()
        self.project = nn.Linear(branch.length, shape.width)
        self.column = create_embedding(len(branch.columns), shape.width)
        self.encoder = TransformerEncoder(shape)
        self.target = branch.columns.index("return")

    def forward(self, values: Tensor) -> Tensor:
        tokens = self.project(values.transpose(1, 2)) + self.column
        vector: Tensor = self.encoder(MaskedTokens(tokens, tokens.new_zeros(tokens.shape[:2]))).tokens[:, self.target]
        return vector
