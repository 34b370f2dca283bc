"""Runs started from the CLI or the Python API. If every asset is up to date, no Dagster run is launched."""

import logging
from collections.abc import Sequence

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import Context, Step
from purgeline.orchestration.run_result import RunResult
from purgeline.planning.forced_rebuild import RebuildDates, force_rebuild
from purgeline.warehouse.lock import keep_pins_in_memory
from purgeline.warehouse.store.disk_space import translate_disk_full_errors
from purgeline.workspace.graph import WorkspaceGraph

_logger = logging.getLogger("purgeline")


def run_steps(graph: WorkspaceGraph, steps: Sequence[Step], rebuild: RebuildDates | None = None) -> RunResult:
    """Bring `steps` up to date. The blocks between the two dates of `rebuild` are rebuilt unconditionally."""
    with translate_disk_full_errors(graph.root):
        if rebuild:
            force_rebuild(graph.context.store, steps, *rebuild)
        if not are_steps_current(graph, steps):
            from purgeline.orchestration.launcher import materialize_steps

            return materialize_steps(graph, steps)
        context = graph.context
        for step in steps:
            manifest = context.get_current_manifest(step)
            # A copy outside the store may have been deleted, or the process killed before writing it.
            step.on_published(context, manifest)
            for check_result in manifest.verdicts.values():
                if not check_result.passed:
                    _logger.warning("%s: %s", step.key, check_result.message)
    return RunResult([], [step.key for step in steps])


def are_steps_current(graph: WorkspaceGraph, steps: Sequence[Step]) -> bool:
    """Return whether running `steps` would republish every manifest unchanged and add no trial or pin."""
    context = graph.context
    asset_keys = {step.key for step in graph.steps}
    asset_groups = {step.key.partition("/")[0] for step in steps}
    if any(
        key not in asset_keys and key.partition("/")[0] in asset_groups for key in context.store.list_published_keys()
    ):
        return False
    if any(step.requires_download or context.store.read_failure_reason(step.key) for step in steps):
        return False
    try:
        lifecycle.require_current(context, steps)
        with keep_pins_in_memory() as unsaved_locks:
            return all(
                lifecycle.are_trials_recorded(context, step) and _matches_plan(context, step) and not unsaved_locks
                for step in steps
            )
    except Exception:
        # The run will hit the same error, and record and report it.
        return False


def _matches_plan(context: Context, step: Step) -> bool:
    previous = context.get_current_manifest(step)
    planned = lifecycle.plan_blocks(context, step)
    if not all(context.store.has_block(plan.fingerprint) for plan in planned.plans):
        return False
    manifest, new_blocks = lifecycle.assemble_manifest(context, step, planned)
    has_all_check_results = all(check.name in previous.verdicts for check in step.get_checks())
    return (
        has_all_check_results
        and not new_blocks
        and manifest.is_equivalent_to(previous)
        and manifest.blocks == previous.blocks
    )
