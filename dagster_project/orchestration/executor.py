"""The executor that wraps every run with a lease, the rebuild limit, progress logs and alerts."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import dagster as dg

from purgeline.assets.engine.retry_policy import UNATTENDED_TAG
from purgeline.orchestration.alerts import AlertEvent, FailedCheck, send_alert
from purgeline.orchestration.dagster_internals import (
    ExecutionPlan,
    InProcessExecutor,
    PlanOrchestrationContext,
    RetryMode,
    SerializableErrorInfo,
    StepDependencyConfig,
    StepFailureData,
    UserFailureData,
)
from purgeline.orchestration.leases import Lease
from purgeline.planning.rebuild_limit import RebuildLimitError, check_rebuild_limit
from purgeline.workspace.config import LOOPBACK_HOST
from purgeline.workspace.graph import WorkspaceGraph

# A step starts once its inputs exist, so a model's step can fail after it has unblocked the rest of its study.
START_WHEN_INPUTS_EXIST = StepDependencyConfig(require_upstream_step_success=False)
_START_TIMEOUT = timedelta(minutes=10)
_MAX_ALERT_AGE = timedelta(days=1)
_logger = logging.getLogger("purgeline")


def create_executor(graph: WorkspaceGraph, use_celery: bool) -> dg.ExecutorDefinition:
    """Return the executor definition. With `use_celery`, steps run on Celery workers, otherwise in this process."""

    @dg.executor(name="celery" if use_celery else "in_process")
    def create_supervised_executor(context: dg.InitExecutorContext) -> dg.Executor:
        if use_celery:
            from purgeline.orchestration.celery_executor import LeasedCeleryExecutor

            return _SupervisedExecutor(graph, LeasedCeleryExecutor(graph.root, START_WHEN_INPUTS_EXIST))
        return _SupervisedExecutor(graph, InProcessExecutor(RetryMode.ENABLED, START_WHEN_INPUTS_EXIST))

    return create_supervised_executor


class _SupervisedExecutor(dg.Executor):
    """Holds the run's lease, enforces the rebuild limit on unattended runs, logs progress and sends alerts."""

    def __init__(self, graph: WorkspaceGraph, inner: dg.Executor) -> None:
        self._graph = graph
        self._inner = inner

    @property
    def retries(self) -> RetryMode:
        return self._inner.retries

    def execute(
        self, plan_context: PlanOrchestrationContext, execution_plan: ExecutionPlan
    ) -> Iterator[dg.DagsterEvent]:
        instance = plan_context.instance
        run = plan_context.dagster_run
        events = []
        lease = Lease(instance.storage_directory(), run.run_id)
        with lease.lock:
            lease.mark_started()
            try:
                limit_events = self._enforce_rebuild_limit(plan_context, execution_plan)
                for event in limit_events or self._inner.execute(plan_context, execution_plan):
                    events.append(event)
                    self._log_event(event)
                    yield event
            except Exception as error:
                _report_run(
                    self._graph,
                    instance,
                    run,
                    AlertEvent([*get_failure_reasons(events), f"{type(error).__name__}: {error}"]),
                )
                raise
            _report_run(self._graph, instance, run, AlertEvent(get_failure_reasons(events), _get_failed_checks(events)))

    def _enforce_rebuild_limit(self, context: PlanOrchestrationContext, plan: ExecutionPlan) -> list[dg.DagsterEvent]:
        """Return a failure event if the run exceeds the rebuild limit, else no events.

        The failure is attributed to the first step, so that the run is not retried.
        """
        schedule = self._graph.config.schedule
        keys = [key.to_user_string() for key in context.job.get_definition().asset_layer.selected_asset_keys]
        if schedule and keys and context.has_tag(UNATTENDED_TAG):
            try:
                check_rebuild_limit(self._graph, self._graph.select_steps(keys), schedule.max_rebuild)
            except RebuildLimitError as error:
                first_step = context.for_step(plan.get_steps_to_execute_in_topo_order()[0])
                failure = StepFailureData(None, UserFailureData("too-much-to-rebuild", str(error)))
                return [dg.DagsterEvent.step_failure_event(first_step, failure, str(error))]
        return []

    def _log_event(self, event: dg.DagsterEvent) -> None:
        if (
            event.is_step_materialization
            and "changed" in (materialization := event.step_materialization_data.materialization).metadata
        ):
            metadata = {name: value.value for name, value in materialization.metadata.items()}
            rows = (
                f"  {metadata['dagster/row_count']:,} rows"
                if {"dagster/row_count", "time_span"} <= set(metadata)
                else ""
            )
            _logger.info(
                "%s %s%s",
                "built " if metadata["changed"] else "reused",
                materialization.asset_key.to_user_string(),
                rows,
            )
        elif event.is_step_up_for_retry:
            error = event.step_retry_data.error
            _logger.warning("Trying %s again: %s", event.step_key, (error.cause or error).message.strip())
        for check in _get_failed_checks([event]):
            if not check.blocking:
                _logger.warning("%s: %s", check.asset, check.message)


