"""The asset factory, which turns any step into a graph-backed asset of `plan`, `build` and `publish` ops."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg
from rich.console import Console
from rich.progress import track

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.sharding import split_into_shards
from purgeline.assets.engine.step import Context, Step
from purgeline.assets.failure_handling import OptionalStepFailure, handle_op_failure
from purgeline.assets.metadata import build_dagster_metadata, build_mlflow_entry, make_explorer_link, render_summary
from purgeline.assets.steps.serving.forecasts import ForecastsStep
from purgeline.assets.steps.serving.promotions import PromotionsStep
from purgeline.resources.model_registry import publish_versions
from purgeline.resources.tracking import MlflowTracker
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.report.formatting import escape_markdown
from purgeline.warehouse.store.records import AssetPlan, CheckResult

QUEUE_TAG = "dagster-celery/queue"
CPU_QUEUE = "cpu"
GPU_QUEUE = "gpu"
_RESOURCE_KEYS = {"warehouse", "hub", "device", "tracking"}
# The output that replaces a plan ID when an op of an optional step has failed.
_NO_PLAN_ID = ""
_FITTED_CHECK = "fitted"
_PROGRESS_INTERVAL_SECONDS = 20
_log = logging.getLogger("purgeline")


def get_asset_key(step: Step) -> dg.AssetKey:
    return dg.AssetKey.from_user_string(step.key)


def make_asset(
    step: Step, is_distributed: bool, has_gpu: bool, freshness: dg.FreshnessPolicy | None
) -> dg.AssetsDefinition:
    """Return the graph-backed asset of `step`.

    Only plan IDs pass between the ops, so each can run in a separate process. `is_distributed` shards the blocks for
    several workers. With `has_gpu`, all three ops of a step that uses the device go to the GPU queue, because asset
    checks also run the model.
    """
    key = get_asset_key(step)
    name = key.to_python_identifier()
    parents = {f"after_{index}": get_asset_key(parent) for index, parent in enumerate(_get_direct_parents(step))}
    # Dagster skips everything downstream of a failed blocking check, but a study continues without an optional model.
    check_definitions = [
        (check.name, check.description, check.blocking and not step.is_optional) for check in step.get_checks()
    ]
    if step.is_optional:
        check_definitions.append((_FITTED_CHECK, "The model was fitted. If not, the study leaves it out.", False))
    checks = [
        dg.AssetCheckSpec(check_name, asset=key, description=description, blocking=is_blocking)
        for check_name, description, is_blocking in check_definitions
    ]
    queue = {QUEUE_TAG: GPU_QUEUE if has_gpu and step.uses_device else CPU_QUEUE}
    outputs = {"result": dg.Out(dg.Nothing, code_version=step.code_version)}
    outputs |= {check.get_python_identifier(): dg.Out(dg.Nothing, is_required=False) for check in checks}

    @dg.op(
        name=f"{name}__plan",
        description="Lists the asset's blocks, and splits the missing ones into shards.",
        ins={parent: dg.In(dg.Nothing) for parent in parents},
        out={"ticket": dg.Out(str), "shards": dg.DynamicOut(str)},
        tags={"dagster/priority": step.priority, **queue},
        required_resource_keys=_RESOURCE_KEYS,
    )
    def plan(context: dg.OpExecutionContext) -> Any:
        yield from _run_plan_op(context, step, is_distributed)

    @dg.op(
        name=f"{name}__build",
        description="Builds one shard of blocks.",
        tags=queue,
        required_resource_keys=_RESOURCE_KEYS,
    )
    def build(context: dg.OpExecutionContext, shard: str) -> str:
        try:
            _run_build_op(context, step, shard)
        except OptionalStepFailure:
            return _NO_PLAN_ID
        return shard

    @dg.op(
        name=f"{name}__publish",
        description="Runs the asset checks, records the version in MLflow, and swaps the manifest.",
        out=outputs,
        tags=queue,
        required_resource_keys=_RESOURCE_KEYS,
    )
    def publish(context: dg.OpExecutionContext, ticket: str, shards: list[str]) -> Any:
        yield from _run_publish_op(context, step, ticket, shards)

    def compose(**upstream_outputs: Any) -> Any:
        ticket, shards = plan(**upstream_outputs)
        published = publish(ticket, shards.map(build).collect())
        return dict(zip(outputs, published, strict=True)) if checks else published

    compose.__name__ = name
    asset: dg.AssetsDefinition = dg.graph_asset(
        key=key,
        description=escape_markdown(step.description),
        ins={parent: dg.AssetIn(parent_key, dagster_type=dg.Nothing) for parent, parent_key in parents.items()},
        group_name=key.path[0],
        kinds=set(step.kinds),
        check_specs=checks,
        code_version=step.code_version,
    )(compose)
    return (
        asset.map_asset_specs(lambda spec: spec.replace_attributes(freshness_policy=freshness)) if freshness else asset
    )


def _get_direct_parents(step: Step) -> list[Step]:
    """Return the parents of `step` that are not ancestors of another parent (the transitive reduction).

    The other edges add no ordering constraint and clutter the asset graph in the UI.
    """
    ancestors = set(
        lifecycle.sort_topologically([grandparent for parent in step.parents for grandparent in parent.parents])
    )
    return [parent for parent in step.parents if parent not in ancestors]


def _run_plan_op(
    op: dg.OpExecutionContext, step: Step, is_distributed: bool
) -> Iterator[dg.Output[str] | dg.DynamicOutput[str]]:
    try:
        with handle_op_failure(op, step) as context:
            context.store.retire_assets(step.key.partition("/")[0], op.resources.warehouse.asset_keys, step.defined_at)
            planned = lifecycle.plan_step(context, step)
            missing = tuple(plan for plan in planned.plans if not context.store.has_block(plan.fingerprint))
            plan_id = _stage_plan(context, step, planned)
            shards = [
                _stage_plan(context, step, AssetPlan(plans=shard_plans, upstream={}))
                for shard_plans in split_into_shards(missing, step.uses_all_cores, is_distributed)
            ]
    except OptionalStepFailure:
        yield dg.Output(_NO_PLAN_ID, "ticket")
        return
    yield dg.Output(plan_id, "ticket", {"blocks": len(planned.plans), "missing": len(missing)})
    for index, shard in enumerate(shards):
        yield dg.DynamicOutput(shard, str(index), "shards")


def _stage_plan(context: Context, step: Step, planned: AssetPlan) -> str:
    """Store `planned` and return its plan ID, which is prefixed with the definition digest of `step`."""
    return f"{step.definition}:{context.store.stage_plan(planned)}"


def _load_staged_plan(context: Context, step: Step, plan_id: str) -> AssetPlan:
    """Return the plan stored under `plan_id`, or raise `StaleInputError` if it is for another definition of `step`.

    A worker with different settings or code would store different content under the planned fingerprints.
    """
    definition, _, staged_id = plan_id.partition(":")
    if definition != step.definition:
        raise lifecycle.StaleInputError(
            "It was planned with different settings or code than this process has. "
            "Run it again, with the same release of Purgeline on every worker."
        )
    return context.store.read_staged_plan(staged_id)


def _run_build_op(op: dg.OpExecutionContext, step: Step, shard: str) -> None:
    with handle_op_failure(op, step) as context:
        plans = _load_staged_plan(context, step, shard).plans
        console = Console(stderr=True)
        last_report_time = time.monotonic()
        built_plans = lifecycle.build_missing_blocks(context, step, plans)
        for plan in track(
            built_plans, step.key, len(plans), console=console, transient=True, disable=not console.is_terminal
        ):
            if time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                op.log.info(f"Built up to {plan.name}.")
                _log.log(
                    logging.DEBUG if console.is_terminal else logging.INFO, "%s: built up to %s", step.key, plan.name
                )


def _run_publish_op(
    op: dg.OpExecutionContext, step: Step, plan_id: str, shards: list[str]
) -> Iterator[dg.Output[None] | dg.AssetCheckResult]:
    tracking: MlflowTracker = op.resources.tracking
    check_results: dict[str, CheckResult] = {}
    try:
        if _NO_PLAN_ID in (plan_id, *shards):
            raise OptionalStepFailure.from_recorded_failure(op, step)
        with handle_op_failure(op, step) as context:
            outcome = lifecycle.run_asset_checks(context, step, _load_staged_plan(context, step, plan_id))
            check_results |= outcome.manifest.verdicts
            if outcome.errors:
                context.store.save_rejected_manifest(outcome.manifest)
                raise DataError(" ".join(outcome.errors))
            summary = render_summary(context, step, outcome.manifest)
            run = tracking.record_run(build_mlflow_entry(step, context.run_id, outcome, summary))
            if isinstance(step, ForecastsStep | PromotionsStep):
                publish_versions(tracking, step.served.get_archive(context.root))
            lifecycle.publish_manifest(context, step, outcome.manifest, run.id)
    except dg.Failure as failure:
        if isinstance(failure, OptionalStepFailure):
            # Downstream assets start once an output exists, and the run still ends as failed.
            check_results[_FITTED_CHECK] = CheckResult(passed=False, message=str(failure.description))
            yield dg.Output(None, "result", {"failed": str(failure.description)}, dg.DataVersion("failed"))
        yield from _yield_check_results(op, step, check_results)
        raise
    metadata = build_dagster_metadata(context, step, outcome, summary) | {"mlflow_run": dg.MetadataValue.url(run.url)}
    metadata["explorer"] = make_explorer_link(op.resources.warehouse.explorer, step)
    yield dg.Output(None, "result", metadata, dg.DataVersion(outcome.manifest.version))
    yield from _yield_check_results(
        op, step, check_results | {_FITTED_CHECK: CheckResult(passed=True, message="Every fold has its fit.")}
    )


def _yield_check_results(
    op: dg.OpExecutionContext, step: Step, check_results: Mapping[str, CheckResult]
) -> Iterator[dg.AssetCheckResult]:
    selected = {key.name for key in op.selected_asset_check_keys}
    non_blocking = {check.name for check in step.get_checks() if not check.blocking}
    for name, result in check_results.items():
        if name in selected:
            severity = dg.AssetCheckSeverity.WARN if name in non_blocking else dg.AssetCheckSeverity.ERROR
            yield dg.AssetCheckResult(
                passed=result.passed,
                check_name=name,
                description=escape_markdown(result.message),
                severity=severity,
                metadata={} if result.passed else {"message": result.message},
            )
