"""Garbage collection (`purgeline gc`). It deletes files only under `.purgeline/`."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

from purgeline.maintenance.gc_roots import find_referenced_blocks, find_referenced_run_ids, get_claimed_fingerprints
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.store.disk_space import DiskFullError, format_bytes, translate_disk_full_errors
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import format_duration
from purgeline.workspace.graph import WorkspaceGraph
from purgeline.workspace.retention_settings import RetentionSettings

# A newer temporary file may belong to a process that has not claimed it, so it is retained for any grace period.
_MIN_TEMPORARY_FILE_AGE = timedelta(hours=1)


@dataclass(frozen=True)
class GarbageCollectionResult:
    """What was deleted, or would be in a dry run.

    `removed` counts entries by category. `freed` is in bytes, as is `waiting`, the size of the unreferenced blocks that
    are within their grace period.
    """

    dry_run: bool
    removed: dict[str, int]
    freed: int
    waiting: int
    grace: str
    history: list[str] = field(default_factory=list)

    def format_summary(self) -> list[str]:
        counts = ", ".join(f"{category} ({count:,})" for category, count in self.removed.items())
        summary = f"{'Would remove' if self.dry_run else 'Removed'} {counts}."
        lines = [summary if counts else "The store holds nothing to remove.", *self.history]
        if self.freed:
            lines.append(f"That {'would free' if self.dry_run else 'freed'} {format_bytes(self.freed)}.")
        if self.waiting:
            lines.append(
                f"{format_bytes(self.waiting)} of blocks were in use within the last {self.grace}, and stay for any "
                "reader. `purgeline gc --grace 0m` removes them now."
            )
        return lines


def collect_store_garbage(
    graph: WorkspaceGraph, dry_run: bool = False, grace: str | timedelta | None = None
) -> GarbageCollectionResult:
    """Delete unreferenced blocks, temporary files and old run history. `grace` overrides `retention.grace`."""
    retention = graph.config.retention
    if grace is not None:
        retention = validate_settings(RetentionSettings, dict(retention, grace=grace))
    store = graph.context.store
    removed = Counter[str]()
    freed = 0
    trash_directory = store.scratch_directory / uuid4().hex
    asset_groups = [*graph.datasets, *graph.studies]
    if not store.root.exists():
        return GarbageCollectionResult(dry_run, {}, 0, 0, format_duration(retention.grace))
    with nullcontext() if dry_run else store.acquire_lock():
        # Datasets and studies that were removed from the configuration no longer publish tables.
        orphaned_directories = [
            path
            for path in store.root.glob("manifests/*")
            if path.name not in asset_groups and _get_idle_time(path) >= retention.grace
        ]
        manifests = [
            manifest
            for manifest in store.iter_manifests()
            if store.root / "manifests" / manifest.key.partition("/")[0] not in orphaned_directories
        ]
        referenced = find_referenced_blocks(store, manifests, get_claimed_fingerprints(store, retention.unfinished))
        unreferenced = [path for path in store.root.glob("blocks/*/*") if path.name not in referenced]
        recent = {path for path in unreferenced if _get_age(path) < retention.grace}
        deferred_bytes = sum(map(_get_size_bytes, recent))
        garbage = [("former datasets and studies", path) for path in orphaned_directories]
        garbage += [("blocks", path) for path in unreferenced if path not in recent]
        for category, path in [*garbage, *_find_stale_files(store, retention, referenced, asset_groups)]:
            removed[category] += 1
            freed += _get_size_bytes(path)
            if not dry_run:
                _move_to_trash(path, trash_directory)
    shutil.rmtree(trash_directory, ignore_errors=True)
    history, history_bytes = _prune_run_history(graph, retention.history, dry_run)
    freed += history_bytes
    return GarbageCollectionResult(
        dry_run, dict(removed), freed, deferred_bytes, format_duration(retention.grace), history
    )


def _prune_run_history(graph: WorkspaceGraph, older_than: timedelta, dry_run: bool) -> tuple[list[str], int]:
    """Return the summary lines and the bytes freed. SQLite needs free space even to read, so a full disk skips it."""
    if not any(graph.context.store.root.glob("dagster*")):
        return [], 0
    from purgeline.maintenance.history_retention import prune_history

    try:
        with translate_disk_full_errors(graph.root):
            pruned = prune_history(graph, older_than, find_referenced_run_ids(graph.root), dry_run)
    except DiskFullError:
        message = (
            "The run history was not pruned, because the disk is too full to open its databases. "
            "Free a few MB, then run `purgeline gc` again."
        )
        return [message], 0
    return pruned.format_summary(), pruned.freed


def _find_stale_files(
    store: BlockStore, retention: RetentionSettings, referenced: set[str], asset_groups: list[str]
) -> Iterator[tuple[str, Path]]:
    """Yield (category, path) for all garbage other than blocks.

    Scratch directories, checkpoint directories and locks are named after their block's fingerprint.
    """
    root = store.root
    for path in (*root.glob("scratch/*"), *root.glob("workbench/*"), *root.glob("locks/*")):
        fingerprint = path.name.partition(".")[0]
        is_built = store.has_block(fingerprint)
        min_age = retention.grace if is_built else max(retention.grace, _MIN_TEMPORARY_FILE_AGE)
        if (is_built or fingerprint not in referenced) and _get_idle_time(path) >= min_age:
            yield "leftovers of builds", path
    expiry_rules = {
        "plans": (["plans/*", "claims/*/*"], retention.unfinished),
        "cached digests and pictures": (["digests/*", "pictures/*"], retention.history),
        "logs": (["logs/*.log"], retention.history),
        "leftovers of builds": (["manifests/**/.*", "reports/.*"], _MIN_TEMPORARY_FILE_AGE),
    }
    for category, (patterns, age) in expiry_rules.items():
        yield from ((category, path) for pattern in patterns for path in root.glob(pattern) if _get_age(path) >= age)
    for path in root.glob("forced/*"):
        if (
            store.resolve_fingerprint(path.name) not in referenced
            and path.name not in referenced
            and _get_age(path) >= retention.unfinished
        ):
            yield "plans", path
    for path in (*root.glob("fits/*"), *root.glob("reports/[!.]*")):
        if path.name.partition(".")[0] not in asset_groups and _get_idle_time(path) >= retention.grace:
            yield "former studies' reports and fit folders", path


def _move_to_trash(path: Path, trash_directory: Path) -> None:
    """Move `path` into `trash_directory`.

    A rename is atomic and fast, so it leaves no partial block and delays no run.
    """
    with suppress(FileNotFoundError):
        try:
            trash_directory.mkdir(parents=True, exist_ok=True)
            path.rename(trash_directory / uuid4().hex)
        except OSError:
            # On a full disk, even creating the trash directory fails.
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _get_age(path: Path) -> timedelta:
    try:
        return timedelta(seconds=max(0.0, time.time() - path.stat().st_mtime))
    except FileNotFoundError:
        return timedelta(0)


def _get_idle_time(path: Path) -> timedelta:
    """Return the time since `path`, or anything under it, was last modified."""
    return min(map(_get_age, [path, *path.rglob("*")]))


def _get_size_bytes(path: Path) -> int:
    size = 0
    for entry in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            size += entry.stat().st_size if entry.is_file() else 0
    return size
