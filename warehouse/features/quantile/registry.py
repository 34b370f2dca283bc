"""The registry of the quantile lab's feature sets."""

from purgeline.warehouse.features.feature import FeatureSet
from purgeline.warehouse.features.quantile.scale import build_scale_features
from purgeline.warehouse.features.quantile.sets import (
    build_exogenous_features,
    build_multiscale_features,
    build_seasonal_features,
)

QUANTILE_SETS: dict[str, FeatureSet] = {
    "scale": build_scale_features,
    "exogenous": build_exogenous_features,
    "multiscale": build_multiscale_features,
    "seasonal": build_seasonal_features,
}
