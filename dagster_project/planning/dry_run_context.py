"""The dry run context, in which blocks are built and versions assumed without modifying the store."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from uuid import uuid4

from purgeline.assets.engine.block_builder import build_block
from purgeline.assets.engine.preview_context import PreviewContext
from purgeline.assets.engine.step import Step
from purgeline.warehouse.lock import keep_pins_in_memory
from purgeline.warehouse.store.records import BlockPlan
from purgeline.warehouse.store.store import BlockStore
from purgeline.workspace.graph import WorkspaceGraph


class _OverlayStore(BlockStore):
    """A store that keeps the blocks in `scratch_fingerprints` in a private directory, and cache entries in memory."""

    def __init__(self, workspace: Path) -> None:
        super().__init__(workspace)
        self.scratch_directory /= uuid4().hex
        self.scratch_fingerprints: set[str] = set()
        self._cache_entries: dict[str, bytes] = {}

    def _read_cache_entry(self, name: str) -> bytes | None:
        return self._cache_entries.get(name) or super()._read_cache_entry(name)

    def _write_cache_entry(self, name: str, content: str) -> None:
        self._cache_entries[name] = content.encode()

    def get_block_directory(self, fingerprint: str) -> Path:
        return (
            self.scratch_directory / fingerprint
            if fingerprint in self.scratch_fingerprints
            else super().get_block_directory(fingerprint)
        )


@dataclass(frozen=True)
class DryRunContext(PreviewContext):
    """A context whose new blocks are written to a scratch directory."""

    @cached_property
    def store(self) -> _OverlayStore:
        return _OverlayStore(self.root)

    def build_scratch_blocks(self, step: Step, plans: Iterable[BlockPlan]) -> None:
        """Build the blocks of `plans` in the scratch directory."""
        for plan in plans:
            self.store.scratch_fingerprints.add(plan.fingerprint)
            build_block(self, step, plan)


@contextmanager
def open_dry_run_context(graph: WorkspaceGraph) -> Iterator[DryRunContext]:
    """Yield a context that keeps new pins in memory, and delete its scratch directory on exit."""
    context = DryRunContext(graph.root, "", graph.context.hub, graph.context.device)
    try:
        with keep_pins_in_memory():
            yield context
    finally:
        shutil.rmtree(context.store.scratch_directory, ignore_errors=True)
