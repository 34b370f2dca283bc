"""The Celery executor: submits the steps of a run to workers, and polls them until they finish.

It replaces the loop of `dagster-celery`, which hangs on a worker that was killed or never started, ignores step
priorities, and sleeps for a second between steps.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
from celery import states
from celery.result import AsyncResult

from purgeline.assets.engine.retry_policy import MAX_RETRIES, get_retry_delay
from purgeline.assets.factory import GPU_QUEUE, QUEUE_TAG
from purgeline.orchestration.celery_tasks import create_celery_app, get_worker_queues
from purgeline.orchestration.dagster_internals import (
    ActiveExecution,
    ExecutionPlan,
    ExecutionStep,
    PlanOrchestrationContext,
    RetryMode,
    SerializableErrorInfo,
    StepDependencyConfig,
    StepFailureData,
    StepRetryData,
    UserFailureData,
    get_step_task,
    pack_step_arguments,
)
from purgeline.orchestration.leases import Lease

WORKER_TIMEOUT_SECONDS = 600
_WORKER_CHECK_INTERVAL_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.1
_logger = logging.getLogger("purgeline")


@dataclass(frozen=True)
class _SubmittedStep:
    step: ExecutionStep
    result: AsyncResult
    lease: Lease


class LeasedCeleryExecutor(dg.Executor):
    """A Celery executor that detects lost workers through task leases, and respects step priorities."""

    def __init__(self, root: Path, dependencies: StepDependencyConfig) -> None:
        self._app = create_celery_app(root)
        self._dependencies = dependencies
        self._submitted: list[_SubmittedStep] = []
        self._workers_checked_at = time.monotonic()
        self._unserved_since: dict[str, float] = {}

    @property
    def retries(self) -> RetryMode:
        return RetryMode.ENABLED

    def execute(
        self, plan_context: PlanOrchestrationContext, execution_plan: ExecutionPlan
    ) -> Iterator[dg.DagsterEvent]:
        ready: list[ExecutionStep] = []
        with self._app, execution_plan.start(self.retries, step_dependency_config=self._dependencies) as active:
            while not active.is_complete:
                if active.check_for_interrupts():
                    active.mark_interrupted()
                    self._app.control.revoke(
                        [submitted.result.id for submitted in self._submitted], terminate=True, signal="SIGKILL"
                    )
                    raise dg.DagsterExecutionInterruptedError
                unserved_queues = self._find_unserved_queues(plan_context)
                for submitted in list(self._submitted):
                    if (events := self._poll_step(plan_context, active, submitted, unserved_queues)) is not None:
                        self._submitted.remove(submitted)
                        for event in events:
                            yield event
                            active.handle_event(event)
                        active.verify_complete(plan_context, submitted.step.key)
                yield from active.plan_events_iterator(plan_context)
                ready += active.get_steps_to_execute()
                # As in the in-process executor, a step waits for all runnable steps of higher priority, whose output it
                # reads.
                top_priority = max(
                    map(_get_priority, [*ready, *(submitted.step for submitted in self._submitted)]), default=0
                )
                self._submitted += [
                    self._submit_step(plan_context, active, step)
                    for step in ready
                    if _get_priority(step) == top_priority
                ]
                ready = [step for step in ready if _get_priority(step) != top_priority]
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _submit_step(
        self, context: PlanOrchestrationContext, active: ActiveExecution, step: ExecutionStep
    ) -> _SubmittedStep:
        storage = context.instance.storage_directory()
        packed = pack_step_arguments(context, active, step, self.retries)
        result = get_step_task(self._app).apply_async((storage, context.run_id), packed, queue=step.tags[QUEUE_TAG])
        return _SubmittedStep(step, result, Lease(storage, context.run_id, result.id))

    def _poll_step(
        self,
        context: PlanOrchestrationContext,
        active: ActiveExecution,
        submitted: _SubmittedStep,
        unserved_queues: set[str],
    ) -> list[dg.DagsterEvent] | None:
        """Return the events of `submitted`, or None while it is queued or running."""
        is_abandoned = submitted.lease.is_abandoned
        state = submitted.result.state
        queue = submitted.step.tags[QUEUE_TAG]
        if state == states.SUCCESS:
            events = [dg.deserialize_value(event, dg.DagsterEvent) for event in submitted.result.result]
            submitted.result.forget()
            return events
        if is_abandoned or state in states.READY_STATES:
            reason = (
                f"Its worker failed: {submitted.result.result!r}" if state == states.FAILURE else "Its worker was lost."
            )
            # Allow one attempt beyond the step's own retries, in which the step records its failure as usual.
            if (
                retries := active.get_known_state().get_retry_state().get_attempt_count(submitted.step.key)
            ) <= MAX_RETRIES:
                delay = get_retry_delay(context.dagster_run.tags, retries - 1) if retries else None
                retry = StepRetryData(SerializableErrorInfo(reason, [], None), delay)
                return [dg.DagsterEvent.step_retry_event(context.for_step(submitted.step), retry)]
        elif queue in unserved_queues and not submitted.lease.has_started:
            reason = _format_no_worker_message(queue)
        else:
            return None
        failure = StepFailureData(None, UserFailureData("worker", f"{submitted.step.key}: {reason}"))
        return [dg.DagsterEvent.step_failure_event(context.for_step(submitted.step), failure, reason)]

    def _find_unserved_queues(self, context: PlanOrchestrationContext) -> set[str]:
        """Return the queues that have had no worker for longer than `WORKER_TIMEOUT_SECONDS`.

        Workers are queried only for queues that have no running step.
        """
        active_queues = {submitted.step.tags[QUEUE_TAG] for submitted in self._submitted if submitted.lease.has_started}
        idle_queues = {submitted.step.tags[QUEUE_TAG] for submitted in self._submitted} - active_queues
        now = time.monotonic()
        self._unserved_since = {queue: since for queue, since in self._unserved_since.items() if queue in idle_queues}
        if not idle_queues:
            self._workers_checked_at = now
        elif now - self._workers_checked_at > _WORKER_CHECK_INTERVAL_SECONDS:
            idle_queues = idle_queues.difference(*get_worker_queues(self._app).values())
            self._workers_checked_at = now
            for queue in idle_queues - set(self._unserved_since):
                _logger.warning(message := f"Waiting. {_format_no_worker_message(queue)}")
                context.log.warning(message)
            self._unserved_since = {queue: self._unserved_since.get(queue, now) for queue in idle_queues}
        return {queue for queue, since in self._unserved_since.items() if now - since > WORKER_TIMEOUT_SECONDS}


def _get_priority(step: ExecutionStep) -> int:
    return int(step.tags.get("dagster/priority", 0))


def _format_no_worker_message(queue: str) -> str:
    command = "purgeline worker --gpu" if queue == GPU_QUEUE else "purgeline worker"
    return f"No worker listens on the {queue} queue. Start `{command}`, with the workspace at the same path."
