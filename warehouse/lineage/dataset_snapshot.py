"""Dataset snapshots: the bars, source rows, as-of tables and corporate actions as of when a row was computed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import polars as pl
from pydantic import JsonValue

from purgeline.warehouse.arrays import TIME, is_in_time_range
from purgeline.warehouse.ingest.assembly import assemble_bars
from purgeline.warehouse.ingest.merge import sort_by_symbol_and_time
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import AdjustmentFactor, BarsArguments, BarsNotes, ReaderArguments
from purgeline.warehouse.lineage.store_reader import OutdatedLineageError, StoreReader, read_parquet_rows
from purgeline.warehouse.quality.rows import NOT_A_BAR, OUTSIDE_HOURS, REJECTS_SCHEMA
from purgeline.warehouse.store.file_names import SOURCE_ROWS_TABLE
from purgeline.warehouse.store.records import Block, SourceFileRecord
from purgeline.warehouse.timestamps import NEVER

DUPLICATE_REASON = "duplicate of another row"
# The location columns of a source row. `bar` is the open time of the bar that the row belongs to, and `length` is the
# duration of the row itself.
SOURCE_LOCATION_SCHEMA = pl.Schema(
    {"symbol": pl.String(), "bar": TIME, "ts": TIME, "file": pl.String(), "row": pl.Int64(), "sha256": pl.String()}
    | {"length": pl.Int64(), "left_out": pl.String()}
)


class DatasetSnapshot(ABC):
    """Read access to one version of a dataset.

    Time ranges are [`start`, `end`) in microseconds. A table that the dataset lacks is a frame with no columns.
    """

    name: str

    @property
    @abstractmethod
    def reader_settings(self) -> JsonValue:
        """The dataset settings that the source files were read with."""

    @cached_property
    def dataset(self) -> Dataset:
        assert isinstance(self.reader_settings, dict)
        return Dataset.model_validate({"files": (), **self.reader_settings})

    @abstractmethod
    def read_bars(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        """Return the bars of `symbols` that open in [`start`, `end`)."""

    @abstractmethod
    def read_source_rows(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        """Return the source rows of `symbols` in [`start`, `end`), including rejected rows.

        The columns are those of `SOURCE_LOCATION_SCHEMA` and the row's values.
        """

    @abstractmethod
    def read_as_of_rows(self, table: str, symbol: str, start: int, end: int) -> pl.DataFrame:
        """Return the rows of `symbol` in the as-of `table` that became available in [`start`, `end`).

        They include `file`, `row` and `sha256` columns.
        """

    @abstractmethod
    def read_corporate_actions(self, symbol: str) -> pl.DataFrame:
        """Return the corporate actions of `symbol`, with `file`, `row` and `sha256` columns."""

    @abstractmethod
    def get_adjustment_factors(self, symbol: str) -> list[AdjustmentFactor]:
        """Return the adjustment factors of `symbol` since its first bar."""

    def has_ended_before(self, symbol: str, time: int) -> bool:
        """Return whether `symbol` has no bar that opens at or after `time`."""
        return self.read_bars([symbol], time, NEVER).is_empty()


class StoredDatasetSnapshot(DatasetSnapshot):
    """A snapshot backed by store blocks, which need not be published.

    The published blocks cover the time before the first of `bars`, or all time if `bars` is empty. `as_of_blocks`
    is keyed by table name.
    """

    def __init__(
        self,
        store_reader: StoreReader,
        name: str,
        bars: Iterable[Block],
        as_of_blocks: Mapping[str, Sequence[Block]] | None = None,
    ) -> None:
        self.store_reader = store_reader
        self.name = name
        self._as_of_blocks = as_of_blocks or {}
        blocks_by_name = {block.name: block for block in bars}
        first_start = min((block.start for block in blocks_by_name.values()), default=NEVER)
        blocks_by_name |= {
            block.name: block for block in store_reader.get_blocks(f"{name}/bars") if block.end <= first_start
        }
        self._bar_blocks = sorted(blocks_by_name.values(), key=lambda block: block.start)

    @cached_property
    def reader_settings(self) -> JsonValue:
        if not self._bar_blocks:
            raise OutdatedLineageError(f"{self.name}/bars")
        return ReaderArguments.from_plan(self._bar_blocks[-1]).reader_settings

    def read_bars(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        return self.store_reader.read_table(
            self._find_overlapping_blocks(symbols, start, end), "bars", _build_range_predicate(symbols, start, end)
        )

    def read_source_rows(self, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        frames = (
            self._read_block_source_rows(
                block, sorted({*symbols} & {*block.symbols}), max(start, block.start), min(end, block.end)
            )
            for block in self._find_overlapping_blocks(symbols, start, end)
        )
        return pl.concat([SOURCE_LOCATION_SCHEMA.to_frame(), *frames], how="diagonal").sort(
            "symbol", "ts", "file", "row"
        )

    def read_as_of_rows(self, table: str, symbol: str, start: int, end: int) -> pl.DataFrame:
        blocks = [block for block in self._as_of_blocks.get(table, ()) if symbol in block.symbols]
        return add_file_hashes(
            self.store_reader.read_table(blocks, table, _build_range_predicate([symbol], start, end)),
            _get_source_hashes(blocks),
        )

    def read_corporate_actions(self, symbol: str) -> pl.DataFrame:
        symbol_blocks = [block for block in self._bar_blocks if symbol in block.symbols]
        blocks = self.store_reader.get_input_blocks(symbol_blocks, f"{self.name}/actions")[-1:]
        rows = self.store_reader.read_table(blocks, "actions", pl.col("symbol").fill_null(symbol) == symbol)
        return add_file_hashes(rows.with_columns(symbol=pl.lit(symbol)), _get_source_hashes(blocks)) if blocks else rows

    def get_adjustment_factors(self, symbol: str) -> list[AdjustmentFactor]:
        notes = (BarsNotes.from_block(block) for block in self._bar_blocks if symbol in block.symbols)
        return [factor for block_notes in notes for factor in block_notes.factors if factor[0] == symbol]

    def _find_overlapping_blocks(self, symbols: Sequence[str], start: int, end: int) -> list[Block]:
        requested_symbols = set(symbols)
        return [
            block
            for block in self._bar_blocks
            if block.start < end and start < block.end and requested_symbols.intersection(block.symbols)
        ]

    def _read_block_source_rows(self, block: Block, symbols: Sequence[str], start: int, end: int) -> pl.DataFrame:
        """Return the source rows of `symbols` in [`start`, `end`) of `block`, with the reason for each rejection.

        The block's assembly is rerun on the requested rows only, to determine which of them were retained.
        """
        store = self.store_reader.store
        predicate = _build_range_predicate(symbols, start, end)
        arguments = BarsArguments.from_plan(block)
        files: dict[str, tuple[int, int | None]] = {}
        requested_symbols = {None, *symbols}
        for (fingerprint, _, _, length, cutoff), segment_symbol in zip(
            arguments.segments, arguments.segment_symbols, strict=True
        ):
            if segment_symbol in requested_symbols:
                self.store_reader.require_block(fingerprint, f"A source file of {self.name} that this row read")
                files[fingerprint] = length, cutoff or files.get(fingerprint, (length, None))[1]
        paths_by_options = defaultdict(list)
        for fingerprint, options in files.items():
            paths_by_options[options].append(store.get_block_directory(fingerprint) / f"{SOURCE_ROWS_TABLE}.parquet")
        candidates = [
            (sort_by_symbol_and_time(read_parquet_rows(paths, predicate)), *options)
            for options, paths in paths_by_options.items()
        ]
        block_rejects = (
            read_parquet_rows([store.get_block_directory(block.fingerprint) / "rejects.parquet"], predicate)
            if "rejects.parquet" in block.files
            else REJECTS_SCHEMA.to_frame()
        )
        assembled = assemble_bars(candidates, arguments.settings, self.dataset, block_rejects)
        parts = [assembled.rows.drop("unfinished")]
        if assembled.rows.height < sum(rows.height for rows, _, _ in candidates):
            keys = ["file", "row", "symbol"]
            discarded = pl.concat([rows for rows, _, _ in candidates], how="diagonal").join(
                assembled.rows, keys, "anti"
            )
            reasons = assembled.rejects.select(*keys, left_out="reason")
            parts.append(
                discarded.join(reasons, keys, "left").with_columns(pl.col("left_out").fill_null(DUPLICATE_REASON))
            )
        is_invalid = predicate & ~pl.col("reason").is_in([NOT_A_BAR, OUTSIDE_HOURS])
        rejected = read_parquet_rows(
            [store.get_block_directory(fingerprint) / "rejects.parquet" for fingerprint in files], is_invalid
        )
        return add_file_hashes(
            pl.concat([*parts, rejected.rename({"reason": "left_out"})], how="diagonal"), _get_source_hashes([block])
        )


def add_file_hashes(rows: pl.DataFrame, sources: Mapping[str, str]) -> pl.DataFrame:
    """Add a `sha256` column to `rows` by looking up each `file` in `sources`."""
    if "file" not in rows.columns:
        return rows
    return rows.with_columns(sha256=pl.col("file").replace_strict(dict(sources), default=None, return_dtype=pl.String))


def _get_source_hashes(blocks: Iterable[Block]) -> dict[str, str]:
    sources: list[SourceFileRecord] = [source for block in blocks for source in block.sources]
    return {source.file: source.sha256 for source in sources}


def _build_range_predicate(symbols: Sequence[str], start: int, end: int) -> pl.Expr:
    return pl.col("symbol").is_in(list(symbols)) & is_in_time_range("ts", start, end)
