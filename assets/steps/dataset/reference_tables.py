"""The reference table steps, `actions` and `instruments`, each of which builds a single block."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.files import resolve_sources
from purgeline.warehouse.contracts.market import ACTIONS_CONTRACT, INSTRUMENTS_CONTRACT
from purgeline.warehouse.ingest.reference_tables import fill_missing_symbol, read_actions, read_instruments
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import InstrumentsManifestNotes
from purgeline.warehouse.prices.actions import CorporateAction
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult


class _ReferenceTableStep(Step):
    """A step whose table has the name of the dataset setting that lists its files."""

    time_column_name = None
    # The columns that locate a row in its source file, which deduplication ignores.
    lineage_columns: tuple[str, ...] = ()

    def __init__(self, name: str, dataset: Dataset, description: str, parent: Step | None = None) -> None:
        self.dataset = dataset
        settings = dataset.model_dump(mode="json", include={self.table, "exclude", "symbol", "date_order", "decimal"})
        super().__init__(f"{name}/{self.table}", description, [parent], settings)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        sources = resolve_sources(context, self, self.dataset, getattr(self.dataset, self.table))
        yield self.make_plan("all", sources, {}, sources=sources)

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows = pl.concat([self.read_file(context.root, source.file) for source in plan.sources], how="diagonal")
        value_columns = [name for name in rows.columns if name not in self.lineage_columns]
        return BuildResult(
            {self.table: rows.unique(value_columns, keep="first", maintain_order=True).sort(value_columns)}
        )

    @abstractmethod
    def read_file(self, root: Path, file: str) -> pl.DataFrame: ...


class ActionsStep(_ReferenceTableStep):
    table = "actions"
    lineage_columns = ("file", "row")

    def __init__(self, name: str, dataset: Dataset) -> None:
        super().__init__(name, dataset, "Splits and dividends, by their ex-dates.")

    def read_file(self, root: Path, file: str) -> pl.DataFrame:
        return read_actions(root, file, self.dataset)

    def load_actions(self, context: Context, symbols: Sequence[str]) -> list[CorporateAction]:
        """Return the published corporate actions of `symbols`."""
        rows = fill_missing_symbol(
            context.scan_table(context.get_current_manifest(self).blocks, self.table).collect(), symbols, self.table
        )
        rows = rows.filter(pl.col("symbol").is_in(symbols)).with_columns(day=pl.col("date").to_physical())
        return [CorporateAction.model_validate(row) for row in rows.iter_rows(named=True)]

    def get_checks(self) -> list[AssetCheck]:
        return [make_contract_check(self.table, lambda rows: ACTIONS_CONTRACT)]


class InstrumentsStep(_ReferenceTableStep):
    """Builds the table of `symbol` and one text column per attribute."""

    table = "instruments"

    def __init__(self, name: str, dataset: Dataset, bars: Step) -> None:
        self.bars = bars
        super().__init__(name, dataset, "Attributes of each symbol, for reports by subgroup.", bars)

    def read_file(self, root: Path, file: str) -> pl.DataFrame:
        return read_instruments(root, file, self.dataset)

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        described_symbols = set(context.scan_table(blocks, self.table).collect()["symbol"])
        symbols = context.get_current_manifest(self.bars).symbols
        missing_symbols = [symbol for symbol in symbols if symbol not in described_symbols]
        return InstrumentsManifestNotes(missing_symbols=missing_symbols).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        return [
            make_contract_check(self.table, lambda rows: INSTRUMENTS_CONTRACT),
            AssetCheck("every_symbol", "Every symbol with bars has a row.", _check_every_symbol, blocking=False),
        ]


def _check_every_symbol(candidate: UnpublishedVersion) -> CheckResult:
    if missing_symbols := InstrumentsManifestNotes.from_manifest(candidate.manifest).missing_symbols:
        return CheckResult(
            passed=False, message=f"{len(missing_symbols):,} symbols have no row, such as {missing_symbols[0]}."
        )
    return CheckResult(passed=True, message="Every symbol has a row.")
