"""Leakage checks of a split: labels that cross a role boundary, and cross-symbol overlap with training."""

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import format_timestamp


def find_first_boundary_crossing(splits: pl.DataFrame, labels: pl.LazyFrame, split_plan: SplitPlan) -> str | None:
    """Describe the first row of `splits` whose label ends at or after the end of its role, or return None.

    The check uses the actual `ends_at` in `labels`, and not the scheduled end of the horizon.
    """
    period_ends = pl.DataFrame(
        [(fold.number, period.role, period.symbol, period.end) for fold in split_plan.folds for period in fold.periods],
        schema={"fold": pl.Int32, "role": pl.String, "only": pl.String, "end": TIME},
        orient="row",
    )
    label_ends = labels.group_by("symbol", "origin").agg(pl.col("ends_at").max())
    rows = splits.lazy().join(label_ends, on=["symbol", "origin"]).join(period_ends.lazy(), on=["fold", "role"])
    applies = pl.col("only").is_null() | (pl.col("only") == pl.col("symbol"))
    for row in rows.filter(applies, pl.col("ends_at") >= pl.col("end")).sort("origin").head(1).collect().to_dicts():
        return (
            f"The label of {row['symbol']} at {format_timestamp(row['origin'])}, "
            f"a `{row['role']}` row of fold {row['fold']}, "
            f"ends at {format_timestamp(row['ends_at'])}: in the next role."
        )
    return None


def compute_overlap_fraction(splits: pl.LazyFrame, split_plan: SplitPlan) -> float:
    """Return the fraction of validation rows whose origin precedes the end of another symbol's training."""
    training_ends = {
        period.symbol: period.end for period in split_plan.folds[0].periods if period.role == Role.STOP and period.end
    }
    latest_other_ends = {
        symbol: max((end for other_symbol, end in training_ends.items() if other_symbol != symbol), default=None)
        for symbol in training_ends
    }
    overlaps = pl.col("origin") < pl.col("symbol").replace_strict(latest_other_ends, default=None, return_dtype=TIME)
    return float(
        splits.filter(pl.col("role") == Role.VALIDATION).select(overlaps.fill_null(False).mean()).collect().item()
    )
