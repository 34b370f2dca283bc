"""The dry run planner, which determines what a run would build and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import Step
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.fits import FitStep
from purgeline.ml.errors import ModelError
from purgeline.planning.change_reasons import (
    describe_code_changes,
    describe_file_changes,
    describe_setting_changes,
    format_name_list,
)
from purgeline.planning.dry_run_context import DryRunContext, open_dry_run_context
from purgeline.planning.forced_rebuild import RebuildDates, force_rebuild
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES
from purgeline.warehouse.store.records import BlockPlan, Manifest
from purgeline.warehouse.timestamps import NEVER
from purgeline.workspace.graph import WorkspaceGraph

# A dry run computes a study's table only if about this many of its rows, or fewer, are missing.
_MAX_PREVIEW_ROWS = 2_000_000


@dataclass(frozen=True)
class PlannedChange:
    """What a run would do to one asset: it would build `blocks` blocks out of a total of `of`.

    The action `may` means that this depends on values not yet computed; `blocks` then counts the blocks whose inputs
    may change. Both counts are None if they cannot be determined.
    """

    key: str
    action: Literal["build", "may", "fail", "reuse"]
    blocks: int | None = None
    of: int | None = None
    reasons: list[str] = field(default_factory=list)


def plan_dry_run(
    graph: WorkspaceGraph, steps: Sequence[Step], rebuild: RebuildDates | None = None
) -> list[PlannedChange]:
    """Return the change that a run would make to each of `steps`, without modifying the store."""
    with open_dry_run_context(graph) as context:
        if rebuild:
            force_rebuild(context.store, steps, *rebuild)
        return list(DryRunPlanner(graph, context, steps).changes.values())


class DryRunPlanner:
    """Plans each step from the versions that its parents would have after a run.

    The input tables of fits are built in a scratch directory. `redefined` holds the steps that change because their own
    or an ancestor's code, settings or lock entry changed.
    """

    def __init__(self, graph: WorkspaceGraph, context: DryRunContext, steps: Sequence[Step]) -> None:
        self.context = context
        self.store = context.store
        self.changes: dict[Step, PlannedChange] = {}
        self.redefined: set[Step] = set()
        self._dataset_steps = {step for dataset in graph.datasets.values() for step in dataset.all_steps}
        self._fit_ancestors = {
            *lifecycle.sort_topologically([step for step in graph.steps if isinstance(step, FitStep)])
        }
        # For each step whose next version is only partly known: the timestamp up to which it is known.
        self._known_until: dict[Step, int] = {}
        self._replaced_fingerprints: set[str] = set()
        for step in steps:
            try:
                self.changes[step] = self._determine_change(step, self.store.read_manifest(step.key))
            except (DataError, ModelError) as error:
                self._known_until[step] = -NEVER
                self.changes[step] = PlannedChange(step.key, "fail", reasons=[str(error)])

    def is_fully_known(self, step: Step) -> bool:
        """Return whether the context holds the complete version of `step` that a run would produce."""
        return step not in self._known_until

    def _determine_change(self, step: Step, previous: Manifest | None) -> PlannedChange:
        reasons = (
            [*describe_code_changes(step, previous), *describe_setting_changes(step, previous)]
            if previous
            else ["it is not built yet"]
        )
        if (previous and reasons) or self.redefined.intersection(step.parents):
            self.redefined.add(step)
        if self.store.read_failure_reason(step.key):
            reasons.append("it failed when it last ran")
        if step.requires_download:
            return self._estimate_change(step, previous, [*reasons, "it looks for new files to download"])
        if unknown_parents := [parent.key for parent in step.parents if not self._is_input_known(parent, step)]:
            return self._estimate_change(
                step, previous, [*reasons, f"it waits for {format_name_list(unknown_parents)}"]
            )
        change = self._plan_change(step, previous, reasons)
        # A dataset's settings affect downstream steps only through its rows, which are known here.
        if change.action == "reuse" or (step in self._dataset_steps and self.is_fully_known(step)):
            self.redefined.discard(step)
        return change

    def _is_input_known(self, parent: Step, step: Step) -> bool:
        """Return whether all rows of `parent` that `step` reads are known. A fit reads only its training span."""
        if self.is_fully_known(parent):
            return True
        if not isinstance(step, FitStep) or not self.is_fully_known(step.tables.splits):
            return False
        training_span = read_split_plan(self.context.get_current_manifest(step.tables.splits)).get_span(*TRAINING_ROLES)
        return training_span is not None and training_span[1] <= self._known_until[parent]

    def _estimate_change(self, step: Step, previous: Manifest | None, reasons: list[str]) -> PlannedChange:
        """Estimate the change to a `step` that cannot be planned, because its inputs are not known yet."""
        self._known_until[step] = -NEVER
        if not previous:
            return PlannedChange(step.key, "build", reasons=reasons[:1])
        invalidated = {
            block.fingerprint
            for block in previous.blocks
            if previous.definition != step.definition
            or not self.store.has_block(self.store.resolve_fingerprint(block.fingerprint))
            or any(
                self._replaced_fingerprints.intersection(input_fingerprints)
                for input_fingerprints in block.inputs.values()
            )
        }
        self._replaced_fingerprints |= invalidated
        # The code of a newly added model or feature does not affect the blocks of the others.
        is_certain = bool(
            invalidated and describe_code_changes(step, previous) and not describe_setting_changes(step, previous)
        )
        return PlannedChange(
            step.key, "build" if is_certain else "may", len(invalidated), len(previous.blocks), reasons
        )

    def _plan_change(self, step: Step, previous: Manifest | None, reasons: list[str]) -> PlannedChange:
        planned = lifecycle.plan_blocks(self.context, step)
        missing = [plan for plan in planned.plans if not self.store.has_block(plan.fingerprint)]
        change = PlannedChange(step.key, "build", len(missing), len(planned.plans), reasons)
        if previous:
            self._replaced_fingerprints |= previous.fingerprints - {plan.fingerprint for plan in planned.plans}
            change = replace(
                change, reasons=[*reasons, *self._find_causes(step, previous, planned.plans, bool(reasons))]
            )
        if missing and previous and self._is_cheap(step, previous, len(missing)):
            self.context.build_scratch_blocks(step, missing)
        elif missing:
            self._known_until[step] = (
                min(plan.start for plan in missing) if previous and step.time_column_name else -NEVER
            )
            if previous:
                stored_fingerprints = {plan.fingerprint for plan in planned.plans}.difference(
                    plan.fingerprint for plan in missing
                )
                retained_blocks = tuple(block for block in previous.blocks if block.fingerprint in stored_fingerprints)
                if len(retained_blocks) < len(stored_fingerprints):
                    self._known_until[step] = -NEVER
                self.context.unpublished[step.key] = Manifest(**dict(previous, blocks=retained_blocks))
            return change
        manifest = self.context.unpublished[step.key] = lifecycle.assemble_manifest(self.context, step, planned)[0]
        if not missing and previous and previous.version == manifest.version:
            return PlannedChange(step.key, "reuse", 0, len(planned.plans))
        return change

    def _find_causes(self, step: Step, previous: Manifest, plans: Sequence[BlockPlan], is_explained: bool) -> list[str]:
        previous_blocks = {block.name: block for block in previous.blocks}
        store = self.store
        changed_parents = [
            parent.key
            for parent in step.parents
            if self.context.get_current_manifest(parent).version != previous.upstream.get(parent.key)
        ]
        causes = describe_file_changes(previous, plans)
        if changed_parents:
            causes.append(f"new values in {format_name_list(changed_parents)}")
        forced = [
            name
            for name, block in previous_blocks.items()
            if store.resolve_fingerprint(block.fingerprint) != block.fingerprint
        ]
        if forced:
            causes.append(f"a rebuild was asked for: {format_name_list(forced)}")
        if corrupt := [name for name, block in previous_blocks.items() if not store.has_block(block.fingerprint)]:
            causes.append(f"damaged or missing: {format_name_list(corrupt)}")
        unexplained = (
            old.name not in forced and old.fingerprint != plan.fingerprint and old.inputs == plan.inputs
            for plan in plans
            if plan.inputs and (old := previous_blocks.get(plan.name))
        )
        if not is_explained and step not in self._dataset_steps and (any(unexplained) or not causes):
            causes.append("purgeline.lock, records/ or a backbone's weights changed")
            self.redefined.add(step)
        return causes

    def _is_cheap(self, step: Step, previous: Manifest, missing_count: int) -> bool:
        if step in self._dataset_steps:
            return not describe_code_changes(step, previous)
        is_small = previous.rows * missing_count <= _MAX_PREVIEW_ROWS * len(previous.blocks)
        return step in self._fit_ancestors and is_small and not step.uses_all_cores
