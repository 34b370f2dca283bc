"""Resolution of source rows that describe the same bar: duplicates, unfinished bars and conflicts."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from purgeline.warehouse.ingest.segments import StoredSegment
from purgeline.warehouse.ingest.settings import ConflictPolicy

# (file, symbol, open of the symbol's first row in the file, open of its last)
FileSpan = tuple[str, str, int, int]
_SPAN_SCHEMA = {"file": pl.String, "symbol": pl.String, "_first": pl.Int64, "_last": pl.Int64}
_ROW_KEYS = ("symbol", "ts", "length")
_BAR_KEYS = ("symbol", "bar")
# Absorbs the rounding of a float that was written as text.
_RELATIVE_TOLERANCE = 1e-12
# The sort order, as columns and whether they descend, that puts the winner of a conflict last.
_SORT_ORDERS: dict[ConflictPolicy, tuple[list[str], bool]] = {
    "last-file": (["file", "row"], False),
    "first-file": (["file", "row"], True),
    "more-volume": (["volume", "file", "row"], False),
}


class FileSpanIndex:
    """The time span of each symbol in each file."""

    def __init__(self, segments: Iterable[tuple[str, StoredSegment]]) -> None:
        self._spans: dict[str, dict[str, tuple[int, int]]] = {}
        for file, segment in segments:
            spans = self._spans.setdefault(file, {})
            for symbol, symbol_range in segment.symbols.items():
                first, last = spans.get(symbol, (symbol_range.first, symbol_range.last))
                spans[symbol] = min(first, symbol_range.first), max(last, symbol_range.last)

    def select_spans(self, files: Collection[str], symbols: Iterable[str], end: int) -> tuple[FileSpan, ...]:
        """Return the spans of `symbols` in `files`, clipped at `end` so that later rows do not rebuild a block."""
        selected_symbols = set(symbols)
        return tuple(
            (file, symbol, first, min(last, end))
            for file in sorted(files)
            for symbol, (first, last) in sorted(self._spans[file].items())
            if symbol in selected_symbols
        )


@dataclass(frozen=True)
class ResolvedRows:
    """`retained` is sorted by symbol and time, and excludes `duplicates`, `unfinished` and the losers of conflicts.

    `conflicting` has those losers, and also the rows that they contradict if no policy is set.
    """

    retained: pl.DataFrame
    duplicates: pl.DataFrame
    unfinished: pl.DataFrame
    conflicting: pl.DataFrame


def resolve_duplicates(
    rows: pl.DataFrame, value_columns: Sequence[str], file_spans: Sequence[FileSpan], policy: ConflictPolicy | None
) -> ResolvedRows:
    """Retain one of the `rows` of each symbol and time, and only those of the longest interval in each bar.

    Rows conflict if they differ in `value_columns`. Without a `policy`, a check rejects the provisional winner.
    """
    is_repeated = pl.len().over(_ROW_KEYS) > 1
    repeated, unfinished = _split_unfinished_rows(rows.filter(is_repeated), file_spans)
    order, descending = _SORT_ORDERS[policy or "more-volume"]
    repeated = repeated.sort(order, descending=descending)
    is_winner = pl.struct(_ROW_KEYS).is_last_distinct()
    differs = pl.any_horizontal(
        ~pl.col(name).is_close(pl.col(name).last().over(_ROW_KEYS), rel_tol=_RELATIVE_TOLERANCE)
        for name in value_columns
    ).fill_null(False)
    is_conflicting = differs if policy else differs | (is_winner & differs.any().over(_ROW_KEYS))
    distinct = pl.concat([rows.filter(~is_repeated), repeated.filter(is_winner)])
    retained, covered, contradicting = _select_longest_interval(distinct, policy)
    return ResolvedRows(
        retained.sort("symbol", "ts"),
        pl.concat([repeated.filter(~is_winner, ~differs), covered]),
        unfinished,
        pl.concat([repeated.filter(is_conflicting), contradicting]).unique(["symbol", "file", "row"]),
    )


def _split_unfinished_rows(rows: pl.DataFrame, file_spans: Sequence[FileSpan]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the other `rows`, and those that are an earlier state of the row with the most volume at their time.

    Such a row has the same open, less volume and no wider a range. So has a correction that removes a bad trade, so
    the row must also precede the complete one: in the same file, or at the end of a file that covers an earlier span.
    """

    def get_complete_value(name: str) -> pl.Expr:
        return pl.col(name).last().over(_ROW_KEYS)

    spans = pl.DataFrame(file_spans, schema=_SPAN_SCHEMA, orient="row")
    rows = rows.join(spans, ["file", "symbol"], "left").sort("volume", "file", "row")
    is_partial = (
        (pl.col("open") == get_complete_value("open"))
        & (pl.col("high") <= get_complete_value("high"))
        & (pl.col("low") >= get_complete_value("low"))
        & (pl.col("volume") < get_complete_value("volume"))
    )
    precedes_in_file = (pl.col("file") == get_complete_value("file")) & (pl.col("row") < get_complete_value("row"))
    ends_earlier_file = (
        (pl.col("ts").to_physical() == pl.col("_last"))
        & (pl.col("_first") < pl.col("_last"))
        & (pl.col("_first") <= get_complete_value("_first"))
        & ((pl.col("_first") < get_complete_value("_first")) | (pl.col("_last") < get_complete_value("_last")))
    )
    is_unfinished = rows.select((is_partial & (precedes_in_file | ends_earlier_file)).fill_null(False)).to_series()
    rows = rows.drop("_first", "_last")
    return rows.filter(~is_unfinished), rows.filter(is_unfinished)


def _select_longest_interval(
    rows: pl.DataFrame, policy: ConflictPolicy | None
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the `rows` of each bar's longest interval, the shorter rows that they cover, and those in conflict."""
    if rows["length"].n_unique() <= 1:
        return rows, rows.clear(), rows.clear()
    is_longest = pl.col("length") == pl.col("length").max().over(_BAR_KEYS)
    rows = rows.with_columns(_is_longest=is_longest)

    def select_longest(name: str) -> pl.Expr:
        return pl.when("_is_longest").then(name)

    exceeds_longest = (
        (pl.col("high") > select_longest("high").max().over(_BAR_KEYS))
        | (pl.col("low") < select_longest("low").min().over(_BAR_KEYS))
        | (
            pl.col("volume").sum().over(*_BAR_KEYS, "length")
            > 1.000001 * select_longest("volume").sum().over(_BAR_KEYS)
        )
    )
    rows = rows.with_columns(_conflicts=exceeds_longest)
    rows = rows.with_columns(pl.col("_conflicts").any().over(_BAR_KEYS))
    is_shorter = ~pl.col("_is_longest")
    is_reported = pl.col("_conflicts") & is_shorter if policy else pl.col("_conflicts")
    retained, covered, contradicting = (
        rows.filter(predicate).drop("_is_longest", "_conflicts")
        for predicate in (~is_shorter, is_shorter & ~pl.col("_conflicts"), is_reported)
    )
    return retained, covered, contradicting
