"""The network of the nonlinear probe."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from purgeline.ml.arrays import Floats
from purgeline.ml.networks.input_layers import ScalingLayer
from purgeline.ml.networks.losses import compute_masked_mean
from purgeline.ml.training.network import Batch, TrainableNetwork


class ProbeNetwork(TrainableNetwork):
    """Maps raw `columns` (rows, features + token values) to (rows, horizons), initially the training mean."""

    centre: Tensor
    unit: Tensor

    def __init__(self, state: Mapping[str, Floats], width: int, token_dropout: float) -> None:
        super().__init__()
        for name in ("centre", "unit"):
            self.register_buffer(name, torch.tensor(state[name], dtype=torch.float32), persistent=False)
        column_count = state["scaler"].shape[1]
        self.features = int(state["features"][0])
        # This gain makes all token values together affect the first layer about as much as a few features do.
        self.token_gain = min(1.0, (8 / max(column_count - self.features, 1)) ** 0.5)
        self.scaler = ScalingLayer(state["scaler"])
        self.dropout = nn.Dropout(token_dropout)
        output_layer = nn.Linear(width, len(self.unit))
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.layers = nn.Sequential(
            nn.Linear(column_count, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), output_layer
        )

    def forward(self, batch: Batch) -> Tensor:
        columns = self.scaler(batch["columns"])
        tokens = self.token_gain * self.dropout(columns[:, self.features :])
        point: Tensor = self.centre + self.unit * self.layers(torch.cat([columns[:, : self.features], tokens], dim=1))
        return point

    def compute_loss(self, batch: Batch) -> Tensor:
        return compute_masked_mean(((self(batch) - batch["target"].nan_to_num()) / self.unit).square(), batch["target"])
