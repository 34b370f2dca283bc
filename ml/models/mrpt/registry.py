"""Registry of the neural path models, keyed by the value of `type:`."""

from purgeline.ml.models.contract import Model
from purgeline.ml.models.mrpt.baselines import ITransformer, PathMlp, Tcn
from purgeline.ml.models.mrpt.copula import Copula
from purgeline.ml.models.mrpt.mrpt import MrptModel

MRPT_MODELS: dict[str, type[Model]] = {
    "mrpt": MrptModel,
    "mrpt-copula": Copula,
    "path-mlp": PathMlp,
    "tcn": Tcn,
    "itransformer": ITransformer,
}
