"""The input lineage of a study's blocks: their dataset snapshot, column metadata and pinned arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from purgeline.warehouse.as_of.table import select_as_of_table_names
from purgeline.warehouse.lineage.dataset_snapshot import DatasetSnapshot, StoredDatasetSnapshot
from purgeline.warehouse.lineage.step_records import MarketArguments, PinnedArguments
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.lineage.table_metadata import TableMetadata
from purgeline.warehouse.store.records import Block


@dataclass(frozen=True)
class InputLineage:
    """The inputs that a set of blocks was computed from.

    `table_metadata` and `pinned_arguments` are keyed by table name. `market_symbols` are the symbols that cross-asset
    features read, with the leader first.
    """

    snapshot: DatasetSnapshot
    table_metadata: Mapping[str, TableMetadata]
    pinned_arguments: Mapping[str, dict[str, JsonValue]]
    market_symbols: tuple[str, ...]


def read_input_lineage(
    store_reader: StoreReader, study: str, blocks_by_table: Mapping[str, Sequence[Block]]
) -> InputLineage:
    """Return the input lineage of `blocks_by_table`, which are blocks of `study` keyed by table name."""
    last_blocks = {table: blocks[-1] for table, blocks in blocks_by_table.items() if blocks}
    table_metadata = {table: store_reader.read_table_metadata(block) for table, block in last_blocks.items()}
    blocks = [block for table_blocks in blocks_by_table.values() for block in table_blocks]
    market_blocks = store_reader.get_input_blocks(blocks, f"{study}/market")
    bars_key = next(iter(table_metadata.values())).bars
    dataset_name = bars_key.partition("/")[0]
    leaders = [MarketArguments.from_plan(block).leader for block in market_blocks]
    as_of_table_names = select_as_of_table_names(
        name for metadata in table_metadata.values() for column in metadata.columns for name in column.reads
    )
    return InputLineage(
        StoredDatasetSnapshot(
            store_reader,
            dataset_name,
            store_reader.get_input_blocks([*market_blocks, *blocks], bars_key),
            {name: store_reader.get_input_blocks(blocks, f"{dataset_name}/{name}") for name in as_of_table_names},
        ),
        table_metadata,
        {table: get_pinned_arguments(block) for table, block in last_blocks.items()},
        tuple(dict.fromkeys([*leaders, *sorted(symbol for block in market_blocks for symbol in block.symbols)])),
    )


def get_pinned_arguments(block: Block) -> dict[str, JsonValue]:
    """Return the arguments of `block` that the lock file pins."""
    return PinnedArguments.from_plan(block).to_dict()
