"""Readers of CSV, JSON, Parquet, Arrow and Excel files as a header and batches of rows."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

import polars as pl

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.archives import read_chunks
from purgeline.warehouse.ingest.vendors import (
    COLUMN_ALIASES,
    OHLCV_COLUMNS,
    detect_headerless_layout,
    normalize_column_name,
)
from purgeline.warehouse.ingest.workbooks import convert_sheets_to_csv, is_workbook

EMPTY_ARRAY_LAYOUT = "an empty array"
BATCH_ROWS = 500_000
_HEAD_LINES = 60
_HEAD_BYTES = 2**16
_NUMBER = re.compile(r"[+-]?([\d.,]*\d|\d{1,3}(\s\d{3})+([.,]\d+)?)([eE][+-]?\d+)?")

DtypeHints = Mapping[str, type[pl.DataType]]


class SourceTable(ABC):
    """A source file as a table. `first_row` is its first data row as text, and `symbol` a ticker in its header."""

    file: str
    header: list[str]
    first_row: list[str]
    layout = "named columns"
    symbol: str | None = None

    def get_first_row_cell(self, index: int) -> str:
        """Return the cell at `index` of the first data row, or an empty string if the row is shorter."""
        return self.first_row[index] if index < len(self.first_row) else ""

    def read_batches(self, columns: Mapping[str, int], dtype_hints: DtypeHints) -> Iterator[pl.DataFrame]:
        """Yield batches of `columns` (name to index), with `row` and `ragged`.

        `row` is the line number in a text file, and `ragged` flags a row with too many cells. A column of a text file
        stays text unless the whole batch parses as its type in `dtype_hints`.
        """
        with wrap_parse_errors(self.file):
            yield from self._parse_batches(columns, dtype_hints)

    def read_all(self, columns: Mapping[str, int]) -> pl.DataFrame:
        """Return all rows of `columns` as trimmed text, without blank rows. Raise DataError on a ragged row."""
        text = pl.all().exclude("row", "ragged").cast(pl.String).str.strip_chars().replace("", None)
        if not (batches := [batch.with_columns(text) for batch in self.read_batches(columns, {})]):
            return pl.DataFrame(schema=dict.fromkeys(columns, pl.String) | {"row": pl.Int64})
        rows = pl.concat(batches)
        if (ragged := rows.filter("ragged")).height:
            raise DataError(f"{self.file} row {ragged[0, 'row']} has more cells than the header. Quote any comma.")
        return rows.drop("ragged").filter(pl.any_horizontal(pl.exclude("row").is_not_null()))

    def _infer_header_from_layout(self) -> None:
        known_layout = detect_headerless_layout(self.first_row)
        self.layout = f"no header: {known_layout.name if known_layout else 'an unknown order'}"
        self.header = (
            known_layout.columns.split() if known_layout else [str(index + 1) for index in range(len(self.first_row))]
        )

    @abstractmethod
    def _parse_batches(self, columns: Mapping[str, int], dtype_hints: DtypeHints) -> Iterator[pl.DataFrame]: ...


def open_table(root: Path, file: str, known_names: Collection[str], max_expansion: float) -> SourceTable:
    """Open `file` under `root`, detecting its format from its content.

    `known_names` are normalized column names, which distinguish the header from a title line above it.
    """
    path = root / file
    with path.open("rb") as stream:
        magic = stream.read(6)
    with wrap_parse_errors(file):
        if magic.startswith(b"PAR1"):
            return _TypedTable(file, pl.scan_parquet(path, glob=False, hive_partitioning=False))
        if magic == b"ARROW1":
            return _TypedTable(file, pl.scan_ipc(path, glob=False, hive_partitioning=False))
        if magic.startswith(b"PK") and is_workbook(path):
            return _select_sheet(file, convert_sheets_to_csv(path, file, max_expansion), known_names)
        remaining_chunks = read_chunks(path, file, max_expansion)
        first_chunk = next(remaining_chunks, b"")
        if re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*[\[{\]]|\{)", first_chunk):
            return _read_json_table(file, b"".join([first_chunk, *remaining_chunks]))
        return _DelimitedTextTable(file, first_chunk, remaining_chunks, known_names)


def _select_sheet(file: str, sheets: Mapping[str, bytes], known_names: Collection[str]) -> SourceTable:
    """Return the one of `sheets` (name to CSV) whose header has `known_names`. Raise DataError if several do."""
    tables = {name: _DelimitedTextTable(file, text, iter(()), known_names) for name, text in sheets.items()}
    scores = {
        name: sum(normalize_column_name(cell) in known_names for cell in table.header) for name, table in tables.items()
    }
    names = [name for name, score in scores.items() if score >= min(4, max(scores.values()))]
    if len(names) != 1:
        raise DataError(f"{file} has rows on {len(names)} sheets ({', '.join(names)}). Save one sheet to each file.")
    return tables[names[0]]


class _TypedTable(SourceTable):
    def __init__(self, file: str, rows: pl.LazyFrame, has_header: bool = True) -> None:
        self.file = file
        self._rows = rows
        head = rows.head(1).collect()
        self.header = head.columns
        self.first_row = [str(cell) for row in head.rows() for cell in row]
        if not has_header:
            self._infer_header_from_layout()

    def _parse_batches(self, columns: Mapping[str, int], dtype_hints: DtypeHints) -> Iterator[pl.DataFrame]:
        selected = self._rows.select(pl.nth(index).alias(name) for name, index in columns.items())
        for start in range(0, self._rows.select(pl.len()).collect().item(), BATCH_ROWS):
            yield selected.slice(start, BATCH_ROWS).collect().with_columns(_make_row_numbers(start + 1), ragged=False)


def _read_json_table(file: str, content: bytes) -> SourceTable:
    rows = json.loads(content, parse_float=str, parse_int=str, parse_constant=str)
    if rows == []:
        table = _TypedTable(file, pl.LazyFrame(schema=dict.fromkeys(("ts", *OHLCV_COLUMNS, "rate"), pl.String)))
        table.layout = EMPTY_ARRAY_LAYOUT
        return table
    row_types = {type(row) for row in rows} if isinstance(rows, list) else None
    if row_types not in ({list}, {dict}):
        raise DataError(f"{file} is not a JSON array of rows. Save the rows alone, each as an array or an object.")
    cells = rows if row_types == {dict} else [{str(index): cell for index, cell in enumerate(row)} for row in rows]
    names = dict.fromkeys(chain.from_iterable(cells))
    text = {name: [None if row.get(name) is None else str(row[name]) for row in cells] for name in names}
    return _TypedTable(file, pl.LazyFrame(text, schema=dict.fromkeys(names, pl.String)), has_header=row_types == {dict})


class _DelimitedTextTable(SourceTable):
    def __init__(
        self, file: str, first_chunk: bytes, remaining_chunks: Iterator[bytes], known_names: Collection[str]
    ) -> None:
        self.file = file
        first_chunk = first_chunk.removeprefix(b"\xef\xbb\xbf")
        head = list(islice(io.BytesIO(first_chunk[:_HEAD_BYTES]), _HEAD_LINES))
        text = [line.decode(errors="replace").rstrip("\r\n") for line in head]
        if any("\0" in line or "\r" in line for line in text):
            raise DataError(f"{file} is not plain lines of UTF-8. Save it as CSV in UTF-8.")
        rows_by_separator = {
            separator: [[cell.strip() for cell in _split_line(line, separator)] for line in text]
            for separator in ",;\t|"
        }
        self._separator = max(
            rows_by_separator,
            key=lambda separator: sum(
                _count_recognized_cells(line, known_names) for line in rows_by_separator[separator]
            ),
        )
        self._skipped_line_count = self._read_header(rows_by_separator[self._separator], known_names)
        self._chunks = chain([first_chunk[sum(map(len, head[: self._skipped_line_count])) :]], remaining_chunks)

    def _read_header(self, lines: list[list[str]], known_names: Collection[str]) -> int:
        """Detect the header in `lines`, and return the number of lines before the first data row."""
        if not any(map(any, lines)):
            raise DataError(f"{self.file} is empty. Remove it, or list it under `exclude:`.")
        known_name_counts = [
            0 if _is_data_row(line) else sum(normalize_column_name(cell) in known_names for cell in line)
            for line in lines
        ]
        start = next((index for index, line in enumerate(lines) if _is_data_row(line)), None)
        if start is None or any(known_name_counts[:start]):
            header_index = known_name_counts.index(max(known_name_counts[: start or None]))
        elif header_candidates := [
            index for index in range(start) if sum(map(bool, lines[index])) >= sum(map(bool, lines[start])) - 1
        ]:
            header_index = header_candidates[-1]
        else:
            self.first_row = lines[start]
            self._infer_header_from_layout()
            return start
        self.header = list(lines[header_index])
        start = header_index + 1
        # pandas writes a two-level column index as extra header rows: the symbols, then the index's name.
        for index in (header_index + 1, header_index - 1):
            if 0 <= index < len(lines) and _is_symbol_row(lines[index], self.header):
                self._add_header_symbols(lines[index][1:])
                start = max(start, index + 1)
                break
        for label, *cells in (line or [""] for line in lines[start:]):
            if normalize_column_name(label) in COLUMN_ALIASES["ts"] + COLUMN_ALIASES["date"] and not any(cells):
                self.header[0] = label
            elif label or any(cells):
                break
            start += 1
        self.first_row = lines[start] if start < len(lines) else []
        return start

    def _add_header_symbols(self, symbols: list[str]) -> None:
        if len(set(symbols)) == 1:
            self.symbol = symbols[0]
        else:
            self.header[1:] = [f"('{name}', '{symbol}')" for name, symbol in zip(self.header[1:], symbols, strict=True)]

    def _parse_batches(self, columns: Mapping[str, int], dtype_hints: DtypeHints) -> Iterator[pl.DataFrame]:
        line_number = self._skipped_line_count + 1
        overflow_index = len(self.header)
        dtypes = {columns[name]: dtype for name, dtype in dtype_hints.items() if name in columns}
        for chunk in filter(None, self._chunks):
            cells = None
            with suppress(pl.exceptions.ComputeError):
                cells = self._parse_chunk(chunk, {*columns.values(), overflow_index}, dtypes)
            if cells is None:
                cells = self._parse_chunk(chunk, {*columns.values(), overflow_index}, {})
            ragged = (pl.col(str(overflow_index)).str.strip_chars() != "").fill_null(False).alias("ragged")
            yield cells.select(
                *(pl.col(str(index)).alias(name) for name, index in columns.items()),
                _make_row_numbers(line_number),
                ragged,
            )
            line_number += cells.height

    def _parse_chunk(
        self, chunk: bytes, column_indices: set[int], dtypes: Mapping[int, type[pl.DataType]]
    ) -> pl.DataFrame:
        return pl.read_csv(
            chunk,
            has_header=False,
            separator=self._separator,
            schema={str(index): dtypes.get(index, pl.String) for index in range(len(self.header) + 1)},
            columns=sorted(column_indices),
            encoding="utf8" if chunk.isascii() else "utf8-lossy",
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
        )


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _count_recognized_cells(line: list[str], known_names: Collection[str]) -> int:
    """Count the cells of `line` that are numbers or in `known_names`. The correct separator maximizes this count."""
    return sum(normalize_column_name(cell) in known_names or bool(_NUMBER.fullmatch(cell)) for cell in line)


def _is_symbol_row(line: list[str], header: list[str]) -> bool:
    """Return whether `line` names the symbol of each column of `header` after the first."""
    if len(line) != len(header) or line == header or len(line) < 2 or not all(line[1:]):
        return False
    has_repeated_names = len(set(header[1:])) <= len(header) // 2
    label = normalize_column_name(line[0])
    return label in ("ticker", "symbols") or (not label and has_repeated_names and not _is_data_row(line))


def _is_data_row(line: list[str]) -> bool:
    number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in line)
    return number_count >= 4 or (number_count > 0 and line[0][:1].isdigit() and len(line) > 1)


def _make_row_numbers(first: int) -> pl.Expr:
    return (pl.int_range(pl.len(), dtype=pl.Int64) + first).alias("row")


@contextmanager
def wrap_parse_errors(file: str) -> Iterator[None]:
    """Re-raise a parser exception as a DataError that names `file`."""
    try:
        yield
    except (pl.exceptions.PolarsError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        cause = str(error).splitlines()[0][:200]
        raise DataError(f"{file} cannot be read; it may be truncated or malformed. {cause}") from error
