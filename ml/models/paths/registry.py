"""Registry of the path baselines, keyed by the value of `type:`."""

from purgeline.ml.models.contract import Model
from purgeline.ml.models.paths.boosted import BoostedPath
from purgeline.ml.models.paths.ewma import Ewma
from purgeline.ml.models.paths.garch import Egarch, Garch
from purgeline.ml.models.paths.linear import PathElasticNet, PathRidge
from purgeline.ml.models.paths.volatility import Har, RandomWalk, Seasonal, SeasonalHar
from purgeline.ml.models.paths.zero_shot import ZeroShotPath

PATH_MODELS: dict[str, type[Model]] = {
    "random-walk": RandomWalk,
    "seasonal": Seasonal,
    "ewma-t": Ewma,
    "har": Har,
    "seasonal-har": SeasonalHar,
    "garch": Garch,
    "egarch": Egarch,
    "path-ridge": PathRidge,
    "path-elastic-net": PathElasticNet,
    "path-lightgbm": BoostedPath,
    "path-zero-shot": ZeroShotPath,
}
