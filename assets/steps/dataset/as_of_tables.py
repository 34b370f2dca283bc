"""The step of an as-of table, which builds one block per symbol."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, make_contract_check
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.dataset.files import get_current_timestamp, resolve_sources
from purgeline.warehouse.as_of.table import AsOfTable
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.reference_tables import fill_missing_symbol
from purgeline.warehouse.ingest.settings import Dataset, FileFormatSettings
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.layout import compute_month_digests
from purgeline.warehouse.store.records import BlockPlan, SourceFileRecord
from purgeline.warehouse.timestamps import NEVER, format_timestamp, to_microseconds


class AsOfTableStep(Step):
    time_column_name = "ts"

    def __init__(self, dataset_name: str, dataset: Dataset, as_of_table: AsOfTable, bars: BarsStep) -> None:
        self.table = as_of_table.name
        self.as_of_table = as_of_table
        self.dataset = dataset
        self.bars = bars
        settings = dataset.model_dump(mode="json", include={*FileFormatSettings.model_fields, "exclude", "until"})
        settings |= {self.table: list(as_of_table.file_patterns), "available_at": as_of_table.available_at}
        super().__init__(
            f"{dataset_name}/{self.table}", as_of_table.description, [bars], settings, [as_of_table.read_file]
        )

    @property
    def requires_download(self) -> bool:
        return self.as_of_table.download is not None

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        download = self.as_of_table.download
        downloaded = download(context.root, self.dataset, get_current_timestamp()) if download else None
        sources = resolve_sources(context, self, self.dataset, self.as_of_table.file_patterns, downloaded)
        symbol_indices = [
            (symbol, source_index)
            for source_index, source in enumerate(sources)
            for symbol in self._list_symbols(context, source)
        ]
        symbols = context.get_current_manifest(self.bars).symbols
        sources_by_symbol = defaultdict(list)
        source_symbols = pl.DataFrame(symbol_indices, {"symbol": pl.String, "source_index": pl.Int64}, orient="row")
        for symbol, source_index in (
            fill_missing_symbol(source_symbols, symbols, self.table).unique(maintain_order=True).rows()
        ):
            sources_by_symbol[symbol].append(sources[source_index])
        for symbol in sorted(sources_by_symbol.keys() & set(symbols)):
            yield self.make_plan(
                symbol,
                sources_by_symbol[symbol],
                {},
                symbols=[symbol],
                span=(-NEVER, NEVER),
                sources=sources_by_symbol[symbol],
            )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows = pl.concat(self.as_of_table.read_rows(context.root, source.file, self.dataset) for source in plan.sources)
        until = to_microseconds(self.dataset.until) if self.dataset.until else NEVER
        rows = rows.with_columns(pl.col("symbol").fill_null(plan.name))
        rows = rows.filter(pl.col("symbol") == plan.name, pl.col("ts").to_physical() <= until)
        unique_rows = rows.sort("ts", maintain_order=True).unique(
            ["ts", *self.as_of_table.value_columns], keep="first", maintain_order=True
        )
        if (conflicts := unique_rows.filter(pl.col("ts").is_duplicated())).height:
            first_row, second_row = conflicts.head(2).to_dicts()
            raise DataError(
                f"{first_row['file']} row {first_row['row']} and {second_row['file']} row {second_row['row']} "
                f"disagree on the {self.table} of {plan.name} at {format_timestamp(first_row['ts'])}. "
                "Remove one of them."
            )
        parts = compute_month_digests(unique_rows.drop("file", "row"))
        return BuildResult(
            {self.table: unique_rows}, counts={"duplicates dropped": rows.height - unique_rows.height}, parts=parts
        )

    def get_checks(self) -> list[AssetCheck]:
        return [make_contract_check(self.table, lambda rows: self.as_of_table.contract)]

    def _list_symbols(self, context: Context, source: SourceFileRecord) -> list[str | None]:
        """Return the symbols in `source`. The result is cached, so an unchanged file is not parsed again."""

        def read_symbols() -> str:
            rows = self.as_of_table.read_rows(context.root, source.file, self.dataset)
            return json.dumps(rows["symbol"].unique().sort().to_list())

        return list(
            json.loads(context.store.get_or_compute_digest(compute_digest(self.definition, source), read_symbols))
        )
