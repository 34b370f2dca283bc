"""Detection of scores that are too high to come from a causal forecast."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from purgeline.warehouse.report.formatting import format_metric_name
from purgeline.warehouse.role import Role

# The highest plausible correlation of a forecast with a signed outcome. A simulation may plant a stronger signal.
_MAX_MARKET_CORRELATION = 0.3
_MAX_SIMULATED_CORRELATION = 0.55
_MARGIN_STANDARD_ERRORS = 3
_INTERVAL_STANDARD_ERRORS = 1.96


@dataclass(frozen=True)
class _Ceiling:
    """A metric's highest plausible true `value`, and its standard error there times the root of the row count."""

    value: float
    deviation: float


def _make_correlation_ceiling(correlation: float) -> _Ceiling:
    return _Ceiling(correlation, 1 - correlation**2)


def _make_r2_ceiling(correlation: float) -> _Ceiling:
    return _Ceiling(correlation**2, 2 * correlation * (1 - correlation**2))


def _make_signed_ceilings(correlation: float) -> dict[str, _Ceiling]:
    """Return the scores of a normal forecast that has `correlation` with a normal outcome."""
    return {
        "balanced_accuracy": _Ceiling(0.5 + math.asin(correlation) / math.pi, 0.5),
        "auc": _Ceiling(0.5 + 2 * math.asin(correlation / math.sqrt(2)) / math.pi, 1 / math.sqrt(3)),
        "centre_correlation": _make_correlation_ceiling(correlation),
        "r2": _make_r2_ceiling(correlation),
    }


# Volatility is predictable. The correlation has no per-symbol slices to confirm it, so its ceiling is higher.
_MAGNITUDE_CEILINGS = {"r2": _make_r2_ceiling(0.95), "centre_correlation": _make_correlation_ceiling(0.99)}


def find_implausible_scores(
    metrics: pl.LazyFrame, signed_targets: Collection[str], stride: int, symbol_count: int, is_simulated: bool
) -> dict[str, str]:
    """Return the evidence, by model name, of validation scores that exceed their ceiling by three standard errors.

    The standard error is the larger of the bootstrap's and that of the rows whose outcomes do not overlap, at origins
    `stride` bars apart. Without a bootstrap interval, the `symbol_count` symbols count as one.
    """
    signed_ceilings = _make_signed_ceilings(_MAX_SIMULATED_CORRELATION if is_simulated else _MAX_MARKET_CORRELATION)
    scores = metrics.filter(
        pl.col("fold").is_null(),
        pl.col("horizon").is_not_null(),
        pl.col("metric").is_in(list(signed_ceilings)),
        role=Role.VALIDATION,
    )
    symbol_median = pl.col("value").filter(pl.col("slice").str.starts_with("symbol=")).median()
    scores = scores.with_columns(symbol_median=symbol_median.over("model", "target", "horizon", "metric"))
    pooled = scores.filter(pl.col("slice").is_null()).sort("model", "metric", "horizon").collect()
    evidence: dict[str, str] = {}
    for score in pooled.iter_rows(named=True):
        is_signed = score["target"] in signed_targets
        if not (ceiling := (signed_ceilings if is_signed else _MAGNITUDE_CEILINGS).get(score["metric"])):
            continue
        # Differences between the symbols' levels of volatility raise a pooled R² without any foresight.
        if not is_signed and score["symbol_median"] is not None and score["symbol_median"] <= ceiling.value:
            continue
        standard_error = ceiling.deviation * math.sqrt(max(1, score["horizon"] / stride) / score["n"])
        if score["low"] is None:
            standard_error *= math.sqrt(symbol_count)
        else:
            standard_error = max(standard_error, (score["value"] - score["low"]) / _INTERVAL_STANDARD_ERRORS)
        if score["value"] > (limit := ceiling.value + _MARGIN_STANDARD_ERRORS * standard_error):
            evidence.setdefault(
                score["model"],
                f"its {format_metric_name(score['metric'])} at the {score['horizon']}-bar horizon is "
                f"{score['value']:.3f}, and at most {limit:.3f} is plausible on {score['n']:,} validation rows",
            )
    return evidence
