"""The lifecycle of a step, independent of the executor: plan, build, check and publish."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from purgeline.assets.engine.block_builder import build_block
from purgeline.assets.engine.step import AssetCheck, Context, Step, UnpublishedVersion
from purgeline.ml.memory import retain_freed_memory
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.ledger import edit_ledger, read_ledger
from purgeline.warehouse.store.code_version import get_source_digests
from purgeline.warehouse.store.disk_space import translate_disk_full_errors
from purgeline.warehouse.store.integrity import find_block_errors, mark_corrupt
from purgeline.warehouse.store.records import AssetPlan, Block, BlockPlan, CheckResult, Manifest
from purgeline.warehouse.threads import map_in_threads


class StaleInputError(DataError):
    """An upstream asset is missing, stale or failed. The rejected step is not itself marked as failed."""


def sort_topologically(steps: Sequence[Step]) -> list[Step]:
    """Return `steps` and all their ancestors, with parents before children."""
    ordered: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in ordered:
            for parent in step.parents:
                visit(parent)
            ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)


def require_current(context: Context, steps: Sequence[Step], lenient: bool = False) -> dict[str, str]:
    """Return the version of each of `steps` and their ancestors, or raise `StaleInputError` if any is out of date.

    Without this check, Dagster would run a child on whatever its parents last published. A failed optional step counts
    as empty if it is an ancestor, and with `lenient` also if it is in `steps`.
    """
    versions: dict[str, str] = {}
    for step in sort_topologically(steps):
        remedy = f"Materialize it with its upstream assets, as `purgeline run {step.key}` does."
        if reason := context.store.read_failure_reason(step.key):
            if not step.is_optional or (step in steps and not lenient):
                raise StaleInputError(
                    f"{step.key} failed when it last ran: {reason}\nFix the cause, then run it again."
                )
            versions[step.key] = context.get_current_manifest(step).version
            continue
        if not (manifest := context.store.read_manifest(step.key)):
            raise StaleInputError(f"{step.key} has not been built. {remedy}")
        upstream = {parent.key: versions[parent.key] for parent in step.parents}
        if manifest.definition != step.definition or manifest.upstream != upstream:
            raise StaleInputError(f"{step.key} is older than its settings, code or inputs. {remedy}")
        versions[step.key] = manifest.version
    return versions


def plan_blocks(context: Context, step: Step) -> AssetPlan:
    """Return the plans of all blocks of `step`, given its parents' versions in `context`."""
    planned_at = time.time_ns()
    upstream = _get_parent_versions(context, step)
    plans = tuple(
        plan
        if (address := context.store.resolve_fingerprint(plan.fingerprint)) == plan.fingerprint
        else plan.model_copy(update={"fingerprint": address})
        for plan in step.plan(context)
    )
    return AssetPlan(plans=plans, upstream=upstream, at=planned_at)


def record_trials(context: Context, step: Step) -> None:
    """Append to the ledger those trials of `step` that it lacks."""
    if trials := step.list_trials(context):
        with edit_ledger(context.root) as ledger:
            for trial in trials:
                ledger.record_trial(trial)


def are_trials_recorded(context: Context, step: Step) -> bool:
    """Return whether `record_trials` would append nothing."""
    return not any(read_ledger(context.root).get_unrecorded_trial(trial) for trial in step.list_trials(context))


def plan_step(context: Context, step: Step) -> AssetPlan:
    """Record the trials of `step`, plan it, claim its new blocks, and mark those with invalid files as corrupt."""
    store = context.store
    require_current(context, step.parents, lenient=True)
    if step.is_optional and (
        failed_parents := [parent.key for parent in step.parents if store.read_failure_reason(parent.key)]
    ):
        raise DataError(f"It reads {failed_parents[0]}, which failed.")
    with translate_disk_full_errors(context.root):
        record_trials(context, step)
        planned = plan_blocks(context, step)
        previous = store.read_manifest(step.key)
        if new_fingerprints := {plan.fingerprint for plan in planned.plans} - (
            previous.fingerprints if previous else set()
        ):
            store.claim_blocks(step.key, planned)
    # A power failure may have truncated the blocks of an interrupted run, so they are verified before reuse.
    for block_directory in map(store.get_block_directory, new_fingerprints):
        if block_directory.exists() and find_block_errors(block_directory):
            mark_corrupt(block_directory)
    return planned


def build_missing_blocks(context: Context, step: Step, plans: Sequence[BlockPlan]) -> Iterator[BlockPlan]:
    """Build the missing blocks of `plans`, and yield each plan once its block is in the store."""
    build_plan = partial(build_block, context, step)
    if step.uses_all_cores:
        yield from map(build_plan, plans)
        return
    with retain_freed_memory():
        yield from map_in_threads(build_plan, plans)


def serialize_settings(step: Step) -> dict[str, JsonValue]:
    return dict(to_jsonable_python(step.settings, inf_nan_mode="strings"))


