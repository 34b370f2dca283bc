"""Moirai-MoE (Salesforce), read from its published safetensors layout. Check the licence of its weights."""

import json
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from purgeline.ml.backbones.backbone import Backbone, read_weights
from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import Precision

if TYPE_CHECKING:
    from torch import Tensor


class MoiraiMoE(Backbone):
    """The Moirai-MoE encoder without its output head, so it has no native forecast."""

    behavior_id = "6420e084e660bb2e9fbc12a9832283c0"
    pretrained_until = date(2024, 11, 30)
    patch_size = 16

    def __init__(self, model_directory: Path, device: str, precision: Precision) -> None:
        from purgeline.ml.backbones.moirai_encoder import MoiraiEncoder

        # The pinned precision is ignored, because rounding to bfloat16 routes tokens to different experts.
        super().__init__(model_directory, device, "float32")
        config = json.loads((model_directory / "config.json").read_bytes())
        if self.patch_size not in config["patch_sizes"] or not config.get("scaling", True):
            raise ModelError(
                f"Moirai-MoE needs `scaling` enabled and {self.patch_size} in `patch_sizes`, but its config.json has "
                f"scaling={config.get('scaling', True)} and patch_sizes={config['patch_sizes']}."
            )
        weights = read_weights(model_directory, device)
        if "encoder.centroid" not in weights:
            raise ModelError(
                "The backbone's weights have no `encoder.centroid`, so they are not a Moirai-MoE checkpoint."
            )
        self.width = config["d_model"]
        self.encoder = MoiraiEncoder(weights, config["patch_sizes"].index(self.patch_size), self.patch_size)

    def encode(self, batch: "Tensor") -> tuple["Tensor", "Tensor"]:
        return self.encoder(batch)[:, 0], batch.new_empty((len(batch), 0))
