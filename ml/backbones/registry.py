"""The registry of backbones, keyed by the architecture name in config.json."""

import json
from pathlib import Path

from purgeline.ml.backbones.backbone import Backbone
from purgeline.ml.backbones.chronos import Chronos2, ChronosBolt
from purgeline.ml.backbones.moirai import MoiraiMoE
from purgeline.ml.backbones.timesfm import TimesFm
from purgeline.ml.errors import ModelError

BACKBONES: dict[str, type[Backbone]] = {
    "ChronosBoltModelForForecasting": ChronosBolt,
    "Chronos2Model": Chronos2,
    "MoiraiMoEModule": MoiraiMoE,
    "TimesFm2_5ModelForPrediction": TimesFm,
}
# Moirai-MoE's config.json has no `architectures` entry, so it is identified by its keys.
_MOIRAI_KEYS = {"patch_sizes", "d_model", "d_ff"}


def detect_backbone_class(model_directory: Path) -> type[Backbone]:
    """Return the class for the checkpoint in `model_directory`. Raises `ModelError` if it is not supported."""
    try:
        config = dict(json.loads((model_directory / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"The backbone's config.json cannot be read: {error}") from error
    architectures = config.get("architectures") or ["MoiraiMoEModule" if config.keys() >= _MOIRAI_KEYS else "unknown"]
    if architectures[0] not in BACKBONES:
        raise ModelError(
            f"The backbone's architecture is {architectures[0]}. Supported architectures: {', '.join(BACKBONES)}."
        )
    return BACKBONES[architectures[0]]