def assemble_manifest(context: Context, step: Step, planned: AssetPlan) -> tuple[Manifest, list[Block]]:
    """Return the unchecked manifest of the `planned` blocks, and those blocks that the published version lacks."""
    previous = context.store.read_manifest(step.key)
    published_blocks = {block.fingerprint: block for block in previous.blocks} if previous else {}
    blocks = []
    unchecked_blocks = []
    for plan in planned.plans:
        stored_block = context.store.read_block(plan.fingerprint)
        published_block = published_blocks.get(plan.fingerprint)
        was_rebuilt = bool(
            published_block
            and stored_block.dagster_run_id
            and stored_block.dagster_run_id != published_block.dagster_run_id
        )
        if published_block and published_block.build_outputs == stored_block.build_outputs and not was_rebuilt:
            # A reused block takes its lineage from the current plan, because the same rows may now be in other files.
            blocks.append(published_block.model_copy(update=dict(plan)))
        else:
            # A block that was built outside any run is attributed to the run that first publishes it.
            blocks.append(
                stored_block.model_copy(
                    update=dict(plan) | {"dagster_run_id": stored_block.dagster_run_id or context.run_id}
                )
            )
            unchecked_blocks.append(blocks[-1])
    manifest = Manifest(
        key=step.key,
        definition=step.definition,
        settings=serialize_settings(step),
        code=get_source_digests(step.code_version),
        upstream=planned.upstream,
        blocks=tuple(blocks),
        notes=step.get_notes(context, blocks),
        defined_at=step.defined_at,
        planned_at=planned.at,
        dagster_run_id=context.run_id,
    )
    return manifest, unchecked_blocks


@dataclass(frozen=True)
class CheckedVersion:
    """A manifest with its check results. It may be published only if `errors` is empty."""

    manifest: Manifest
    errors: list[str]
    built_count: int
    has_changed: bool


def run_asset_checks(context: Context, step: Step, planned: AssetPlan) -> CheckedVersion:
    """Assemble the `planned` blocks, and run the blocking checks of `step`, `record_decisions` and the other checks.

    An unchanged version reuses its check results, and records no decisions.
    """
    _require_unchanged_parents(context, step, planned.upstream)
    previous = context.store.read_manifest(step.key)
    manifest, unchecked_blocks = assemble_manifest(context, step, planned)
    previous_results = previous.verdicts if previous else {}
    is_unchanged = previous is not None and not unchecked_blocks and manifest.is_equivalent_to(previous)
    results = dict(previous_results) if is_unchanged else {}

    def run_check(asset_check: AssetCheck) -> CheckResult:
        if asset_check.name not in results:
            blocks = unchecked_blocks if asset_check.name in previous_results else manifest.blocks
            results[asset_check.name] = asset_check.check(UnpublishedVersion(context, manifest, blocks))
        return results[asset_check.name]

    checks = step.get_checks()
    errors: list[str] = []
    if failed_check := next((check for check in checks if check.blocking and not run_check(check).passed), None):
        errors.append(f"The {failed_check.name} check failed. {results[failed_check.name].message}")
    else:
        if not is_unchanged:
            step.record_decisions(context)
        for asset_check in checks:
            run_check(asset_check)
    built_count = sum(block.dagster_run_id == context.run_id for block in manifest.blocks)
    has_changed = bool(built_count) or not previous or previous.version != manifest.version
    return CheckedVersion(manifest.model_copy(update={"verdicts": results}), errors, built_count, has_changed)


def publish_manifest(context: Context, step: Step, manifest: Manifest, mlflow_run_id: str | None) -> None:
    """Atomically publish `manifest`, or raise `StaleInputError` if a newer run has published `step` or a parent.

    Each block retains the ID of the MLflow run that first published it.
    """
    run_fields = {"mlflow_run_id": mlflow_run_id}
    blocks = tuple(block if block.mlflow_run_id else block.model_copy(update=run_fields) for block in manifest.blocks)
    with translate_disk_full_errors(context.root):
        with context.store.acquire_lock():
            _require_unchanged_parents(context, step, manifest.upstream)
            current = context.store.read_manifest(step.key)
            if current and current.is_newer_than(manifest) and not current.is_equivalent_to(manifest):
                raise StaleInputError(
                    f"A newer run has published {step.key} concurrently, so that version is retained."
                )
            context.store.publish_manifest(manifest.model_copy(update=run_fields | {"blocks": blocks}))
        step.on_published(context, manifest)


def _get_parent_versions(context: Context, step: Step) -> dict[str, str]:
    return {parent.key: context.get_current_manifest(parent).version for parent in step.parents}


def _require_unchanged_parents(context: Context, step: Step, upstream: dict[str, str]) -> None:
    current_versions = _get_parent_versions(context, step)
    if changed_keys := [key for key, version in upstream.items() if current_versions.get(key) != version]:
        raise StaleInputError(
            f"A newer run has published {changed_keys[0]} concurrently, so {step.key} is left to that run."
        )
