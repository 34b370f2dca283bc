"""Parsing of numeric cells with a decimal point or a decimal comma."""

from collections.abc import Sequence

import polars as pl

from purgeline.warehouse.errors import DataError

NULL_PATTERN = r"(?i)^\W*(n/?a|nan|null|none)?\W*$"
_NUMBER_TEMPLATE = r"^[+-]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?([eE][+-]?\d+)?$"
_NUMBER_PATTERNS = {
    "point": _NUMBER_TEMPLATE.format(group=",", mark=r"\."),
    "comma": _NUMBER_TEMPLATE.format(group=r"\.", mark=","),
}
_IGNORED_CHARACTERS = r"""[\s"'\u{2019}$€£¥]"""
_EXPONENTS_BY_SUFFIX = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def expand_magnitude_suffixes(cells: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Rewrite text like `12.5K` as `12.5e3` in those of `columns` that `cells` has, for `parse_numbers`."""
    for name in columns:
        if cells.schema.get(name) == pl.String:
            text = pl.col(name)
            for suffix, exponent in _EXPONENTS_BY_SUFFIX.items():
                text = text.str.replace(rf"(?i)(\d)\s*{suffix}\W*$", "${1}" + exponent)
            cells = cells.with_columns(text)
    return cells


def parse_numbers(rows: pl.DataFrame, columns: Sequence[str], decimal: str | None, file: str) -> pl.DataFrame:
    """Return `rows` with `columns` as floats, null where a cell is not a number.

    `decimal` is "point", "comma", or None to infer it. Raise a DataError that names `file` if it is ambiguous.
    """
    if text_columns := [name for name in columns if rows.schema[name] == pl.String]:
        rows = rows.with_columns(
            pl.col(text_columns).str.replace_all(_IGNORED_CHARACTERS, "").str.replace("\u2212", "-")
        )
        decimal = decimal or _infer_decimal_separator(rows.unpivot(text_columns, index="row", value_name="cell"), file)
        thousands_separator, decimal_separator = (",", ".") if decimal == "point" else (".", ",")
        normalized = (
            pl.col(text_columns)
            .str.replace_all(thousands_separator, "", literal=True)
            .str.replace(decimal_separator, ".", literal=True)
        )
        rows = rows.with_columns(pl.when(pl.col(text_columns).str.contains(_NUMBER_PATTERNS[decimal])).then(normalized))
    return rows.with_columns(rows[name].cast(pl.Float64, strict=False) for name in columns)


def _infer_decimal_separator(cells: pl.DataFrame, file: str) -> str:
    """Return "point" or "comma" for `cells`. `1,5` implies a comma and `1.5` a point, but `1,500` is ambiguous."""
    matches_point, matches_comma = (
        cells["cell"].str.contains(_NUMBER_PATTERNS[separator]) for separator in ("point", "comma")
    )
    if (comma_cells := cells.filter(cells["cell"].str.contains(",") & (matches_point | matches_comma))).is_empty():
        return "point"
    point_count = int((matches_point & ~matches_comma).sum())
    comma_count = int((matches_comma & ~matches_point).sum())
    if max(point_count, comma_count) > 20 * min(point_count, comma_count):
        return "point" if point_count > comma_count else "comma"
    raise DataError(
        f"{file} row {comma_cells[0, 'row']}: the comma in {comma_cells[0, 'cell']} may be a decimal or a thousands "
        "separator. Set `decimal: comma` or `decimal: point`."
    )
