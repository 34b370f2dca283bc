"""Sharding of an asset's missing blocks across build ops."""

from collections.abc import Sequence

from purgeline.warehouse.store.records import BlockPlan

_MAX_LOCAL_SHARDS = 4
_MAX_DISTRIBUTED_SHARDS = 32
_LIGHT_BLOCKS_PER_SHARD = 200


def split_into_shards(
    plans: Sequence[BlockPlan], uses_all_cores: bool, is_distributed: bool
) -> list[tuple[BlockPlan, ...]]:
    """Split `plans` into contiguous shards of nearly equal size.

    Up to a cap, there is one shard per block if `uses_all_cores`, and at least one per symbol group if
    `is_distributed`.
    """
    shard_count = len(plans) if uses_all_cores else -(-len(plans) // _LIGHT_BLOCKS_PER_SHARD)
    if is_distributed:
        shard_count = max(shard_count, len({plan.symbols for plan in plans}))
    shard_count = min(shard_count, _MAX_DISTRIBUTED_SHARDS if is_distributed else _MAX_LOCAL_SHARDS)
    return [
        tuple(plans[index * len(plans) // shard_count : (index + 1) * len(plans) // shard_count])
        for index in range(shard_count)
    ]
