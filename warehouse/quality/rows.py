"""Row validation: the rules that reject a source row, and the reason recorded for each."""

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import TIME, Flags, Ints
from purgeline.warehouse.ingest.vendors import OHLCV_COLUMNS, PRICE_COLUMNS

NOT_A_BAR = "not a bar"
OUTSIDE_HOURS = "outside trading hours"
UNFINISHED = "unfinished bar"
RAGGED = "too many cells"
INVALID_TIMESTAMP = "unreadable time"
MISSING_SYMBOL = "no symbol"
NON_FINITE_VALUE = "missing or infinite value"
NON_POSITIVE_PRICE = "price not positive"
NEGATIVE_PRICE = "negative price"
NEGATIVE_VOLUME = "negative volume"
INVALID_OHLC = "impossible OHLC"
OTHER_INTERVAL = "day of another interval"
OFF_GRID = "off the grid"
BAD_PRICE = "price outlier"
UNCONFIRMED_PRICE = "unconfirmed price"
PREVIOUS_CONTRACT = "contract rolled within the bar"
CONFLICTING_DUPLICATE = "disagrees with another row"

# The reasons that count towards `max_rejected`, each with a remedy to suggest when the limit is exceeded.
REMEDY_BY_ERROR_REASON = {
    RAGGED: "Quote any cell that holds the separator.",
    INVALID_TIMESTAMP: "Write times like 2024-01-31 09:30, or check `columns:`, `date_order:` and `repeated_times:`.",
    MISSING_SYMBOL: "Fill in the symbol, or set `symbol:`.",
    NON_FINITE_VALUE: "Check `columns:` and `decimal:`.",
    NEGATIVE_PRICE: "A price below zero has no log return. Skip such dates with `since:` or `until:`, or adjust "
    "futures by ratio, not by difference. Funding rates go under `funding:`.",
    NON_POSITIVE_PRICE: "Check `columns:`. Funding rates go under `funding:`.",
    NEGATIVE_VOLUME: "Check `columns:`.",
    INVALID_OHLC: "The prices may be in another order: check `columns:`.",
    BAD_PRICE: "The files may mix price units. A split of 1 under `actions:` declares a day's prices real.",
    OTHER_INTERVAL: "Keep each interval in separate files.",
    OFF_GRID: "Check `interval:`, `timezone:`, `stamp:` and `calendar:`.",
}
REJECT_REASONS = (
    *REMEDY_BY_ERROR_REASON,
    CONFLICTING_DUPLICATE,
    NOT_A_BAR,
    OUTSIDE_HOURS,
    UNFINISHED,
    UNCONFIRMED_PRICE,
    PREVIOUS_CONTRACT,
)

REJECTS_SCHEMA = pl.Schema(
    {"file": pl.String(), "row": pl.Int64(), "symbol": pl.String(), "ts": TIME, "reason": pl.String()}
)

# The rules are listed in order of precedence. NaN passes most comparisons, so the finiteness rule precedes them.
PARSE_RULES = {
    NOT_A_BAR: pl.col("ts").is_null() & pl.all_horizontal(pl.col(PRICE_COLUMNS).is_null()),
    RAGGED: pl.col("ragged"),
    INVALID_TIMESTAMP: pl.col("ts").is_null(),
    MISSING_SYMBOL: pl.col("symbol").is_null(),
}
# For each reason that a single cell causes, the test of each column that can cause it.
_CELL_RULES = {
    NON_FINITE_VALUE: {name: ~pl.col(name).is_finite().fill_null(False) for name in OHLCV_COLUMNS},
    NEGATIVE_PRICE: {name: pl.col(name) < 0 for name in PRICE_COLUMNS},
    NON_POSITIVE_PRICE: {name: pl.col(name) == 0 for name in PRICE_COLUMNS},
    NEGATIVE_VOLUME: {"volume": pl.col("volume") < 0},
    INVALID_OHLC: {
        "high": pl.any_horizontal(pl.col(PRICE_COLUMNS) > pl.col("high")),
        "low": pl.any_horizontal(pl.col(PRICE_COLUMNS) < pl.col("low")),
    },
}
_KEY_COLUMN_BY_REASON = {INVALID_TIMESTAMP: "ts", OFF_GRID: "ts", MISSING_SYMBOL: "symbol"}
VALIDITY_RULES = {
    OUTSIDE_HOURS: ~pl.col("inside"),
    OTHER_INTERVAL: pl.col("other"),
    OFF_GRID: ~pl.col("on_grid"),
    **{reason: pl.any_horizontal(tests.values()) for reason, tests in _CELL_RULES.items()},
}


def split_rejected_rows(rows: pl.DataFrame, rules: dict[str, pl.Expr]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the `rows` that violate none of `rules`, and the others with their first violated rule as `reason`."""
    is_rejected = rows.select(pl.any_horizontal(rules.values()).fill_null(False)).to_series()
    reason = pl.coalesce(pl.when(rule).then(pl.lit(name)) for name, rule in rules.items())
    return rows.filter(~is_rejected) if is_rejected.any() else rows, rows.filter(is_rejected).select(
        "row", "symbol", "ts", reason=reason
    )


def find_invalid_columns(rows: pl.DataFrame, rejects: pl.DataFrame) -> dict[str, str]:
    """Return, for each reason in `rejects` that one column causes, that column in the first of the rejected `rows`."""
    columns = {}
    for row, symbol, _, reason in rejects.sort("row").unique("reason", keep="first").rows():
        if tests := _CELL_RULES.get(reason):
            results = rows.filter(row=row, symbol=symbol).select(**tests).row(0, named=True)
            columns[reason] = next(name for name, is_invalid in results.items() if is_invalid)
        elif reason in _KEY_COLUMN_BY_REASON:
            columns[reason] = _KEY_COLUMN_BY_REASON[reason]
    return dict(sorted(columns.items()))


def count_reject_reasons(rejects: pl.DataFrame) -> dict[str, int]:
    """Return the number of `rejects` for each reason, sorted by reason."""
    return dict(sorted(rejects["reason"].value_counts().iter_rows()))


def flag_days_with_other_interval(opens: Ints, symbol_ids: Ints, days: Ints, interval: int) -> Flags:
    """Flag the rows of each symbol's day on which `opens` are regularly spaced, but not at `interval`.

    A 3-minute bar treated as a 1-minute bar would become available two minutes early.
    """
    steps = np.diff(opens, prepend=opens[:1])
    is_regular = (steps != interval) & (steps > 0) & (steps == np.roll(steps, 1))
    if is_regular.sum() < 10:
        return np.zeros(len(opens), dtype=np.bool_)
    day_ids = np.cumsum((np.diff(symbol_ids, prepend=-1) != 0) | (np.diff(days, prepend=-1) != 0))
    regular_counts = np.bincount(day_ids, is_regular)
    has_other_interval: Flags = ((regular_counts >= 10) & (regular_counts >= 0.85 * (np.bincount(day_ids) - 2)))[
        day_ids
    ]
    return has_other_interval
