"""Feature drift: compares recent feature values with their training percentiles."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from purgeline.warehouse.store.records import CheckResult

_DRIFT_SCHEMA = pl.Schema(
    {"feature": pl.String, "n": pl.Int64, **dict.fromkeys(("null", "outside", "median_percentile"), pl.Float64)}
)
# A volatility feature moves widely within its range between regimes, so only values outside the training range count as
# drift.
_MAX_OUTSIDE_FRACTION = 0.25
_MAX_NULL_FRACTION = 0.5
_MIN_ROWS = 20


def compute_drift(recent: pl.DataFrame, percentiles: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return a row for each feature in `names` that compares `recent` with the training `percentiles`.

    `null` is the fraction of null values, `outside` the fraction outside the 1st to 99th percentile, and
    `median_percentile` the training percentile of the recent median.
    """
    records = []
    for name in names:
        values = recent[name].drop_nulls().to_numpy()
        reference = percentiles[name].to_numpy()
        if np.isnan(reference).any():
            continue
        outside = ((values < reference[1]) | (values > reference[99])).sum() / recent.height
        median_rank = (
            np.mean([(reference < np.median(values)).mean(), (reference <= np.median(values)).mean()])
            if len(values)
            else None
        )
        records.append(
            (name, recent.height, 1 - len(values) / recent.height, outside, median_rank and 100 * median_rank)
        )
    return pl.DataFrame(records, _DRIFT_SCHEMA, orient="row")


def check_drift(drift: pl.DataFrame) -> CheckResult:
    """Return a result that fails if any feature in `drift` is too often null or outside its training range."""
    drifted = drift.filter(
        (pl.col("outside") > _MAX_OUTSIDE_FRACTION) | (pl.col("null") > _MAX_NULL_FRACTION), pl.col("n") >= _MIN_ROWS
    )
    if drifted.is_empty():
        return CheckResult(passed=True, message=f"None of {drift.height} features has left its range in training.")
    worst = drifted.sort(pl.col("outside") + pl.col("null"), descending=True, maintain_order=True).head(5)
    details = "; ".join(
        f"{name} ({outside:.0%} outside, {null:.0%} null)" for name, _, null, outside, _ in worst.rows()
    )
    return CheckResult(
        passed=False,
        message=f"{drifted.height} of {drift.height} features have left their range in training: {details}.",
    )
