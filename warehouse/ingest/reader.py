"""Parsing one file of bars into batches of `symbol`, unaligned `ts`, values, `row` and `ragged`, without validation."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.header_zones import HeaderZone, add_zoned_aliases, find_header_zone
from purgeline.warehouse.ingest.numbers import NULL_PATTERN, expand_magnitude_suffixes, parse_numbers
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.source_paths import infer_date, infer_symbol
from purgeline.warehouse.ingest.tables import EMPTY_ARRAY_LAYOUT, SourceTable, open_table, wrap_parse_errors
from purgeline.warehouse.ingest.timestamp_parser import TimestampParser
from purgeline.warehouse.ingest.vendors import (
    COLUMN_ALIASES,
    OHLCV_COLUMNS,
    OPTIONAL_BAR_COLUMNS,
    find_columns,
    find_currency_volume_columns,
    normalize_column_name,
)
from purgeline.warehouse.ingest.wide_tables import unpivot_wide_table
from purgeline.warehouse.timestamps import SECOND

_VOLUME_COLUMNS = ("volume", *OPTIONAL_BAR_COLUMNS)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*|\d{1,6}")


class BarFileReader:
    """Maps the columns of one file to the bar schema and parses its cells."""

    def __init__(self, root: Path, file: str, dataset: Dataset) -> None:
        self.file = file
        self.dataset = dataset
        self._ignored_columns = {"funding_rate", *(name for name, value in dataset.columns.items() if value == "none")}
        overrides = {name: value for name, value in dataset.columns.items() if name not in self._ignored_columns}
        aliases_by_column = {
            name: aliases for name, aliases in COLUMN_ALIASES.items() if name not in self._ignored_columns
        }
        overrides |= {name: name for name in dataset.keep_columns}
        known_names = {alias for aliases in aliases_by_column.values() for alias in aliases} | set(
            map(normalize_column_name, overrides.values())
        )
        self.table = open_table(root, file, known_names, dataset.max_expansion)
        if self.table.layout == EMPTY_ARRAY_LAYOUT:
            overrides = {}
        elif "open" not in overrides:
            self.table = unpivot_wide_table(self.table)
        self.columns = self._resolve_columns(
            find_columns(file, self.table.header, add_zoned_aliases(aliases_by_column, self.table.header), overrides)
        )
        self.has_open_time_header = normalize_column_name(self.table.header[self.columns["ts"]]) in (
            "opentime",
            "windowstart",
            "starttime",
        )
        if self.has_open_time_header and dataset.stamp == "close":
            raise DataError(f"{file} has timestamps at each bar's open. Set `stamp: open`.")
        numeric_columns = dict.fromkeys((*OHLCV_COLUMNS, *OPTIONAL_BAR_COLUMNS, "adj_close", *dataset.keep_columns))
        self.numeric_columns = [name for name in numeric_columns if name in self.columns]
        self.text_columns = ["contract"] if "contract" in self.columns.keys() - numeric_columns else []
        self.timestamp_parser = TimestampParser(
            file, dataset, parses_dates=dataset.has_dated_bars, header_zone=self._find_header_zone()
        )
        self._seen_symbols: set[str] = set()
        self._is_renamed = False
        self._file_symbol = dataset.symbol or self.table.symbol
        has_time_only = re.fullmatch(r"\d\d?:\d\d.*", self.table.get_first_row_cell(self.columns["ts"]))
        self._path_date = infer_date(file) if has_time_only and "date" not in self.columns else None

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the parsed rows in batches. An unparsable cell becomes null, and blank rows are dropped."""
        with wrap_parse_errors(self.file):
            yield from self._parse_batches()

    def _parse_batches(self) -> Iterator[pl.DataFrame]:
        dataset = self.dataset
        dtype_hints: dict[str, type[pl.DataType]] = (
            {} if dataset.decimal == "comma" else dict.fromkeys(self.numeric_columns, pl.Float64)
        )
        if "date" not in self.columns and self.table.get_first_row_cell(self.columns["ts"]).isdecimal():
            dtype_hints["ts"] = pl.Int64
        for cells in self.table.read_batches(self.columns, dtype_hints):
            dated_cells = cells.with_columns(date=pl.lit(self._path_date)) if self._path_date else cells
            rows = expand_magnitude_suffixes(combine_date_and_time(dated_cells), _VOLUME_COLUMNS)
            rows = parse_numbers(rows, self.numeric_columns, dataset.decimal, self.file)
            self._require_numeric_columns(cells, rows)
            if rows["open"].null_count():
                has_timestamp = pl.col("ts").cast(pl.String).str.strip_chars() != ""
                rows = rows.filter(
                    has_timestamp | pl.any_horizontal(pl.col(name).is_not_null() for name in self.numeric_columns)
                )
            rows = self._add_symbol_column(rows if "volume" in self.columns else rows.with_columns(volume=0.0))
            extras = [name for name in self.numeric_columns if name not in OHLCV_COLUMNS]
            texts = [pl.col(name).cast(pl.String).str.strip_chars().replace("", None) for name in self.text_columns]
            rows = rows.with_columns(self.timestamp_parser.parse_timestamps(rows))
            self._require_unrounded_timestamps(rows.head(1000))
            yield self._fill_file_symbol(rows).select("symbol", "ts", *OHLCV_COLUMNS, *extras, *texts, "row", "ragged")
        if len(self._seen_symbols) > 1 and dataset.symbol not in self._seen_symbols:
            raise self._make_multiple_symbols_error()

    def _require_unrounded_timestamps(self, rows: pl.DataFrame) -> None:
        """Raise DataError if a symbol has many timestamps and all are multiples of 1,000 s, which no bar grid gives."""
        timestamps = rows["ts"].drop_nulls().to_physical()
        if len(timestamps) >= 5 * max(1, rows["symbol"].n_unique()) and (timestamps % (1000 * SECOND) == 0).all():
            raise DataError(
                f"{self.file} has epoch timestamps like {self.table.get_first_row_cell(self.columns['ts'])!r}, whose "
                "last digits are lost: a spreadsheet has probably rounded them. Download the file again."
            )

    def _fill_file_symbol(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Set the `symbol` of `rows` from the settings, the header or the path, if the file has no such column."""
        if "symbol" in self.columns:
            return rows
        if not self._file_symbol:
            timestamps = rows["ts"].drop_nulls().to_physical().to_numpy()
            span = (int(timestamps.min()), int(timestamps.max())) if len(timestamps) else None
            self._file_symbol = infer_symbol(self.file, self.dataset.symbol_path, span)
        return rows.with_columns(symbol=pl.lit(self._file_symbol))

    def _find_header_zone(self) -> HeaderZone | None:
        names = [self.table.header[self.columns[name]] for name in ("ts", "date") if name in self.columns]
        return find_header_zone(" ".join(names))

    def _require_numeric_columns(self, cells: pl.DataFrame, rows: pl.DataFrame) -> None:
        """Raise DataError if a column of `keep_columns` is mostly text, which would silently become null."""
        for name in self.dataset.keep_columns:
            if name in cells.columns and cells.schema[name] == pl.String and rows[name].null_count() == rows.height:
                text_cells = cells[name].filter(~cells[name].str.contains(NULL_PATTERN))
                if len(text_cells) > rows.height / 2:
                    raise DataError(
                        f"{self.file}: {name} holds text, such as {text_cells[0]!r}. `keep_columns:` takes numbers."
                    )

    def _resolve_columns(self, column_indices: dict[str, int]) -> dict[str, int]:
        table = self.table
        dataset = self.dataset
        if "volume" not in column_indices and "volume" not in self._ignored_columns:
            pair = (
                table.get_first_row_cell(column_indices["symbol"])
                if "symbol" in column_indices
                else dataset.symbol or infer_symbol(self.file, dataset.symbol_path)
            )
            column_indices = find_currency_volume_columns(table.header, pair) | column_indices
        column_indices = resolve_time_columns(table, column_indices)
        required = ["ts", *OHLCV_COLUMNS]
        if "volume" in self._ignored_columns:
            required.remove("volume")
        if missing := [name for name in required if name not in column_indices]:
            raise make_missing_columns_error(table, missing)
        return column_indices

    def _add_symbol_column(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Set the `symbol` of `rows`. The `symbol:` setting renames a file's only symbol, or selects one of several."""
        configured_symbol = self.dataset.symbol
        if "symbol" not in self.columns:
            return rows.with_columns(symbol=pl.lit(self._file_symbol or ""))
        names = rows["symbol"].cast(pl.String)
        run_values = names.rle().struct.field("value")
        if ((run_values.str.strip_chars() != run_values) | (run_values == "")).any():
            names = names.str.strip_chars().replace("", None)
        rows = rows.with_columns(names)
        if not configured_symbol:
            return rows
        self._seen_symbols.update(rows.drop_nulls("open")["symbol"].drop_nulls().unique())
        if len(self._seen_symbols) <= 1 and not (rows["symbol"] == configured_symbol).any():
            self._is_renamed = True
            return rows.with_columns(symbol=pl.lit(configured_symbol))
        if self._is_renamed:
            raise self._make_multiple_symbols_error()
        return rows.filter(pl.col("symbol") == configured_symbol)

    def _make_multiple_symbols_error(self) -> DataError:
        return DataError(
            f"{self.file} has several symbols ({', '.join(sorted(self._seen_symbols)[:5])}), and `symbol:` names one. "
            "Remove it, or choose among them with `symbols:`."
        )


def resolve_time_columns(table: SourceTable, column_indices: Mapping[str, int]) -> dict[str, int]:
    """Return `column_indices` with `ts` as the time column, and also `date` if `ts` holds only the time of day.

    If no header of `table` is recognised as a time, the first column is used.
    """
    other_columns = {name: index for name, index in column_indices.items() if name not in ("ts", "date", "time")}
    time_index = column_indices.get("ts", column_indices.get("time"))
    if (
        time_index is not None
        and "date" in column_indices
        and _TIME_OF_DAY.fullmatch(table.get_first_row_cell(time_index))
    ):
        return other_columns | {"ts": time_index, "date": column_indices["date"]}
    index = column_indices.get("date", 0) if time_index is None else time_index
    return other_columns if index in other_columns.values() else other_columns | {"ts": index}


def combine_date_and_time(cells: pl.DataFrame) -> pl.DataFrame:
    """Join `date` and the time of day in `cells` into `ts`, restoring the leading zero of times like 930 or 93000."""
    if "date" not in cells.columns:
        return cells
    date, time_of_day = (cells[name].cast(pl.String).str.strip_chars() for name in ("date", "ts"))
    is_digits = time_of_day.str.contains(r"^\d+$")
    width = 6 if (time_of_day.filter(is_digits).str.len_bytes() > 4).any() else 4
    day = date.str.replace(r"[ T]0?0:00(:00(\.0+)?)?$", "")
    return cells.drop("date").with_columns(ts=day + " " + time_of_day.str.zfill(width).zip_with(is_digits, time_of_day))


def make_missing_columns_error(table: SourceTable, missing: list[str]) -> DataError:
    """Return the error for a `table` that lacks the columns in `missing`."""
    header_names = ", ".join(name[:30] for name in table.header[:20])
    example = "`columns: {volume: none}` if it has none" if missing == ["volume"] else "as in `columns: {close: 5}`"
    return DataError(
        f"{table.file} has no column for {', '.join(missing)}. It has: {header_names} ({table.layout}). "
        f"Give the name or the number of each under `columns:`, {example}."
    )
