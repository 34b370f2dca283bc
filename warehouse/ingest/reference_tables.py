"""Readers of the reference tables: funding, corporate actions and instruments. Any unparsable row is an error."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.numbers import parse_numbers
from purgeline.warehouse.ingest.reader import combine_date_and_time, make_missing_columns_error, resolve_time_columns
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.source_paths import infer_symbol
from purgeline.warehouse.ingest.tables import SourceTable, open_table
from purgeline.warehouse.ingest.timestamp_parser import TimestampParser
from purgeline.warehouse.ingest.vendors import COLUMN_ALIASES, PRICE_COLUMNS, find_columns

_KEY_ALIASES = {name: COLUMN_ALIASES[name] for name in ("symbol", "ts", "date", "time")}
_ACTION_ALIASES = {
    "symbol": COLUMN_ALIASES["symbol"],
    "ts": ["exdate", "exdividenddate", "executiondate", *COLUMN_ALIASES["date"], *COLUMN_ALIASES["ts"]],
    "split": ["split", "splits", "stocksplits", "splitratio", "splitfactor", "splitcoefficient"],
    "dividend": ["dividend", "dividends", "dividendamount", "cashamount", "divcash"],
    "kind": ["action", "type", "kind", "event"],
    "value": ["value", "ratio", "amount"],
}


def read_funding(root: Path, file: str, dataset: Dataset) -> pl.DataFrame:
    """Read `file` as `symbol, ts, funding_rate, file, row`, with timestamps truncated to the second."""
    overrides = {name: source_name for name, source_name in dataset.columns.items() if name == "funding_rate"}
    table, column_indices = _open_reference_table(
        root,
        file,
        dataset,
        _KEY_ALIASES | {name: COLUMN_ALIASES[name] for name in ("funding_rate", *PRICE_COLUMNS)},
        overrides,
    )
    column_indices = resolve_time_columns(table, column_indices)
    # Freqtrade stores funding as candles, with the rate in `open` and zero in the other prices.
    if (
        "funding_rate" not in column_indices
        and column_indices.keys() >= set(PRICE_COLUMNS)
        and table.get_first_row_cell(column_indices["close"]) in ("0", "0.0")
    ):
        column_indices["funding_rate"] = column_indices["open"]
    if missing := [name for name in ("ts", "funding_rate") if name not in column_indices]:
        raise make_missing_columns_error(table, missing)
    cells = _add_symbol_column(combine_date_and_time(table.read_all(column_indices)), file, dataset)
    is_percent = cells["funding_rate"].str.ends_with("%")
    rows = cells.with_columns(pl.col("funding_rate").str.strip_suffix("%"))
    rows = parse_numbers(rows, ["funding_rate"], dataset.decimal, file)
    rows = rows.with_columns(
        TimestampParser(file, dataset).parse_timestamps(rows).dt.truncate("1s"),
        pl.when(is_percent).then(pl.col("funding_rate") / 100).otherwise("funding_rate").alias("funding_rate"),
    )
    _require_valid_cells(file, cells, rows["ts"].is_not_null(), "ts", "a time like 2024-01-31 08:00")
    _require_valid_cells(file, cells, rows["funding_rate"].is_not_null(), "funding_rate", "a rate like 0.0001")
    return rows.select("symbol", "ts", "funding_rate", file=pl.lit(file), row="row")


def read_actions(root: Path, file: str, dataset: Dataset) -> pl.DataFrame:
    """Read `file` as `symbol, date, split, dividend, file, row`. A zero amount means no action.

    The file has either split and dividend columns, or a column of action types and a column of values.
    """
    table, column_indices = _open_reference_table(root, file, dataset, _ACTION_ALIASES, {})
    if "ts" not in column_indices or not (
        column_indices.keys() & {"split", "dividend"} or column_indices.keys() >= {"kind", "value"}
    ):
        raise DataError(f"{file} needs the columns symbol, date, and split or dividend. It has: {table.header[:20]}.")
    cells = _add_symbol_column(table.read_all(column_indices), file, dataset)
    cells = cells.with_columns(
        pl.lit(None, pl.String).alias(name) for name in _ACTION_ALIASES if name not in cells.columns
    )
    if not column_indices.keys() & {"split", "dividend"}:
        kind = cells["kind"].str.to_lowercase().str.extract("(split|dividend)")
        _require_valid_cells(file, cells, kind.is_not_null(), "kind", "split or dividend")
        _require_valid_cells(file, cells, cells["value"].is_not_null(), "value", "a ratio or an amount")
        cells = cells.with_columns(pl.when(kind == name).then("value").alias(name) for name in ("split", "dividend"))
    ratio = (
        cells["split"].str.extract_groups(r"^(?<new>[^:/ -]+)(?:\s*(?::|/|-?for-?)\s*(?<old>\S+))?$").struct.unnest()
    )
    rows = cells.hstack(ratio).with_columns(pl.col("old").fill_null("1"))
    rows = parse_numbers(rows, ["new", "old", "dividend"], dataset.decimal, file).with_columns(
        split=pl.col("new") / pl.col("old")
    )
    for name, expected in (("split", "a ratio like 4:1"), ("dividend", "an amount for each share")):
        _require_valid_cells(
            file, cells, cells[name].is_null() | (rows[name].is_finite() & (rows[name] >= 0)), name, expected
        )
    # An ex-date is the date as written, regardless of any time and time zone after it.
    date_cells = cells.with_columns(pl.col("ts").str.replace(r"[ T]\d\d?:\d\d.*", ""))
    dates = TimestampParser(file, dataset, parses_dates=True).parse_timestamps(date_cells).dt.date()
    _require_valid_cells(file, cells, dates.is_not_null(), "ts", "a date like 2024-01-31")
    amounts = pl.col("split", "dividend").replace(0, None)
    rows = rows.select("symbol", dates.alias("date"), amounts, file=pl.lit(file), row="row")
    return rows.filter(pl.col("split").is_not_null() | pl.col("dividend").is_not_null())


def read_instruments(root: Path, file: str, dataset: Dataset) -> pl.DataFrame:
    """Read `file` as `symbol` and a text column per attribute, with snake_case names such as `asset_class`."""
    table, column_indices = _open_reference_table(root, file, dataset, {"symbol": COLUMN_ALIASES["symbol"]}, {})
    names = {index: re.sub(r"\W+", "_", name.lower()).strip("_") for index, name in enumerate(table.header)}
    names = {index: name for index, name in names.items() if name and index != column_indices.get("symbol")}
    if "symbol" not in column_indices or not names or len({"symbol", *names.values()}) <= len(names):
        raise DataError(
            f"{file} needs a symbol column, and one column for each attribute, such as sector. "
            f"It has: {table.header[:20]}."
        )
    cells = table.read_all(column_indices | {f"at {index}": index for index in names})
    _require_valid_cells(file, cells, cells["symbol"].is_not_null(), "symbol", "a symbol")
    return cells.select(
        "symbol", *(canonicalize_spelling(pl.col(f"at {index}")).alias(name) for index, name in names.items())
    )


def normalize_text(text: pl.Expr) -> pl.Expr:
    """Return a key of `text` that ignores letter case, whitespace, a trailing period and Unicode composition."""
    return text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s|\.$", "")


def canonicalize_spelling(text: pl.Expr) -> pl.Expr:
    """Replace each value of `text` by its most frequent spelling, so that `Energy` and `energy` form one subgroup."""
    return text.mode().max().over(normalize_text(text))


def fill_missing_symbol(rows: pl.DataFrame, symbols: Sequence[str], setting_name: str) -> pl.DataFrame:
    """Fill null symbols in `rows` if `symbols` has exactly one element.

    Raise a DataError that names `setting_name` if a null remains, or if no row belongs to `symbols`.
    """
    if len(symbols) == 1:
        rows = rows.with_columns(pl.col("symbol").fill_null(symbols[0]))
    if rows["symbol"].has_nulls() or (rows.height and not rows["symbol"].is_in(symbols).any()):
        row_symbols = ", ".join(rows["symbol"].drop_nulls().unique().sort()[:5]) or "no symbol"
        raise DataError(
            f"`{setting_name}:` is for {row_symbols}, and the bars are for {', '.join(symbols[:5])}. "
            "Give its files a `symbol` column, or name each after its symbol."
        )
    return rows


def _open_reference_table(
    root: Path,
    file: str,
    dataset: Dataset,
    aliases_by_column: Mapping[str, Sequence[str]],
    overrides: Mapping[str, str],
) -> tuple[SourceTable, dict[str, int]]:
    table = open_table(
        root, file, {alias for aliases in aliases_by_column.values() for alias in aliases}, dataset.max_expansion
    )
    return table, find_columns(file, table.header, aliases_by_column, overrides)


def _add_symbol_column(cells: pl.DataFrame, file: str, dataset: Dataset) -> pl.DataFrame:
    """Add `symbol` if `cells` lacks it. An upper-case `file` name gives the symbol; `funding.csv` gives null."""
    if "symbol" in cells.columns:
        return cells
    name = infer_symbol(file)
    return cells.with_columns(symbol=pl.lit(dataset.symbol or (None if name.islower() else name), pl.String))


def _require_valid_cells(file: str, cells: pl.DataFrame, is_valid: pl.Series, column: str, expected: str) -> None:
    if (invalid_rows := cells.filter(~is_valid.fill_null(False))).height:
        raise DataError(
            f"{file} row {invalid_rows[0, 'row']} has {invalid_rows[0, column] or ''!r} where {expected} is expected."
        )
