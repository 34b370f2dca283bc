"""The table contract, its validation with Pandera, and reusable rule expressions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from purgeline.warehouse.store.records import CheckResult


@dataclass(frozen=True)
class TableContract:
    """Column types, and named rules that every row must pass. The `keys` columns identify a row in an error message."""

    columns: Mapping[str, pl.DataType | type[pl.DataType]]
    keys: Sequence[str]
    nullable: Sequence[str] = ()
    rules: Mapping[str, pl.Expr] = field(default_factory=dict)

    def check_rows(self, rows: pl.DataFrame) -> CheckResult:
        """Validate `rows`, which must be an eager frame because Pandera skips value checks on a lazy one."""
        import pandera.polars as pa
        from pandera.errors import SchemaError

        # A rule that evaluates to null fails. All rules run as one check, because Pandera's overhead is per check.
        rules = {
            f"{name} is never null": pl.col(name).is_not_null() for name in self.columns if name not in self.nullable
        }
        rules |= {name: rule.fill_null(False) for name, rule in self.rules.items()}
        schema = pa.DataFrameSchema(
            {name: pa.Column(dtype, nullable=True) for name, dtype in self.columns.items()},
            checks=pa.Check(lambda data: data.lazyframe.select(pl.all_horizontal(rules.values()).all())),
        )
        try:
            schema.validate(rows)
        except SchemaError as error:
            return CheckResult(
                passed=False,
                message=self._describe_first_violation(rows, rules) if error.check_index == 0 else str(error),
            )
        return CheckResult(passed=True, message=f"Every row has the declared types, and: {'; '.join(self.rules)}.")

    def _describe_first_violation(self, rows: pl.DataFrame, rules: Mapping[str, pl.Expr]) -> str:
        name, invalid_rows = next(
            (name, invalid_rows) for name, rule in rules.items() if (invalid_rows := rows.filter(~rule)).height
        )
        shown_columns = dict.fromkeys([*self.keys, *rules[name].meta.root_names()])
        first_row = ", ".join(f"{column} {invalid_rows[0, column]}" for column in list(shown_columns)[:10])
        return (
            f"{invalid_rows.height:,} of {rows.height:,} rows violate the rule “{name}”. First violation: {first_row}."
        )


def is_finite_or_null(*columns: str) -> pl.Expr:
    """Return a rule that rejects NaN and infinities in `columns`, which most comparisons accept. Null passes."""
    return pl.all_horizontal(True, *(pl.col(name).is_finite().fill_null(True) for name in columns))


def is_strictly_increasing(column: str, group_keys: Sequence[str]) -> pl.Expr:
    """Return a rule that `column` strictly increases in each run of rows with equal `group_keys`.

    This proves uniqueness at a tenth of the cost of a uniqueness check.
    """
    return is_group_start(group_keys) | (pl.col(column) > pl.col(column).shift())


def is_group_start(keys: Sequence[str]) -> pl.Expr:
    """Return an expression that is true where any of `keys` differs from the previous row."""
    return pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in keys)
