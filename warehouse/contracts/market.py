"""Contracts of a dataset's tables: files, bars, funding, actions, instruments and coverage."""

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract, is_finite_or_null, is_strictly_increasing

_PRICES = ("open", "high", "low", "close")

FILES_CONTRACT = TableContract(
    {"file": pl.String, "sha256": pl.String, "layout": pl.String, "rows": pl.Int64, "left_out": pl.Int64},
    keys=("file",),
    rules={"the hash is a SHA-256": pl.col("sha256").str.len_bytes() == 64},
)

BARS_CONTRACT = TableContract(
    {"symbol": pl.String, "ts": TIME, **dict.fromkeys((*_PRICES, "volume"), pl.Float64)},
    keys=("symbol", "ts"),
    rules={
        "one bar per symbol and time, in order": is_strictly_increasing("ts", ["symbol"]),
        "prices and volume are finite": is_finite_or_null(*_PRICES, "volume"),
        "prices are positive": pl.all_horizontal(pl.col(name) > 0 for name in _PRICES),
        "high is the highest price": pl.all_horizontal(pl.col("high") >= pl.col(name) for name in _PRICES),
        "low is the lowest price": pl.all_horizontal(pl.col("low") <= pl.col(name) for name in _PRICES),
        "volume is not negative": pl.col("volume") >= 0,
    },
)

FUNDING_CONTRACT = TableContract(
    {"symbol": pl.String, "ts": TIME, "funding_rate": pl.Float64},
    keys=("symbol", "ts"),
    rules={
        "one settlement per symbol and time, in order": is_strictly_increasing("ts", ["symbol"]),
        "rates are fractions, within 10% of zero": pl.col("funding_rate").is_between(-0.1, 0.1),
    },
)

ACTIONS_CONTRACT = TableContract(
    {"symbol": pl.String, "date": pl.Date, "split": pl.Float64, "dividend": pl.Float64}
    | {"file": pl.String, "row": pl.Int64},
    keys=("symbol", "date"),
    nullable=("symbol", "split", "dividend"),
    rules={"a split or a dividend is positive": pl.min_horizontal("split", "dividend") > 0},
)

INSTRUMENTS_CONTRACT = TableContract(
    {"symbol": pl.String}, keys=("symbol",), rules={"one row per symbol": pl.col("symbol").is_unique()}
)

COVERAGE_CONTRACT = TableContract(
    {"symbol": pl.String, "day": pl.Date, "expected": pl.Int64, "bars": pl.Int64, "coverage": pl.Float64},
    keys=("symbol", "day"),
    rules={
        "one row per symbol and day, in order": is_strictly_increasing("day", ["symbol"]),
        "no day has more bars than slots": pl.col("coverage").is_between(0, 1),
    },
)
