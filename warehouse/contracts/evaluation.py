"""Contracts of the evaluation tables: significance, controls, backtests and trades."""

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract, is_finite_or_null, is_group_start

ALWAYS_LONG = "always long"
_INTERVAL_ORDER_RULE = {"an interval runs from low to high": (pl.col("low") <= pl.col("high")).fill_null(True)}
_P_VALUE_COLUMNS = ("p_value", "p_holm", "p_bh", "p_bootstrap", "p_confidence_set")
_PROFIT_COLUMNS = (
    "gross_bps",
    "gap_bps",
    "funding_bps",
    "turnover",
    "net_bps",
    "low",
    "high",
    "break_even_bps",
    "total_bps",
)
_STRATEGY_KEYS = ("model", "horizon", "threshold")

SIGNIFICANCE_CONTRACT = TableContract(
    {
        **dict.fromkeys(("model", "baseline", "loss"), pl.String),
        **dict.fromkeys(("skill", "low", "high", "dm_statistic", *_P_VALUE_COLUMNS), pl.Float64),
        "in_confidence_set": pl.Boolean,
        "n": pl.Int64,
    },
    keys=["model", "baseline"],
    nullable=["skill", "low", "high", "p_bootstrap", "p_confidence_set", "in_confidence_set"],
    rules={
        "p-values lie between 0 and 1": pl.all_horizontal(pl.col(_P_VALUE_COLUMNS).is_between(0, 1).fill_null(True)),
        **_INTERVAL_ORDER_RULE,
    },
)

CONTROLS_CONTRACT = TableContract(
    {
        "control": pl.String,
        "model": pl.String,
        "fold": pl.Int32,
        "horizon": pl.Int32,
        "metric": pl.String,
        **dict.fromkeys(("value", "low", "high"), pl.Float64),
        "n": pl.Int64,
    },
    keys=["control", "horizon", "metric"],
    nullable=["horizon", "low", "high"],
    rules={"scores are finite": is_finite_or_null("value", "low", "high"), **_INTERVAL_ORDER_RULE},
)

BACKTESTS_CONTRACT = TableContract(
    {
        "model": pl.String,
        "horizon": pl.Int32,
        "cost_bps": pl.Float64,
        "threshold": pl.Float64,
        "start": TIME,
        "trades": pl.Int64,
        "unpriced": pl.Int64,
        **dict.fromkeys(_PROFIT_COLUMNS, pl.Float64),
    },
    keys=["model", "horizon", "cost_bps"],
    nullable=_PROFIT_COLUMNS,
    rules={"profits are finite": is_finite_or_null(*_PROFIT_COLUMNS), **_INTERVAL_ORDER_RULE},
)

TRADES_CONTRACT = TableContract(
    {
        "model": pl.String,
        "horizon": pl.Int32,
        "threshold": pl.Float64,
        "symbol": pl.String,
        **dict.fromkeys(("origin", "opened_at", "closed_at"), TIME),
        "side": pl.Int8,
        **dict.fromkeys(("gross_bps", "gap_bps", "funding_bps", "turnover"), pl.Float64),
    },
    keys=[*_STRATEGY_KEYS, "symbol", "origin"],
    nullable=["gross_bps", "gap_bps", "funding_bps"],
    rules={
        "a position opens no earlier than its origin": pl.col("opened_at") >= pl.col("origin"),
        "one position at a time": is_group_start([*_STRATEGY_KEYS, "symbol"])
        | (pl.col("opened_at") >= pl.col("closed_at").shift()),
        "a side is long or short": pl.col("side").abs() == 1,
    },
)
