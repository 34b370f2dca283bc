"""Feature importances, and the check that warns when a model relies mostly on time or symbol identity."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from purgeline.assets.engine.step import AssetCheck, UnpublishedVersion
from purgeline.ml.models.contract import Inputs
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.report.figures.training import describe_dominant_features
from purgeline.warehouse.store.records import CheckResult

_MAX_SAMPLE_ROWS = 20_000


def build_importances_table(
    importances: Mapping[str, float], inputs: Inputs, features: Sequence[Feature]
) -> pl.DataFrame:
    """Return the `feature`, `share` and `nature` of each of `features`, by descending share of `importances`.

    `nature` is `clock`, `identity` or `market`, and is inferred from a sample of `inputs`.
    """
    sample = inputs[:: -(-len(inputs) // _MAX_SAMPLE_ROWS)]
    total = sum(importances.values()) or 1
    records = [
        (feature.name, importances.get(feature.name, 0) / total, _classify_feature(feature, sample))
        for feature in features
    ]
    rows = pl.DataFrame(records, schema={"feature": pl.String, "share": pl.Float64, "nature": pl.String}, orient="row")
    return rows.sort("share", descending=True, maintain_order=True)


def _classify_feature(feature: Feature, inputs: Inputs) -> str:
    """Return the nature of `feature`, from its declaration and its values in `inputs`.

    It is `clock` if declared so or correlated with time, `identity` if it separates the symbols, and otherwise
    `market`.
    """
    values = inputs.feature(feature.name).astype(np.float64)
    is_known = ~np.isnan(values)
    values = values[is_known]
    symbol = inputs.symbol[is_known]
    if feature.is_time_only or not len(values) or not values.std():
        return "clock" if feature.is_time_only else "market"
    means = np.bincount(symbol, values) / np.maximum(np.bincount(symbol), 1)
    if (values - means[symbol]).var() < 0.05 * values.var():
        return "identity"
    return "clock" if abs(np.corrcoef(values, inputs.origin[is_known])[0, 1]) > 0.95 else "market"


def make_importances_check() -> AssetCheck:
    """Return a non-blocking check that no clock or identity feature dominates the importances."""

    def check(version: UnpublishedVersion) -> CheckResult:
        blocks = version.manifest.blocks
        context = version.context
        if not context.store.get_table_paths(blocks, "importances"):
            return CheckResult(passed=True, message="The model gives no importances.")
        warnings = describe_dominant_features(context.scan_table(blocks, "importances").collect())
        return CheckResult(passed=not warnings, message=" ".join(warnings) or "No clock or identity column dominates.")

    return AssetCheck("importances", "No clock or identity column dominates the model.", check, blocking=False)
