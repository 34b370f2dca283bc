"""The split manifest: each period's span and its counts of retained, purged and unlabelled rows."""

from collections.abc import Iterable, Mapping

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.timestamps import NEVER, to_datetime

MIN_ROWS_BY_ROLE = {Role.FIT: 200, Role.STOP: 20, Role.VALIDATION: 20, Role.HOLDOUT: 10}
_COUNT_NAMES = ("rows", "purged", "unlabelled")


def count_roles(rows: pl.DataFrame) -> dict[str, int]:
    """Return row counts by fold and role, which can be summed over blocks.

    `rows` are split rows with a `known` column, which is true if the label at the longest horizon is not null.
    """
    is_retained = pl.col("role") != Role.PURGED
    periods = rows.group_by("fold", "period", maintain_order=True)
    counts = periods.agg(
        rows=is_retained.sum(), purged=(~is_retained).sum(), unlabelled=(is_retained & ~pl.col("known")).sum()
    )
    return {
        _format_count_key(row["fold"], row["period"], name): row[name]
        for row in counts.to_dicts()
        for name in _COUNT_NAMES
    }


def has_rows(counts: Mapping[str, int], fold: int, roles: Iterable[Role]) -> bool:
    return any(counts.get(_format_count_key(fold, role, "rows")) for role in roles)


def build_periods_table(split_plan: SplitPlan, counts: Mapping[str, int]) -> pl.DataFrame:
    """Return the columns `fold, role, start, end, rows, purged, unlabelled`. `rows` excludes purged rows."""
    records = []
    for fold in split_plan.folds:
        for role in dict.fromkeys(period.role for period in fold.periods):
            start, end = fold.get_span(role)
            record = {
                "fold": fold.number,
                "role": role,
                "start": to_datetime(start),
                "end": None if end == NEVER else to_datetime(end),
            }
            records.append(
                record | {name: counts.get(_format_count_key(fold.number, role, name), 0) for name in _COUNT_NAMES}
            )
    return pl.DataFrame(records, schema_overrides={"start": TIME, "end": TIME})


def find_row_shortage(split_plan: SplitPlan, counts: Mapping[str, int]) -> str | None:
    """Describe the first period with too few labelled rows in `counts`, or return None."""
    for period in build_periods_table(split_plan, counts).to_dicts():
        if (labelled_count := period["rows"] - period["unlabelled"]) < (
            min_count := MIN_ROWS_BY_ROLE.get(period["role"], 0)
        ):
            return (
                f"`{period['role']}` of fold {period['fold']} has {labelled_count} labelled rows, and needs {min_count}"
            )
    return None


def _format_count_key(fold: int, role: Role, count_name: str) -> str:
    return f"fold {fold} {role} {count_name}"
