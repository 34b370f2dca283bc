"""Registry of the direction models, keyed by the value of `type:`."""

from purgeline.ml.models.contract import Model
from purgeline.ml.models.direction.boosted import BoostedDirection
from purgeline.ml.models.direction.cqr import MlpCqr, TransformerCqr
from purgeline.ml.models.direction.logistic import Logistic
from purgeline.ml.models.direction.rules import Majority, Reversal

DIRECTION_MODELS: dict[str, type[Model]] = {
    "majority": Majority,
    "reversal": Reversal,
    "logistic": Logistic,
    "lightgbm-direction": BoostedDirection,
    "mlp-cqr": MlpCqr,
    "ft-transformer-cqr": TransformerCqr,
}
