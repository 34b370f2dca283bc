"""The stored metadata records of the block store: block plans, blocks, check results and manifests."""

import time
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from pydantic import BaseModel, ConfigDict, JsonValue

from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.timestamps import get_month_index


def _is_later_event(reference_ns: int, event_ns: int) -> bool:
    """Return whether `event_ns` is after `reference_ns`. A future `event_ns` means that the clock was set back."""
    return reference_ns < event_ns <= time.time_ns()


class FrozenRecord(BaseModel):
    """The base class of immutable stored records."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class SourceFileRecord(FrozenRecord):
    """A source file of the user's, identified by its workspace-relative path and its SHA-256."""

    file: str
    sha256: str


class BlockPlan(FrozenRecord):
    """The specification of a block to build: its name within the table, its fingerprint and its lineage.

    `start` and `end` bound the open times of the bars that its rows belong to. `inputs` (asset key to block
    fingerprints) and `sources` are lineage, and affect neither the fingerprint nor the content digest. Read
    `arguments` through the step's `BlockArguments` record.
    """

    name: str
    fingerprint: str
    symbols: tuple[str, ...] = ()
    start: int = 0
    end: int = 0
    arguments: dict[str, JsonValue] = {}
    inputs: dict[str, tuple[str, ...]] = {}
    sources: tuple[SourceFileRecord, ...] = ()


class AssetPlan(FrozenRecord):
    """The block plans of one asset, and the parent versions that they were planned from.

    `at` is the planning time, in nanoseconds since the epoch.
    """

    plans: tuple[BlockPlan, ...]
    upstream: dict[str, str]
    at: int = 0


class Block(BlockPlan):
    """A built block. `parts` holds digests of subsets of its rows, for children that read only a subset."""

    key: str = ""
    content: str
    files: dict[str, str]
    sizes: dict[str, int] = {}
    rows: int = 0
    first: int | None = None
    last: int | None = None
    parts: dict[str, str] = {}
    counts: dict[str, int] = {}
    notes: dict[str, JsonValue] = {}
    dagster_run_id: str
    mlflow_run_id: str | None = None

    @property
    def build_outputs(self) -> object:
        """The fields that the build determined, excluding lineage."""
        return self.content, self.files, self.rows, self.first, self.last, self.parts, self.counts, self.notes

    def get_month_digests(self, start: int, end: int) -> list[str]:
        """Return the digests of the months that overlap [`start`, `end`), if `parts` is keyed by month."""
        overlapping_months = range(get_month_index(start), get_month_index(end - 1) + 1)
        return [part for month, part in self.parts.items() if int(month) in overlapping_months]


class CheckResult(FrozenRecord):
    """The result of one asset check."""

    passed: bool
    message: str


class Manifest(FrozenRecord):
    """The current version of an asset: its blocks, its upstream versions and its check results.

    `definition` is derived from `settings` and `code` (a digest per source file). `defined_at` is when the publishing
    run read those, and `planned_at` is when it read its inputs, both in nanoseconds since the epoch.
    """

    key: str
    definition: str
    settings: dict[str, JsonValue] = {}
    code: dict[str, str] = {}
    upstream: dict[str, str]
    blocks: tuple[Block, ...]
    verdicts: dict[str, CheckResult] = {}
    notes: dict[str, JsonValue] = {}
    defined_at: int = 0
    planned_at: int = 0
    dagster_run_id: str
    mlflow_run_id: str | None = None

    def is_equivalent_to(self, other: Manifest) -> bool:
        """Return whether `other` has the same version, definition and notes."""
        return (self.version, self.definition, self.notes) == (other.version, other.definition, other.notes)

    def is_defined_after(self, timestamp_ns: int) -> bool:
        """Return whether the settings and code were read after `timestamp_ns`."""
        return _is_later_event(timestamp_ns, self.defined_at)

    def is_newer_than(self, other: Manifest) -> bool:
        """Return whether the definition is newer than that of `other` or, if they match, was planned later."""
        if self.definition != other.definition:
            return self.is_defined_after(other.defined_at)
        return _is_later_event(other.planned_at, self.planned_at)

    @property
    def fingerprints(self) -> set[str]:
        return {block.fingerprint for block in self.blocks}

    @cached_property
    def version(self) -> str:
        return compute_digest([(block.name, block.content) for block in self.blocks])

    @cached_property
    def _block_indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, block in enumerate(self.blocks):
            for symbol in block.symbols:
                indices.setdefault(symbol, []).append(index)
        return indices

    @property
    def symbols(self) -> list[str]:
        return sorted(self._block_indices)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @property
    def span(self) -> tuple[int, int] | None:
        """The timestamps of the first and last row, or None if no block records any."""
        timestamps = [
            timestamp for block in self.blocks for timestamp in (block.first, block.last) if timestamp is not None
        ]
        return (min(timestamps), max(timestamps)) if timestamps else None

    @property
    def counts(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for block in self.blocks:
            total.update(block.counts)
        return dict(total)

    def find_overlapping_blocks(self, symbols: Iterable[str], start: int, end: int) -> list[Block]:
        """Return the blocks that hold any of `symbols` and overlap [`start`, `end`), in table order."""
        indices = sorted({index for symbol in symbols for index in self._block_indices.get(symbol, ())})
        return [block for index in indices if (block := self.blocks[index]).start < end and start < block.end]
