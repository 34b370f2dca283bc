"""The registry of built-in feature sets, keyed by the names that recipes and `features:` use."""

from purgeline.warehouse.features.direction.registry import DIRECTION_SETS
from purgeline.warehouse.features.feature import FeatureSet
from purgeline.warehouse.features.funding import build_funding_features
from purgeline.warehouse.features.paths.registry import PATH_SETS
from purgeline.warehouse.features.quantile.registry import QUANTILE_SETS

FEATURE_SETS: dict[str, FeatureSet] = {
    **QUANTILE_SETS,
    **DIRECTION_SETS,
    **PATH_SETS,
    "funding": build_funding_features,
}
