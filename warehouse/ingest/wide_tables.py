"""Unpivoting of a wide table, which has a group of columns for each symbol, to one row per symbol and time."""

import re
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from purgeline.warehouse.ingest.numbers import NULL_PATTERN
from purgeline.warehouse.ingest.tables import DtypeHints, SourceTable
from purgeline.warehouse.ingest.vendors import COLUMN_ALIASES, PRICE_COLUMNS, normalize_column_name

# The forms of a column name that holds a field and a symbol. The first is how pandas flattens a two-level header.
_NAME_TEMPLATES = (
    r"\('{field}', '{symbol}'\)",
    r"\('{symbol}', '{field}'\)",
    r"{symbol}[-_.: ]{field}",
    r"{field}[-_.: ]{symbol}",
)
# These qualify the prices of one symbol, as in `Bid Open` and `Ask Open`.
_PRICE_QUALIFIERS = {"bid", "ask", "mid", "adj", "adjusted", "unadjusted", "raw", "mark", "index", "x", "y"}
# `AAA Adj Open` is a field of AAA, not the open of a symbol `AAA Adj`.
_ADJUSTED = re.compile(r"[-_. ]adj(usted)?\.?$|^adj(usted)?[-_. ]", re.I)


def unpivot_wide_table(table: SourceTable) -> SourceTable:
    """Return `table` with a `symbol` column if its header has prices for each of several symbols, else unchanged."""
    if any(normalize_column_name(name) in COLUMN_ALIASES["open"] for name in table.header):
        return table
    for template in _NAME_TEMPLATES:
        is_two_level = template.startswith(r"\(")
        pattern = re.compile(template.format(field="(?i:open)", symbol="(.+)"))
        symbols = [match[1] for name in table.header if (match := pattern.fullmatch(name))]
        has_qualifiers = all(symbol.lower() in _PRICE_QUALIFIERS for symbol in symbols)
        if symbols and (is_two_level or (len(symbols) > 1 and not has_qualifiers)):
            return _WideTable(table, template, [symbol for symbol in symbols if not _ADJUSTED.search(symbol)])
    return table


class _WideTable(SourceTable):
    """The header has the columns that all symbols share, then the fields of each symbol, then `symbol`."""

    def __init__(self, table: SourceTable, template: str, symbols: Sequence[str]) -> None:
        self.file = table.file
        self.layout = "a group of columns for each symbol"
        self._table = table
        # The longest symbol goes first, so that `BRK.B.Open` does not become the field `B.Open` of BRK.
        alternatives = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        pattern = re.compile(template.format(field="(?P<field>.+?)", symbol=f"(?P<symbol>{alternatives})"))
        matches = [pattern.fullmatch(name) for name in table.header]
        shared_indices = [index for index, match in enumerate(matches) if not match]
        indices = {(match["symbol"], match["field"].lower()): index for index, match in enumerate(matches) if match}
        fields = list(dict.fromkeys(field for _, field in indices))
        self.header = [*(table.header[index] for index in shared_indices), *fields, "symbol"]
        self._source_indices = {
            symbol: [*shared_indices, *(indices.get((symbol, field)) for field in fields), None] for symbol in symbols
        }
        self.first_row = [
            "" if index is None else table.get_first_row_cell(index)
            for index in self._source_indices[symbols[0]]
            if table.first_row
        ]

    def _parse_batches(self, columns: Mapping[str, int], dtype_hints: DtypeHints) -> Iterator[pl.DataFrame]:
        selections = {
            symbol: {name: source_indices[index] for name, index in columns.items() if name != "symbol"}
            for symbol, source_indices in self._source_indices.items()
        }
        names = {index: name for found in selections.values() for name, index in found.items() if index is not None}
        source_hints = {str(index): dtype_hints[name] for index, name in names.items() if name in dtype_hints}
        # A symbol has empty cells before its listing and on its holidays.
        is_absent = pl.all_horizontal(pl.col(PRICE_COLUMNS).cast(pl.String).str.contains(NULL_PATTERN).fill_null(True))
        for cells in self._table.read_batches({str(index): index for index in names}, source_hints):
            groups = [
                cells.select(
                    "row",
                    "ragged",
                    symbol=pl.lit(symbol),
                    **{name: pl.lit(None) if index is None else pl.col(str(index)) for name, index in found.items()},
                )
                for symbol, found in selections.items()
            ]
            yield pl.concat(groups, how="vertical_relaxed").filter(~is_absent)
