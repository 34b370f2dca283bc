"""Reconstruction of a row's bars from the source files, using only the file rows that its trace lists."""

from collections.abc import Callable, Iterator
from datetime import date
from functools import lru_cache
from pathlib import Path

import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.as_of.table import AsOfTable
from purgeline.warehouse.ingest.assembly import BarBlockSettings, assemble_bars
from purgeline.warehouse.ingest.bar_file_loader import BarFileLoader
from purgeline.warehouse.ingest.reference_tables import read_actions
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.dataset_snapshot import SOURCE_LOCATION_SCHEMA
from purgeline.warehouse.prices.actions import CorporateAction
from purgeline.warehouse.prices.recorded_adjustments import replay_adjustments
from purgeline.warehouse.prices.row_factors import EVIDENCE_SCHEMA
from purgeline.warehouse.quality.rows import REJECTS_SCHEMA
from purgeline.warehouse.store.hashing import compute_sha256
from purgeline.warehouse.timestamps import NEVER

SourceFileReader = Callable[[Path, str, Dataset], pl.DataFrame]
_FILE_CACHE_SIZE = 4
_EPOCH = date(1970, 1, 1)


def read_bar_source_file(root: Path, file: str, dataset: Dataset) -> pl.DataFrame:
    """Parse `file` under `root`, adding its name as `file` and its bar interval as `length`."""
    loader = BarFileLoader(root, file, dataset)
    rows = pl.concat(list(loader.read_batches()), rechunk=False)
    return rows.with_columns(file=pl.lit(file), length=pl.lit(loader.interval, pl.Int64))


class SourceFileCache:
    """Hashes each source file once, and keeps the most recently parsed files in an LRU cache."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._hashes: dict[str, str | None] = {}
        self._parse_cached = lru_cache(maxsize=_FILE_CACHE_SIZE)(self._parse_file)

    def is_unchanged(self, file: str, expected_sha256: str) -> bool:
        """Return whether `file` exists and its hash is `expected_sha256`."""
        if file not in self._hashes:
            self._hashes[file] = compute_sha256(self.root / file) if (self.root / file).is_file() else None
        return self._hashes[file] == expected_sha256

    def load_rows(self, reader: SourceFileReader, file: str, dataset: Dataset) -> pl.DataFrame:
        """Return the rows of `file`, as parsed by `reader` with the settings of `dataset`."""
        return self._parse_cached(reader, file, dataset.model_dump_json())

    def _parse_file(self, reader: SourceFileReader, file: str, dataset_json: str) -> pl.DataFrame:
        return reader(self.root, file, Dataset.model_validate_json(dataset_json))


class ExtractReloader:
    """Rebuilds the tables of an extract from its source files.

    `parsed_files` collects the files that were parsed, and `fallback_files` those that have changed or are missing, for
    which the stored rows were used.
    """

    def __init__(self, file_cache: SourceFileCache, extract: DatasetExtract) -> None:
        self.file_cache = file_cache
        self.extract = extract
        self.dataset = extract.snapshot.dataset
        self.parsed_files = set[str]()
        self.fallback_files = set[str]()

    def reload_bars(self) -> pl.DataFrame:
        """Return the bars of the origin's window, for its symbol and for the market symbols."""
        stored_rows = pl.concat(self.extract.source_rows[: len(self.extract.slot_ranges)], how="diagonal").filter(
            pl.col("left_out").is_null()
        )
        rows = pl.concat(self._reload_rows(stored_rows, read_bar_source_file), how="diagonal")
        actions = pl.concat([pl.DataFrame(), *self._reload_rows(self.extract.actions, read_actions)], how="diagonal")
        evidence_columns = EVIDENCE_SCHEMA.keys() & stored_rows.columns
        excluded_columns = {*SOURCE_LOCATION_SCHEMA, *evidence_columns} - self.dataset.keep_columns.keys()
        settings = BarBlockSettings(
            start=-NEVER,
            end=NEVER,
            columns=[name for name in stored_rows.columns if name not in excluded_columns],
            tangled=False,
            unfinished={},
            before={},
            actions=[],
        )
        segments = [
            (segment_rows, length, None) for (length,), segment_rows in rows.sort("symbol", "ts").group_by("length")
        ]
        stored_bars = [
            self.extract.snapshot.read_bars(symbols, *self.extract.get_time_span(slots))
            for symbols, slots in self.extract.slot_ranges
        ]
        return replay_adjustments(
            assemble_bars(segments, settings, self.dataset, REJECTS_SCHEMA.to_frame()).bars,
            pl.concat(stored_bars, how="diagonal"),
            self.dataset.trading_calendar,
            [CorporateAction(**action, day=(action["date"] - _EPOCH).days) for action in actions.to_dicts()],
            has_row_factors=bool(evidence_columns),
        )

    def reload_as_of_table(self, table: AsOfTable) -> pl.DataFrame:
        """Return the extract's rows of `table` in order of availability, or an empty frame if it read none."""
        stored_rows = self.extract.as_of_tables.get(table.name, pl.DataFrame())
        frames = [
            rows.select("symbol", "ts", *table.value_columns)
            for rows in self._reload_rows(stored_rows, table.read_rows)
        ]
        return pl.concat(frames).sort("ts") if frames else pl.DataFrame()

    def compute_cumulative_factors(self, bars: pl.DataFrame) -> tuple[float, float]:
        """Return the products of the recorded price and volume factors up to the symbol's first bar in `bars`."""
        symbol = self.extract.symbol
        price = 1.0
        volume = 1.0
        first_bar_time = to_epoch_microseconds(bars.filter(pl.col("symbol") == symbol)["ts"]).min()
        for _, open_time, *factors in self.extract.snapshot.get_adjustment_factors(symbol):
            if open_time <= first_bar_time:
                price = price * factors[0]
                volume = volume * factors[1]
        return price, volume

    def _reload_rows(self, stored_rows: pl.DataFrame, reader: SourceFileReader) -> Iterator[pl.DataFrame]:
        """Yield `stored_rows` file by file, parsed again by `reader` if the file is unchanged."""
        for (file, expected_sha256), file_rows in (
            stored_rows.group_by("file", "sha256", maintain_order=True) if stored_rows.height else ()
        ):
            if not self.file_cache.is_unchanged(file, expected_sha256):
                self.fallback_files.add(file)
                yield file_rows
                continue
            self.parsed_files.add(file)
            in_row_range = pl.col("row").is_between(min(file_rows["row"]), max(file_rows["row"]))
            rows = (
                self.file_cache.load_rows(reader, file, self.dataset)
                .filter(in_row_range)
                .join(file_rows.select("row", stored_symbol="symbol"), "row")
            )
            rows = rows.with_columns(pl.col("symbol").fill_null(pl.col("stored_symbol")))
            # One row of a wide file holds the bars of several symbols.
            yield rows.filter(pl.col("symbol").eq_missing(pl.col("stored_symbol"))).drop("stored_symbol")
