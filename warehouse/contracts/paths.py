"""Contracts of the tables specific to path studies: sequences, per-step forecasts and losses."""

from collections.abc import Sequence

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract, is_finite_or_null, is_strictly_increasing
from purgeline.warehouse.role import Role

# The baseline of a copula: its own marginals, with independent steps.
INDEPENDENT = "independent"
MARGINAL_PARAMETERS = ("mu", "scale", "df")
_FORECAST_KEY_COLUMNS: dict[str, pl.DataType | type[pl.DataType]] = {
    "model": pl.String,
    "fold": pl.Int32,
    "role": pl.String,
    "symbol": pl.String,
    "origin": TIME,
}

LOSSES_CONTRACT = TableContract(
    _FORECAST_KEY_COLUMNS | {"crps": pl.Float64, "steps": pl.Int32},
    keys=["model", "symbol", "origin"],
    nullable=["crps"],
    rules={"a loss is finite, and not negative": is_finite_or_null("crps") & (pl.col("crps") >= 0).fill_null(True)},
)


def build_sequences_contract(channel_names: Sequence[str]) -> TableContract:
    """Return the contract of a sequences table whose value columns are `channel_names`."""
    return TableContract(
        {"symbol": pl.String, "branch": pl.String, "origin": TIME, **dict.fromkeys(channel_names, pl.Float32)},
        keys=["symbol", "branch", "origin"],
        rules={
            "one row per symbol, branch and origin, in order": is_strictly_increasing("origin", ["symbol", "branch"]),
            "values are finite": is_finite_or_null(*channel_names),
            "a bucket has a bar": pl.col("missing").is_between(0, 1, closed="left"),
        },
    )


def build_steps_contract(knots: Sequence[str], loadings: Sequence[str], roles: Sequence[Role]) -> TableContract:
    """Return the contract of per-step forecasts with the columns `knots` and `loadings`, and the allowed `roles`."""
    squared_norm = pl.sum_horizontal(0.0, *(pl.col(name) ** 2 for name in loadings))
    return TableContract(
        _FORECAST_KEY_COLUMNS
        | {"step": pl.Int32}
        | dict.fromkeys([*MARGINAL_PARAMETERS, *knots, *loadings], pl.Float64),
        keys=["model", "symbol", "origin", "step"],
        nullable=[*knots, *loadings],
        rules={
            "one row per model, fold, symbol, origin and step, in order": is_strictly_increasing(
                "step", list(_FORECAST_KEY_COLUMNS)
            ),
            f"roles are {' or '.join(roles)}": pl.col("role").is_in(roles),
            "forecasts are finite": is_finite_or_null("mu", "scale", *knots, *loadings),
            "a scale is positive": pl.col("scale") > 0,
            "degrees of freedom exceed 1": pl.col("df").is_not_nan() & (pl.col("df") > 1),
            "a step's loadings are shorter than 1": squared_norm < 1,
        },
    )
