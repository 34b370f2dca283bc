"""Registry of the built-in models, keyed by the value of `type:`."""

from purgeline.ml.models.contract import Model
from purgeline.ml.models.direction.registry import DIRECTION_MODELS
from purgeline.ml.models.mrpt.registry import MRPT_MODELS
from purgeline.ml.models.paths.registry import PATH_MODELS
from purgeline.ml.models.quantile.registry import QUANTILE_MODELS

MODELS: dict[str, type[Model]] = {**QUANTILE_MODELS, **DIRECTION_MODELS, **PATH_MODELS, **MRPT_MODELS}
