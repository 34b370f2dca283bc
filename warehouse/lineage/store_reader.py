"""Read access to the lineage that blocks record, without loading a step or the settings file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from purgeline.warehouse.as_of.table import select_as_of_table_names
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.step_records import TableMetadataArguments
from purgeline.warehouse.lineage.table_metadata import TABLE_METADATA_FILE, TableMetadata
from purgeline.warehouse.store.integrity import BLOCK_RECORD_FILENAME
from purgeline.warehouse.store.records import Block, Manifest
from purgeline.warehouse.store.store import BlockStore


class OutdatedLineageError(DataError):
    """Stored data that a trace needs is missing or has an older format."""

    def __init__(self, description: str) -> None:
        super().__init__(
            f"{description} is no longer stored in the form that a trace needs. Rebuild it with `purgeline run`."
        )


class StoreReader:
    """A view of a store that reads each manifest once. `manifests` override the published ones."""

    def __init__(self, store: BlockStore, manifests: Iterable[Manifest] = ()) -> None:
        self.store = store
        self._manifests: dict[str, Manifest | None] = {manifest.key: manifest for manifest in manifests}
        self._published: dict[str, dict[str, Block]] = {}

    def get_manifest(self, key: str) -> Manifest | None:
        """Return the manifest of asset `key`, or None if it has not been built."""
        if key not in self._manifests:
            self._manifests[key] = self.store.read_manifest(key)
        return self._manifests[key]

    def require_manifest(self, key: str) -> Manifest:
        """Return the manifest of asset `key`. Raise `DataError` if it has not been built."""
        if not (manifest := self.get_manifest(key)):
            raise DataError(f"{key} has not been built. Build it with `purgeline run {key.partition('/')[0]}`.")
        return manifest

    def get_blocks(self, key: str) -> tuple[Block, ...]:
        return manifest.blocks if (manifest := self.get_manifest(key)) else ()

    def list_as_of_tables(self, dataset: str) -> list[str]:
        """Return the names of the published as-of tables of `dataset`."""
        prefix = f"{dataset}/"
        keys = sorted(self.store.list_published_keys())
        return select_as_of_table_names(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def get_input_blocks(self, blocks: Iterable[Block], key: str) -> list[Block]:
        """Return the blocks of asset `key` that `blocks` read.

        A published block carries its current lineage, and any other block the lineage of its first build.
        """
        if key not in self._published:
            self._published[key] = {block.fingerprint: block for block in self.get_blocks(key)}
        input_blocks = []
        for fingerprint in dict.fromkeys(
            input_fingerprint for block in blocks for input_fingerprint in block.inputs.get(key, ())
        ):
            self.require_block(fingerprint, f"A block of {key} that this row read")
            input_blocks.append(self._published[key].get(fingerprint) or self.store.read_block(fingerprint))
        return input_blocks

    def require_block(self, fingerprint: str, description: str) -> None:
        """Raise `OutdatedLineageError`, naming `description`, if block `fingerprint` is not stored.

        This is cheaper than the store's own existence check, which may read the block's files and mark them as read.
        """
        if not (self.store.get_block_directory(fingerprint) / BLOCK_RECORD_FILENAME).exists():
            raise OutdatedLineageError(description)

    def get_file_path(self, block: Block, name: str) -> Path:
        """Return the path of file `name` in `block`. Raise `OutdatedLineageError` if the block lacks it."""
        if name not in block.files:
            raise OutdatedLineageError(f"The block {block.name}")
        return self.store.get_block_directory(block.fingerprint) / name

    def read_table_metadata(self, block: Block) -> TableMetadata:
        """Return the table metadata of `block`, from its arguments or else from its metadata file."""
        if metadata := TableMetadataArguments.from_plan(block).table_metadata:
            return metadata
        return TableMetadata.model_validate_json(self.get_file_path(block, TABLE_METADATA_FILE).read_bytes())

    def read_table(
        self, blocks: Iterable[Block], table: str, *predicates: pl.Expr, columns: Sequence[str] = ("*",)
    ) -> pl.DataFrame:
        """Return `columns` of the rows of `table` in `blocks` that match all `predicates`."""
        return read_parquet_rows(self.store.get_table_paths(blocks, table), *predicates, columns=columns)


def read_parquet_rows(paths: Iterable[Path], *predicates: pl.Expr, columns: Sequence[str] = ("*",)) -> pl.DataFrame:
    """Return `columns` of the rows in `paths` that match all `predicates`.

    The frame has no columns if `paths` is empty. Raise `DataError` if a file is missing or corrupt.
    """
    scans = [pl.scan_parquet(path, glob=False).filter(*predicates or [True]).select(columns) for path in paths]
    try:
        return pl.concat(scans, how="diagonal").collect() if scans else pl.DataFrame()
    except (pl.exceptions.ComputeError, FileNotFoundError) as error:
        raise DataError(f"A stored file cannot be read: {error}\n`purgeline verify` names it, and the fix.") from error


def filter_overlapping_blocks(blocks: Iterable[Block], symbol: str, first: int, last: int) -> list[Block]:
    """Return the `blocks` that may have a row of `symbol` from time `first` to time `last`, inclusive."""
    return [
        block
        for block in blocks
        if symbol in block.symbols and block.first is not None and block.first <= last and first <= (block.last or 0)
    ]
