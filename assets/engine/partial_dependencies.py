"""Content digests of a table up to a cutoff time, so that appending later rows triggers no rebuild."""

from collections.abc import Mapping, Sequence

import polars as pl

from purgeline.assets.engine.step import Context, Step
from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.threads import map_in_threads
from purgeline.warehouse.timestamps import NEVER


def get_content_digests_until(context: Context, blocks: Mapping[Step, Sequence[Block]], end: int) -> list[list[str]]:
    """Return the content digests of `blocks`, restricted to the rows at or before `end`, in microseconds.

    Only a block that extends past `end` is read, and its digest is cached.
    """
    return [_get_step_digests_until(context.store, step, step_blocks, end) for step, step_blocks in blocks.items()]


def _get_step_digests_until(store: BlockStore, step: Step, blocks: Sequence[Block], end: int) -> list[str]:
    if not (time_column := step.time_column_name):
        return [block.content for block in blocks]
    started_blocks = [block for block in blocks if block.first is not None and block.first <= end]
    cache_keys = {
        index: compute_digest("until", block.content, end)
        for index, block in enumerate(started_blocks)
        if end < block.end
    }

    def digest_file(block: Block, name: str) -> str | None:
        if not name.endswith(".parquet"):
            return None if step.pointer_columns else block.files[name]
        rows = pl.scan_parquet(store.get_block_directory(block.fingerprint) / name, glob=False).drop(
            step.pointer_columns
        )
        return compute_frame_digest(
            (
                rows.filter(is_in_time_range(time_column, -NEVER, end + 1))
                if time_column in rows.collect_schema()
                else rows
            ).collect()
        )

    def digest_truncated_block(index: int) -> tuple[int, str]:
        return index, store.get_or_compute_digest(
            cache_keys[index],
            lambda: compute_digest([digest_file(started_blocks[index], name) for name in started_blocks[index].files]),
        )

    digests = {
        index: cached_digest
        for index, cache_key in cache_keys.items()
        if (cached_digest := store.read_cached_digest(cache_key))
    }
    digests |= dict(map_in_threads(digest_truncated_block, cache_keys.keys() - digests.keys()))
    return [digests.get(index, block.content) for index, block in enumerate(started_blocks)]
