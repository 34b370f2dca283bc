"""Read access to a study through its published manifests."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from purgeline.assets.steps.evaluation.step_records import HoldoutArguments
from purgeline.assets.steps.serving.step_records import RefitArguments
from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.assets.tracing.trace_results import AssetRun
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, read_sealed_scopes
from purgeline.warehouse.lineage.dataset_snapshot import StoredDatasetSnapshot
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.lineage.table_metadata import TableMetadata
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold, SplitPlan
from purgeline.warehouse.splits.step_records import SplitsArguments, SplitsManifestNotes
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.timestamps import to_datetime

# The tables that a model may read to forecast.
MODEL_INPUT_TABLES = ("features", "embeddings", "sequences", "labels")


@dataclass(frozen=True)
class RunLinker:
    """The base URLs of the Dagster and MLflow UIs. Runs get no link to a UI whose URL is None."""

    dagster: str | None = None
    mlflow: str | None = None

    def create_asset_run(self, asset: str, dagster_run_id: str | None, mlflow_run_id: str | None) -> AssetRun:
        return AssetRun(
            asset=asset,
            dagster_run_id=dagster_run_id,
            mlflow_run_id=mlflow_run_id,
            dagster_url=self.dagster and dagster_run_id and f"{self.dagster}/runs/{dagster_run_id}",
            mlflow_url=self.mlflow and mlflow_run_id and f"{self.mlflow}/#/runs/{mlflow_run_id}",
        )


class StudyReader:
    """Reads the blocks, fits and split plan of the study `name`."""

    def __init__(self, store_reader: StoreReader, name: str, links: RunLinker) -> None:
        self.store_reader = store_reader
        self.name = name
        self.links = links

    def get_asset_key(self, table: str) -> str:
        return f"{self.name}/{table}"

    def get_fit_key(self, model: str) -> str:
        return self.get_asset_key(f"models/{model.replace('-', '_')}")

    def require_blocks(self, table: str) -> tuple[Block, ...]:
        """Return the published blocks of `table`. Raise `DataError` if it has not been built."""
        return self.store_reader.require_manifest(self.get_asset_key(table)).blocks

    def get_input_blocks(self, blocks: Iterable[Block], table: str) -> list[Block]:
        """Return the blocks of the study's `table` that `blocks` read."""
        return self.store_reader.get_input_blocks(blocks, self.get_asset_key(table))

    @cached_property
    def grid_metadata(self) -> TableMetadata:
        """The table metadata of the labels, or of the features if the labels have not been built."""
        return self.store_reader.read_table_metadata(
            (self.store_reader.get_blocks(self.get_asset_key("labels")) or self.require_blocks("features"))[0]
        )

    @cached_property
    def snapshot(self) -> StoredDatasetSnapshot:
        """The study's dataset, as currently published."""
        name = self.grid_metadata.bars.partition("/")[0]
        as_of_blocks = {
            table: self.store_reader.get_blocks(f"{name}/{table}")
            for table in self.store_reader.list_as_of_tables(name)
        }
        return StoredDatasetSnapshot(self.store_reader, name, (), as_of_blocks)

    @cached_property
    def split_plan(self) -> SplitPlan:
        return SplitsManifestNotes.from_manifest(
            self.store_reader.require_manifest(self.get_asset_key("splits"))
        ).split_plan

    @cached_property
    def prediction_blocks(self) -> dict[str, list[Block]]:
        """The prediction blocks of each model, including holdout blocks once the holdout is open for that model."""
        blocks_by_model: dict[str, list[Block]] = {}
        for block in (
            *self.require_blocks("predictions"),
            *self.store_reader.get_blocks(self.get_asset_key("promotions")),
        ):
            blocks_by_model.setdefault(ModelArguments.from_plan(block).model, []).append(block)
        for block in self.store_reader.get_blocks(self.get_asset_key("holdout")):
            for name in HoldoutArguments.from_plan(block).caveats:
                blocks_by_model.setdefault(name, []).append(block)
        return blocks_by_model

    def require_prediction_blocks(self, model: str) -> list[Block]:
        """Return the prediction blocks of `model`. An unknown `model` raises an error that lists the valid names."""
        return look_up_name(model, self.prediction_blocks, "--model")

    def find_fit(self, block: Block, model: str, fold: int) -> tuple[StoredFit, Fold, Block]:
        """Return the fit that made the predictions of `model` in `block` and `fold`, that fold, and the fit's block."""
        if refits := self.get_input_blocks([block], "refits"):
            return self.read_fit(refits[0]), RefitArguments.from_plan(refits[0]).fold, refits[0]
        fit_block = self.store_reader.get_input_blocks([block], self.get_fit_key(model))[-1]
        # Of the remaining blocks, only the holdout block lists no symbols.
        if block.symbols:
            folds = SplitsArguments.from_plan(self.get_input_blocks([block], "splits")[0]).folds
        elif (split_plan := HoldoutArguments.from_plan(block).split_plan).refits:
            directory = self.store_reader.store.get_block_directory(block.fingerprint) / "refits" / str(fold) / model
            return StoredFit(directory, block.fingerprint, {}), _find_fold(split_plan.refits, fold), block
        else:
            folds = split_plan.folds
        return self.read_fit(fit_block), _find_fold(folds, fold), fit_block

    def read_fit(self, fit_block: Block) -> StoredFit:
        """Return the fit in `fit_block`, with the fits of its parents."""
        keys = (key for key in fit_block.inputs if key.startswith(self.get_asset_key("models/")))
        parent_fits = tuple(
            self.read_fit(parent_block)
            for key in keys
            for parent_block in self.store_reader.get_input_blocks([fit_block], key)
        )
        row_counts: dict[str, int] = {
            role: fit_block.counts[f"{role} rows"] for role in TRAINING_ROLES if f"{role} rows" in fit_block.counts
        }
        return StoredFit(
            self.store_reader.store.get_block_directory(fit_block.fingerprint),
            fit_block.fingerprint,
            row_counts,
            parent_fits,
        )

    def read_sealed_scopes(self) -> dict[str, LedgerScope]:
        """Return the holdout scope of every study in the workspace, by study name."""
        return read_sealed_scopes(self.store_reader.store.root.parent)

    def build_sealed_mask(self, outcome_ends: pl.Series) -> pl.Expr:
        """Return a mask of the forward rows whose outcomes are hidden. Only this study's holdout counts as elapsed."""
        scopes = self.read_sealed_scopes()
        elapsed = [scopes.pop(self.name)] if self.name in scopes else []
        return build_sealed_mask(outcome_ends, scopes.values(), elapsed)

    def get_block_run(self, block: Block) -> AssetRun:
        return self.links.create_asset_run(block.key, block.dagster_run_id, block.mlflow_run_id)


def build_origin_predicate(symbol: str, origin: int) -> pl.Expr:
    """Return a predicate for the rows of `symbol` at `origin` (in microseconds)."""
    return (pl.col("symbol") == symbol) & (pl.col("origin") == to_datetime(origin))


def _find_fold(folds: Iterable[Fold], number: int) -> Fold:
    return next(fold for fold in folds if fold.number == number)