def get_failure_reasons(events: Sequence[dg.DagsterEvent]) -> list[str]:
    """Return the distinct reasons of the step failures in `events`, or else of the run's. Interruptions are ignored."""
    step_failures = [
        event for event in events if event.is_step_failure and not _is_interruption(event.step_failure_data.error)
    ]
    errors = [event.job_failure_data.error for event in events if event.is_run_failure]
    run_failures = [error.to_string() for error in errors if error and not _is_interruption(error)]
    return list(dict.fromkeys(map(_format_step_failure, step_failures))) or run_failures


def _is_interruption(error: SerializableErrorInfo | None) -> bool:
    return error is not None and error.cls_name in ("KeyboardInterrupt", "DagsterExecutionInterruptedError")


def _format_step_failure(event: dg.DagsterEvent) -> str:
    failure = event.step_failure_data
    if failure.user_failure_data:
        return str(failure.user_failure_data.description)
    assert failure.error
    return f"{event.step_key} failed:\n{(failure.error.cause or failure.error).to_string()}"


def _get_failed_checks(events: Sequence[dg.DagsterEvent]) -> list[FailedCheck]:
    event_type = dg.DagsterEventType.ASSET_CHECK_EVALUATION
    error_severity = dg.AssetCheckSeverity.ERROR
    checks = [event.asset_check_evaluation_data for event in events if event.event_type == event_type]
    return [
        FailedCheck(
            check.asset_key.to_user_string(),
            check.check_name,
            check.severity == error_severity,
            str(check.metadata["message"].value),
        )
        for check in checks
        if not check.passed
    ]


def _report_run(
    graph: WorkspaceGraph, instance: dg.DagsterInstance, run: dg.DagsterRun, alert_event: AlertEvent
) -> None:
    url = f"http://{LOOPBACK_HOST}:{graph.config.ports.dagster}/runs/{run.run_id}"
    job = "run" if run.job_name.startswith("__") else run.job_name
    if delivery_error := send_alert(
        graph.config.alerts, graph.root, replace(alert_event, job=job, run_id=run.run_id, url=url)
    ):
        instance.report_engine_event(delivery_error, run)
    Lease(instance.storage_directory(), run.run_id).mark_ended()


def fail_killed_runs(graph: WorkspaceGraph, instance: dg.DagsterInstance) -> list[str]:
    """Mark runs whose process has died as failed, alert on each unreported failure, and return the ids reported."""
    status = dg.DagsterRunStatus
    now = datetime.now(UTC)
    reported_run_ids = []
    active_statuses = [status.NOT_STARTED, status.STARTING, status.STARTED, status.CANCELING]
    for record in instance.get_run_records(dg.RunsFilter(statuses=active_statuses)):
        run = record.dagster_run
        lease = Lease(instance.storage_directory(), record.dagster_run.run_id)
        last_activity = lease.ended_at or (None if lease.has_started else record.update_timestamp)
        if not (now - last_activity > _START_TIMEOUT if last_activity else lease.is_abandoned):
            continue
        if run.status == status.CANCELING:
            instance.report_run_canceled(run)
        else:
            instance.report_run_failed(run, "Its process was killed. The next run resumes its work.")
    for run in instance.get_runs(dg.RunsFilter(statuses=[status.FAILURE], updated_after=now - _MAX_ALERT_AGE)):
        if not Lease(instance.storage_directory(), run.run_id).ended_at:
            failure_logs = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.RUN_FAILURE)
            _report_run(
                graph, instance, run, AlertEvent([entry.message for entry in failure_logs[:1]] or ["The run failed."])
            )
            reported_run_ids.append(run.run_id)
    return reported_run_ids
