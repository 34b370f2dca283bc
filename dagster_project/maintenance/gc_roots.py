"""The blocks and run ids that are still referenced, which garbage collection must retain."""

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.integrity import read_block_record
from purgeline.warehouse.store.records import BlockPlan, Manifest
from purgeline.warehouse.store.store import BlockStore


def get_claimed_fingerprints(store: BlockStore, lifetime: timedelta) -> set[str]:
    """Return the blocks that running or resumable jobs have claimed within `lifetime`."""
    fingerprints: set[str] = set()
    for path in store.root.glob("claims/*/[0-9]*"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < lifetime.total_seconds():
                fingerprints.update(path.read_text(encoding="utf-8").split())
    return fingerprints


def find_referenced_blocks(store: BlockStore, manifests: Iterable[Manifest], claims: Iterable[str]) -> set[str]:
    """Return the fingerprints of the blocks in `manifests` and `claims`, and of all their ancestors.

    Every holdout block is included too, with the model blocks that it scored.
    """
    current = {block.fingerprint: block for manifest in manifests for block in manifest.blocks}
    referenced = set[str]()
    pending = [*current, *claims]
    while pending:
        if (fingerprint := pending.pop()) not in referenced:
            referenced.add(fingerprint)
            if block := current.get(fingerprint) or read_block_record(store.get_block_directory(fingerprint)):
                pending += _list_input_fingerprints(block)
    for directory in store.root.glob("blocks/*/*"):
        if directory.name not in current and (block := read_block_record(directory)) and block.key.endswith("/holdout"):
            referenced.update([directory.name, *_list_input_fingerprints(block, "/models/")])
    return referenced


def _list_input_fingerprints(block: BlockPlan, key_substring: str = "") -> list[str]:
    return [
        fingerprint
        for key, fingerprints in block.inputs.items()
        if key_substring in key
        for fingerprint in fingerprints
    ]


def find_referenced_run_ids(workspace: Path) -> set[str]:
    """Return the Dagster and MLflow run ids in the lineage of current rows, served fits and issued forecasts."""
    ids: set[str | None] = set()
    for manifest in BlockStore(workspace).iter_manifests():
        ids.update([manifest.dagster_run_id, manifest.mlflow_run_id])
        ids.update(run_id for block in manifest.blocks for run_id in (block.dagster_run_id, block.mlflow_run_id))
    for directory in (workspace / "records" / "forecasts").glob("*/"):
        archive = ServingArchive(workspace, directory.name)
        ids.update(
            archive.read_batch(batch_directory).dagster_run_id for batch_directory in archive.list_batch_directories()
        )
        for version in archive.read_promotions().versions.values():
            ids.update([version.dagster_run_id, version.mlflow_run_id])
    return set(filter(None, ids))
