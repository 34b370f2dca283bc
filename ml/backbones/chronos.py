"""Chronos-Bolt and Chronos-2 (Amazon, Apache-2.0 weights)."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from purgeline.ml.backbones.backbone import Backbone, read_weights
from purgeline.ml.backbones.chronos_config import read_chronos_config
from purgeline.ml.hardware import Precision

if TYPE_CHECKING:
    from torch import Tensor


class ChronosBackbone(Backbone):
    """The adapter that Chronos-Bolt and Chronos-2 share."""

    def __init__(self, model_directory: Path, device: str, precision: Precision) -> None:
        import torch

        from purgeline.ml.backbones.chronos_networks import BoltNetwork, Chronos2Network
        from purgeline.ml.backbones.t5 import T5Weights

        super().__init__(model_directory, device, precision)
        config = read_chronos_config(model_directory)
        tensors = read_weights(model_directory, device)
        weights = T5Weights(tensors, getattr(torch, precision), config.num_heads, config.layer_norm_epsilon)
        self.network = (Chronos2Network if self.is_multivariate else BoltNetwork)(config, weights)
        self.width = config.d_model
        self.patch_size = config.chronos_config.input_patch_size
        self.levels = config.chronos_config.quantiles

    def encode(self, batch: "Tensor") -> tuple["Tensor", "Tensor"]:
        tokens, quantiles = self.network(batch, 1)
        return tokens, quantiles[:, 0]

    def forecast_batch(self, batch: "Tensor", step_count: int) -> "Tensor":
        return self.network(batch[:, None], step_count)[1]


class ChronosBolt(ChronosBackbone):
    behavior_id = "c5150e9c30715c12ee6d6e7f78801b6f"
    pretrained_until = date(2024, 11, 26)
    is_multivariate = False


class Chronos2(ChronosBackbone):
    behavior_id = "c5150e9c30715c12ee6d6e7f78801b6f"
    pretrained_until = date(2025, 10, 20)
