"""Contracts of a study's input and result tables: features, market, splits, fits, predictions and metrics."""

from collections.abc import Sequence
from itertools import pairwise
from typing import get_args

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract, is_finite_or_null, is_strictly_increasing
from purgeline.warehouse.features.market import MARKET_COLUMNS
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitRole

_ORIGIN_COLUMNS: dict[str, pl.DataType | type[pl.DataType]] = {"symbol": pl.String, "origin": TIME}
_OUTCOME_COLUMNS: dict[str, pl.DataType | type[pl.DataType]] = {"target": pl.String, "horizon": pl.Int32}
SCORED_ROLES = (Role.VALIDATION, Role.FORWARD)


def build_inputs_contract(column_names: Sequence[str]) -> TableContract:
    """Return the contract of a table of features, or of embedding statistics, in the columns `column_names`."""
    return TableContract(
        _ORIGIN_COLUMNS | dict.fromkeys(column_names, pl.Float32),
        keys=list(_ORIGIN_COLUMNS),
        nullable=column_names,
        rules={
            "one row per symbol and origin, in order": is_strictly_increasing("origin", ["symbol"]),
            "values are finite or null": is_finite_or_null(*column_names),
        },
    )


MARKET_CONTRACT = TableContract(
    {"ts": TIME, **dict.fromkeys(MARKET_COLUMNS, pl.Float64)},
    keys=["ts"],
    nullable=MARKET_COLUMNS,
    rules={
        "one row per slot, in order": (pl.col("ts") > pl.col("ts").shift()).fill_null(True),
        "values are finite or null": is_finite_or_null(*MARKET_COLUMNS),
    },
)

SPLITS_CONTRACT = TableContract(
    {"fold": pl.Int32} | _ORIGIN_COLUMNS | {"role": pl.String, "period": pl.String},
    keys=["fold", *_ORIGIN_COLUMNS],
    rules={
        "one role per fold, symbol and origin, in order": is_strictly_increasing("origin", ["fold", "symbol"]),
        "periods are known roles": pl.col("period").is_in(get_args(SplitRole)),
        "a row has its period's role or is purged": (pl.col("role") == pl.col("period"))
        | (pl.col("role") == Role.PURGED),
    },
)


FITS_CONTRACT = TableContract(
    {"model": pl.String, "fold": pl.Int32, "horizon": pl.Int32}
    | {"fit_rows": pl.Int64, "stop_rows": pl.Int64, "target_std": pl.Float64},
    keys=["model", "fold", "horizon"],
    rules={
        "every horizon has rows to fit and to stop on": (pl.col("fit_rows") > 0) & (pl.col("stop_rows") > 0),
        "the target varies in training": is_finite_or_null("target_std") & (pl.col("target_std") > 0),
    },
)


def build_predictions_contract(
    columns: Sequence[str], quantiles: Sequence[str], roles: Sequence[Role] = SCORED_ROLES
) -> TableContract:
    """Return the contract of a predictions table whose rows have one of `roles`.

    `columns` are all forecast columns present, and `quantiles` the quantile columns among them, in ascending order.
    """
    rules = {
        "one row per model, fold, symbol, horizon and origin, in order": is_strictly_increasing(
            "origin", ["model", "fold", "symbol", *_OUTCOME_COLUMNS]
        ),
        f"roles are {' or '.join(roles)}": pl.col("role").is_in(roles),
        "every row holds a forecast": pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in columns)),
        "forecasts are finite": is_finite_or_null(*columns),
        "quantiles never cross": pl.all_horizontal(
            True, *((pl.col(low) <= pl.col(high)).fill_null(True) for low, high in pairwise(quantiles))
        ),
    }
    if "p_up" in columns:
        rules["probabilities lie between 0 and 1"] = pl.col("p_up").is_between(0, 1).fill_null(True)
    return TableContract(
        {"model": pl.String, "fold": pl.Int32, "role": pl.String}
        | _ORIGIN_COLUMNS
        | _OUTCOME_COLUMNS
        | dict.fromkeys(columns, pl.Float64),
        keys=["model", *_ORIGIN_COLUMNS, "horizon"],
        nullable=columns,
        rules=rules,
    )


METRIC_COLUMNS: dict[str, pl.DataType | type[pl.DataType]] = {
    "model": pl.String,
    "fold": pl.Int32,
    "role": pl.String,
    **_OUTCOME_COLUMNS,
    **dict.fromkeys(("slice", "metric", "baseline"), pl.String),
    **dict.fromkeys(("value", "low", "high"), pl.Float64),
    "n": pl.Int64,
    "caveat": pl.String,
}


def build_metrics_contract(roles: Sequence[Role] = SCORED_ROLES) -> TableContract:
    """Return the contract of a metrics table whose rows have one of `roles`."""
    return TableContract(
        METRIC_COLUMNS,
        keys=["model", "role", "horizon", "metric"],
        nullable=["fold", "horizon", "slice", "baseline", "low", "high", "caveat"],
        rules={
            f"roles are {' or '.join(roles)}": pl.col("role").is_in(roles),
            "scores are finite": is_finite_or_null("value", "low", "high"),
            "an interval runs from low to high": (pl.col("low") <= pl.col("high")).fill_null(True),
            "a score rests on at least one row": pl.col("n") > 0,
        },
    )
