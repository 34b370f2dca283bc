"""Selecting the declared corporate actions that the bars must apply, from the stored source rows."""

from collections.abc import Sequence

import polars as pl
from pydantic import TypeAdapter

from purgeline.assets.engine.step import Context
from purgeline.warehouse.ingest.files import matches_any_pattern
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.ingest.step_records import FileNotes
from purgeline.warehouse.prices.actions import CorporateAction
from purgeline.warehouse.prices.declared_actions import compute_sessions, select_pending_actions
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.file_names import SOURCE_ROWS_TABLE
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.threads import map_in_threads

_ACTION_LIST = TypeAdapter(list[CorporateAction])


def find_pending_actions(
    context: Context, dataset: Dataset, file_blocks: Sequence[Block], actions: Sequence[CorporateAction]
) -> list[CorporateAction]:
    """Return those of `actions` that the prices in `file_blocks` do not include yet. The result is cached."""
    symbols = {action.symbol for action in actions}
    blocks = [
        block
        for block in file_blocks
        if any(symbols & segment.symbols.keys() for segment in FileNotes.from_block(block).segments)
    ]
    if not blocks:
        return []
    is_in_bar_files = any(matches_any_pattern(block.name, dataset.actions) for block in blocks)

    def read_sessions(block: Block) -> pl.DataFrame:
        scan = context.scan_table([block], SOURCE_ROWS_TABLE).filter(pl.col("symbol").is_in(symbols))
        rows = scan.select("symbol", "ts", "open", "close", "^adj_factor$").collect()
        return compute_sessions(rows, dataset.trading_calendar, FileNotes.from_block(block).interval)

    def select_actions() -> str:
        sessions = pl.concat(map_in_threads(read_sessions, blocks))
        pending = select_pending_actions(actions, sessions, dataset.adjusted, is_in_bar_files)
        return _ACTION_LIST.dump_json(pending).decode()

    cache_key = compute_digest(
        compute_code_version(find_pending_actions),
        [block.fingerprint for block in blocks],
        [actions, dataset.adjusted, is_in_bar_files],
    )
    return _ACTION_LIST.validate_json(context.store.get_or_compute_digest(cache_key, select_actions))
