"""Builds one block in a scratch directory, which is renamed to the block's fingerprint when complete."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import polars as pl

from purgeline.assets.engine.step import Context, Step
from purgeline.warehouse.store.atomic import acquire_file_lock
from purgeline.warehouse.store.disk_space import translate_disk_full_errors
from purgeline.warehouse.store.hashing import compute_digest, compute_file_digest, compute_frame_digest
from purgeline.warehouse.store.integrity import BLOCK_RECORD_FILENAME, compute_directory_digests
from purgeline.warehouse.store.records import Block, BlockPlan


def build_block(context: Context, step: Step, plan: BlockPlan) -> BlockPlan:
    """Build the block for `plan` unless it exists, and return `plan`.

    If `step` uses all cores, a file lock serializes runs that need the same block, because they would share its
    checkpoint directory.
    """
    store = context.store
    store.touch_blocks([plan.fingerprint])
    if store.has_block(plan.fingerprint):
        return plan
    with (
        translate_disk_full_errors(context.root),
        acquire_file_lock(store.root / "locks" / plan.fingerprint) if step.uses_all_cores else nullcontext(),
    ):
        if not store.has_block(plan.fingerprint):
            with store.create_block(plan.fingerprint) as block_directory:
                _write_block(context, step, plan, block_directory)
        shutil.rmtree(store.get_checkpoint_directory(plan.fingerprint), ignore_errors=True)
    return plan


def _write_block(context: Context, step: Step, plan: BlockPlan, block_directory: Path) -> None:
    result = step.build(context, plan, block_directory)
    file_digests = compute_directory_digests(block_directory)
    content_digests = {name: file_hash for name, file_hash in file_digests.items() if not name.startswith("log/")}
    for name, rows in result.tables.items():
        path = block_directory / f"{name}.parquet"
        # Floats compress poorly, and small row groups let an adjacent block read only the boundary rows that it needs.
        rows.write_parquet(path, compression="uncompressed", row_group_size=2**15)
        file_digests[path.name] = compute_file_digest(path)
        content_digests[path.name] = compute_frame_digest(rows)
    main_table = result.tables.get(step.table, pl.DataFrame())
    timestamps = (
        main_table[step.time_column_name].to_physical()
        if step.time_column_name and main_table.height
        else pl.Series(dtype=pl.Int64)
    )
    record = dict(plan) | {
        "key": step.key,
        "content": compute_digest(content_digests, result.notes),
        "dagster_run_id": context.run_id,
    }
    record |= {"files": file_digests, "sizes": {name: (block_directory / name).stat().st_size for name in file_digests}}
    record |= {"rows": main_table.height, "first": timestamps.min(), "last": timestamps.max()}
    record |= {"parts": result.parts, "counts": result.counts, "notes": result.notes}
    (block_directory / BLOCK_RECORD_FILENAME).write_text(
        Block.model_validate(record).model_dump_json(), encoding="utf-8"
    )
