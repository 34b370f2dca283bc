"""The `Step` base class and its supporting types: run context, build result, asset check and summary."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from time import time_ns
from typing import ClassVar

import polars as pl
from pydantic import JsonValue

from purgeline.ml.backbones.hub import BackboneHub
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.ledger.entries import TrialEntry
from purgeline.warehouse.report.figures.style import FigureSpec
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest, SourceFileRecord
from purgeline.warehouse.store.step_records import FailureNotes
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.threads import map_in_threads

_BATCH_ROWS = 1_000_000
_BATCH_BYTES = 48_000_000


@dataclass(frozen=True)
class Context:
    """The environment in which steps execute during one run: workspace root, run ID, model hub and device."""

    root: Path
    run_id: str
    hub: BackboneHub
    device: str = "auto"

    @cached_property
    def store(self) -> BlockStore:
        return BlockStore(self.root)

    def get_current_manifest(self, step: Step) -> Manifest:
        """Return the published manifest of `step`, or an empty one if `step` is optional and failed.

        Use it for planning only: a build reads just the blocks that its plan lists.
        """
        if step.is_optional and (reason := self.store.read_failure_reason(step.key)):
            notes = FailureNotes(failed=reason).to_dict()
            return Manifest(
                key=step.key, definition=step.definition, upstream={}, blocks=(), notes=notes, dagster_run_id=""
            )
        manifest = self.store.read_manifest(step.key)
        assert manifest, f"{step.key} has no manifest: the step that reads it must list it as a parent"
        return manifest

    def get_input_blocks(self, plan: BlockPlan, step: Step) -> list[Block]:
        """Return the blocks of the parent `step` that `plan` lists."""
        return [self.store.read_block(fingerprint) for fingerprint in plan.inputs.get(step.key, ())]

    def get_inputs_by_parent(self, plan: BlockPlan, step: Step) -> dict[Step, list[Block]]:
        """Return the blocks that `plan` lists for each parent of `step`."""
        return {parent: self.get_input_blocks(plan, parent) for parent in step.parents}

    def scan_table(self, blocks: Iterable[Block], table: str) -> pl.LazyFrame:
        return pl.scan_parquet(self.store.get_table_paths(blocks, table), glob=False)

    def scan_input(self, plan: BlockPlan, step: Step) -> pl.LazyFrame:
        """Scan the main table of the parent `step`, restricted to the blocks that `plan` lists."""
        return self.scan_table(self.get_input_blocks(plan, step), step.table)


@dataclass(frozen=True)
class BuildResult:
    """The result of building one block.

    Each of `tables` is queryable as `<dataset or study>.<name>`. `counts` are summed over blocks.
    """

    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    notes: Mapping[str, JsonValue] = field(default_factory=dict)
    parts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class UnpublishedVersion:
    """An asset version that awaits its checks. `unchecked_blocks` are those that have not passed them before."""

    context: Context
    manifest: Manifest
    unchecked_blocks: Sequence[Block]

    def iter_batches(self, table: str) -> Iterator[pl.DataFrame]:
        """Yield the unchecked rows of `table` in large frames, because the cost of a check is mostly per call."""
        return map_in_threads(_read_parquet_files, self._iter_file_batches(table))

    def _iter_file_batches(self, table: str) -> Iterator[list[Path]]:
        pending: list[Path] = []
        row_count = byte_count = 0
        for block in self.unchecked_blocks:
            pending += self.context.store.get_table_paths([block], table)
            row_count += block.rows
            byte_count += block.sizes.get(f"{table}.parquet", 0)
            if pending and (
                row_count >= _BATCH_ROWS or byte_count >= _BATCH_BYTES or block is self.unchecked_blocks[-1]
            ):
                yield pending
                pending = []
                row_count = 0
                byte_count = 0


def _read_parquet_files(files: Sequence[Path]) -> pl.DataFrame:
    return pl.concat([pl.scan_parquet(path, glob=False) for path in files], how="diagonal").collect()


@dataclass(frozen=True)
class AssetCheck:
    """A check that runs before publishing, shown as a Dagster asset check. Unless `blocking`, a failure only warns."""

    name: str
    description: str
    check: Callable[[UnpublishedVersion], CheckResult]
    blocking: bool = True


def make_contract_check(
    table: str, contract: Callable[[pl.DataFrame], TableContract], name: str = "contract"
) -> AssetCheck:
    """Return a check that validates each batch of `table` against the contract that `contract` returns for it."""

    def check(version: UnpublishedVersion) -> CheckResult:
        result = CheckResult(passed=True, message="No row changed.")
        for rows in version.iter_batches(table):
            if not (result := contract(rows).check_rows(rows)).passed:
                break
        return result

    return AssetCheck(name, f"The Pandera contract of the {table} table.", check)


@dataclass(frozen=True)
class StepSummary:
    """What Dagster and MLflow show for an asset version, in addition to its size.

    `curves` maps a name to (step, value) pairs. `figures` are rendered once per version. They, and any PNG in
    `artifacts`, also appear in Dagster.
    """

    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Sequence[tuple[int, float]]] = field(default_factory=dict)
    artifacts: Sequence[Path] = ()
    figures: Sequence[Callable[[], FigureSpec]] = ()
    paths: Mapping[str, Path] = field(default_factory=dict)
    tables: Mapping[str, pl.DataFrame] = field(default_factory=dict)


class Step(ABC):
    """The definition of one asset: how to plan its blocks, build one block, and check the result.

    `settings` holds everything in the workspace file that the step depends on, and `code` everything that it runs other
    than its module's imports. `table` names its main table, and `time_column_name` that table's time column.
    """

    table: str
    time_column_name: ClassVar[str | None] = "origin"
    kinds: ClassVar[tuple[str, ...]] = ("polars",)
    # Columns that only index into the block's other files, whose values the remaining columns already identify.
    pointer_columns: ClassVar[tuple[str, ...]] = ()
    # Whether building one block uses every core, so that each block gets its own shard.
    uses_all_cores = False
    # Within a run, a lower priority waits for all other ready steps, because it reads what other studies record.
    priority = 0
    # Whether downstream steps continue when this step fails.
    is_optional = False
    # For a step whose table models read: raised when its values change meaning, which retires the fits made on them.
    behavior_version: ClassVar[int] = 1

    def __init__(
        self,
        key: str,
        description: str,
        parents: Iterable[Step | None],
        settings: Mapping[str, object],
        code: Iterable[Callable[..., object]] = (),
    ) -> None:
        self.key = key
        self.description = description
        self.settings = settings
        self.parents = list(dict.fromkeys(filter(None, parents)))
        self.code_version = compute_code_version(type(self), *code)
        self.definition = compute_digest(settings, self.code_version)
        self.defined_at = time_ns()

    @property
    def requires_download(self) -> bool:
        """Whether planning the step downloads files."""
        return False

    @property
    def uses_device(self) -> bool:
        """Whether the step runs a backbone or a network, and so should be queued for a GPU worker."""
        return "pytorch" in self.kinds

    @abstractmethod
    def plan(self, context: Context) -> Iterable[BlockPlan]:
        """Return the plan of every block that the asset should have, in order, including blocks that already exist.

        A dry run calls this too, so it may write only lock file pins and cached digests.
        """

    @abstractmethod
    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        """Compute the block for `plan`. Any file written to `block_directory` becomes part of the block.

        Files under `log/`, such as timings, are stored but excluded from the content digest.
        """

    @abstractmethod
    def get_checks(self) -> list[AssetCheck]:
        """Return the checks to run before publishing, in order. The blocking ones run first. None writes a record."""

    def list_trials(self, context: Context) -> list[TrialEntry]:
        """Return the trials that the step's rows expose, which a run records in the ledger before it plans the step."""
        return []

    def record_decisions(self, context: Context) -> None:  # noqa: B027
        """Write to `records/` the decisions on a new version that has passed its blocking checks.

        The non-blocking checks run afterwards, so they can report those decisions. A dry run does not call this.
        """

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        """Return the manifest's notes, which describe `blocks` as a whole."""
        return {}

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        """Return what Dagster and MLflow show for `manifest`."""
        return StepSummary()

    def on_published(self, context: Context, manifest: Manifest) -> None:  # noqa: B027
        """Handle the publication of `manifest`, for example by writing a copy outside the store."""

    def make_plan(
        self,
        name: str,
        fingerprint_inputs: object,
        inputs: Mapping[Step, Sequence[Block]],
        *,
        symbols: Iterable[str] = (),
        span: tuple[int, int] = (0, 0),
        arguments: Mapping[str, JsonValue] | None = None,
        sources: Iterable[SourceFileRecord] = (),
        definition: str | None = None,
    ) -> BlockPlan:
        """Return the plan of the block `name`.

        `fingerprint_inputs` is the content that the block reads, and determines its fingerprint. `inputs` and `sources`
        record where that content is stored. `definition` overrides the step's definition digest, for a block that
        depends on only some of the settings.
        """
        symbols = tuple(symbols)
        return BlockPlan(
            name=name,
            fingerprint=compute_digest(definition or self.definition, name, symbols, fingerprint_inputs),
            symbols=symbols,
            start=span[0],
            end=span[1],
            arguments=dict(arguments or {}),
            inputs={step.key: tuple(block.fingerprint for block in blocks) for step, blocks in inputs.items()},
            sources=tuple(sources),
        )


def get_content_digests(*inputs: Iterable[Block]) -> list[list[str]]:
    """Return the content digest of each block, as one list for each of `inputs`."""
    return [[block.content for block in blocks] for blocks in inputs]
