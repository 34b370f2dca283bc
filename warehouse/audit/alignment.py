"""A check that a feature block and a label block have the same origins and the same returns."""

from collections.abc import Iterable

import polars as pl

from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.timestamps import format_timestamp

_KEY_COLUMNS = ["symbol", "origin"]


def find_first_misalignment(features: pl.DataFrame, labels: pl.DataFrame, definitions: Iterable[Feature]) -> str | None:
    """Return a description of the first mismatch between `features` and `labels`, or None.

    For each trailing return in `definitions`, the value at a label's end must equal that label to float32 precision.
    """
    returns = labels.filter(pl.col("target") == "return")
    if (
        not returns.filter(pl.col("horizon") == pl.col("horizon").min())
        .select(_KEY_COLUMNS)
        .equals(features.select(_KEY_COLUMNS))
    ):
        return "The features and the labels do not have the same origins in the same order."
    for feature in (feature for feature in definitions if feature.is_return):
        horizon_returns = returns.filter(pl.col("horizon") == feature.lookback - 1).drop_nulls("value")
        pairs = horizon_returns.join(
            features.select("symbol", feature.name, ends_at="origin"), on=["symbol", "ends_at"]
        )
        is_equal = pl.col(feature.name).cast(pl.Float64).is_close(1e4 * pl.col("value"), rel_tol=2**-23, abs_tol=1e-9)
        for row in pairs.filter(~is_equal.fill_null(False)).head(1).to_dicts():
            return (
                f"{feature.name} of {row['symbol']} at {format_timestamp(row['ends_at'])} is "
                f"{row[feature.name]}, but the "
                f"label that ends there is {1e4 * row['value']} bps."
            )
    return None
