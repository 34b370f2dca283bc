"""Contracts of the labels table: one on its rows, and one on each target's counts over the whole table."""

from collections.abc import Mapping, Sequence

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.contracts.contract import TableContract, is_finite_or_null, is_strictly_increasing
from purgeline.warehouse.labels.label import Label

_VALUE = pl.col("value")
# These bounds are far above any market move, and far below the same move in basis points. A log return of 1 is +172%.
_PLAUSIBLE_BY_UNIT = {
    "log return": _VALUE.abs() < 1,
    "standard deviations": _VALUE.abs() < 10,
    "log of log return": _VALUE < 0.5,
}
_TOTAL_COLUMNS = ("known", "positive", "negative", "usual")
_MIN_SAMPLE_SIZE = 20


def build_labels_contract(labels: Sequence[Label], horizons: Sequence[int]) -> TableContract:
    """Return the row contract for a table of `labels` at `horizons`."""
    rules = {
        "one row per symbol, target, horizon and origin, in order": is_strictly_increasing(
            "origin", ["symbol", "target", "horizon"]
        ),
        "targets are the study's": pl.col("target").is_in([label.name for label in labels]),
        "a label ends after its origin": pl.col("ends_at") > pl.col("origin"),
        "values are finite or null": is_finite_or_null("value"),
    }
    for label in labels:
        is_other_target = pl.col("target") != label.name
        rules[f"{label.name} has the study's horizons"] = is_other_target | pl.col("horizon").is_in(
            label.get_horizons(horizons)
        )
        if label.classes:
            classes = [float(value) for value in label.classes]
            rules[f"{label.name} holds only the classes {label.classes}"] = (
                is_other_target | _VALUE.is_null() | _VALUE.is_in(classes)
            )
    return TableContract(
        {
            "symbol": pl.String,
            "origin": TIME,
            "target": pl.String,
            "horizon": pl.Int32,
            "ends_at": TIME,
            "value": pl.Float64,
        },
        keys=["symbol", "origin", "target", "horizon"],
        nullable=["value"],
        rules=rules,
    )


def count_label_values(rows: pl.DataFrame, labels: Sequence[Label]) -> dict[str, int]:
    """Return per-label counts of `rows`. They add up over blocks, so the whole table is checked without a scan."""
    totals: dict[str, int] = {}
    for label in labels:
        predicates = (
            _VALUE.is_not_null(),
            _VALUE > 0,
            _VALUE < 0,
            _PLAUSIBLE_BY_UNIT.get(label.unit, _VALUE.is_not_null()),
        )
        values = rows.select(_VALUE.filter(pl.col("target") == label.name))
        counts = values.select(
            **{name: predicate.sum() for name, predicate in zip(_TOTAL_COLUMNS, predicates, strict=True)},
            null=_VALUE.null_count(),
        )
        totals |= {f"{label.name} {name}": count for name, count in counts.row(0, named=True).items()}
    return totals


def build_label_totals_table(labels: Sequence[Label], counts: Mapping[str, int]) -> pl.DataFrame:
    """Return one row per label from `counts`, the sum of `count_label_values` over all blocks."""
    return pl.DataFrame(
        {"target": label.name, "unit": label.unit}
        | {name: counts.get(f"{label.name} {name}", 0) for name in _TOTAL_COLUMNS}
        for label in labels
    )


LABEL_TOTALS_CONTRACT = TableContract(
    {"target": pl.String, "unit": pl.String, **dict.fromkeys(_TOTAL_COLUMNS, pl.Int64)},
    keys=["target", "unit"],
    rules={
        "a direction label has both directions, not one class or only magnitudes": (pl.col("unit") != "class")
        | (pl.col("known") < _MIN_SAMPLE_SIZE)
        | ((pl.col("positive") > 0) & (pl.col("negative") > 0)),
        "most values are of a usual size for their unit": (pl.col("known") < _MIN_SAMPLE_SIZE)
        | (2 * pl.col("usual") > pl.col("known")),
    },
)
