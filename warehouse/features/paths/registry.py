"""The registry of the path study's feature sets."""

from purgeline.warehouse.features.feature import FeatureSet
from purgeline.warehouse.features.paths.sets import (
    build_calendar_features,
    build_global_features,
    build_origin_features,
    build_subgroup_features,
)

PATH_SETS: dict[str, FeatureSet] = {
    "path-calendar": build_calendar_features,
    "path-origin": build_origin_features,
    "path-global": build_global_features,
    "path-subgroups": build_subgroup_features,
}
