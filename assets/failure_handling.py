"""Failure handling for one attempt of an op: retries, failure records and optional steps."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import dagster as dg

from purgeline.assets.engine.lifecycle import StaleInputError
from purgeline.assets.engine.retry_policy import MAX_RETRIES, get_retry_delay, is_transient_error
from purgeline.assets.engine.step import Context, Step, StepSummary
from purgeline.assets.metadata import build_mlflow_entry
from purgeline.ml.errors import ModelError
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.disk_space import DiskFullError
from purgeline.warehouse.store.store import BlockStore


class OptionalStepFailure(dg.Failure):
    """The failure of an optional step, which does not stop the rest of its study."""

    @classmethod
    def from_recorded_failure(cls, op: dg.OpExecutionContext, step: Step) -> Self:
        """Return the failure that an earlier op of `step` recorded in the store."""
        reason = BlockStore(op.resources.warehouse.path).read_failure_reason(step.key) or "It failed."
        return cls(f"{step.key}: {reason}", allow_retries=False)


@contextmanager
def handle_op_failure(op: dg.OpExecutionContext, step: Step) -> Iterator[Context]:
    """Yield the `Context` of one attempt of `op`, and translate any exception into a Dagster retry or failure.

    A transient error is retried up to `MAX_RETRIES` times. Any other error, or the last transient one, is recorded for
    `step` in the store and in MLflow. Errors that the user can fix are shown without a traceback.
    """
    resources = op.resources
    root = resources.warehouse.path
    context = Context(root, op.run_id, resources.hub.create_client(root), resources.device.name)
    try:
        # The retry count exceeds the limit only when Dagster retries after losing a worker.
        if op.retry_number > MAX_RETRIES:
            raise DataError("The worker was lost on every retry. If it ran out of memory, raise its memory limit.")
        yield context
    except Exception as error:
        is_transient = is_transient_error(error)
        if is_transient and op.retry_number < MAX_RETRIES:
            raise dg.RetryRequested(MAX_RETRIES, get_retry_delay(op.run.tags, op.retry_number)) from error
        is_user_error = isinstance(error, DataError | ModelError)
        reason = str(error) if is_user_error else f"{type(error).__name__}: {error}"
        if not isinstance(error, StaleInputError):
            context.store.mark_failed(step.key, reason)
        with suppress(Exception):
            resources.tracking.record_run(build_mlflow_entry(step, op.run_id, None, StepSummary(), failure=reason))
        if step.is_optional and not isinstance(error, StaleInputError | DiskFullError):
            op.log.error(reason if is_user_error else traceback.format_exc())
            raise OptionalStepFailure(f"{step.key}: {reason}", allow_retries=False) from None
        if is_user_error or is_transient:
            raise dg.Failure(f"{step.key}: {reason}", allow_retries=False) from None
        raise
