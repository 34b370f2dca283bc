"""Registry of the quantile lab's models, keyed by the value of `type:`."""

from purgeline.ml.models.contract import Model
from purgeline.ml.models.quantile.adaptive import AdaptiveHead
from purgeline.ml.models.quantile.boosted import BoostedQuantiles
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.ml.models.quantile.marginal import Marginal
from purgeline.ml.models.quantile.probes import MlpProbe, RidgeProbe
from purgeline.ml.models.quantile.regime_table import RegimeTable
from purgeline.ml.models.quantile.zero_shot import ZeroShot

QUANTILE_MODELS: dict[str, type[Model]] = {
    "marginal": Marginal,
    "regime-table": RegimeTable,
    "lightgbm-quantile": BoostedQuantiles,
    "zero-shot": ZeroShot,
    "quantile-head": QuantileHeadModel,
    "adaptive-head": AdaptiveHead,
    "ridge-probe": RidgeProbe,
    "mlp-probe": MlpProbe,
}
