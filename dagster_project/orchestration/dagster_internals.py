"""The only module that imports private names of Dagster and its libraries. Review it when their version cap changes.

The functions import on first call, because their modules are slow to load or need the `cluster` extra.
"""

from typing import TYPE_CHECKING

import dagster as dg
from dagster._core.code_pointer import CustomPointer, ModuleCodePointer
from dagster._core.definitions.assets.job.asset_job import IMPLICIT_ASSET_JOB_NAME
from dagster._core.definitions.reconstruct import ReconstructableJob, ReconstructableRepository
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition
from dagster._core.execution.context.system import PlanOrchestrationContext
from dagster._core.execution.plan.active import ActiveExecution
from dagster._core.execution.plan.objects import StepFailureData, StepRetryData, UserFailureData
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.execution.plan.step import ExecutionStep
from dagster._core.execution.retries import RetryMode
from dagster._core.execution.step_dependency_config import StepDependencyConfig
from dagster._core.executor.in_process import InProcessExecutor
from dagster._serdes import pack_value
from dagster._utils.schedules import cron_string_iterator
from dagster_shared.error import SerializableErrorInfo

if TYPE_CHECKING:
    from celery import Celery, Task

__all__ = [
    "IMPLICIT_ASSET_JOB_NAME",
    "ActiveExecution",
    "CustomPointer",
    "ExecutionPlan",
    "ExecutionStep",
    "InProcessExecutor",
    "ModuleCodePointer",
    "PlanOrchestrationContext",
    "ReconstructableJob",
    "ReconstructableRepository",
    "RetryMode",
    "SerializableErrorInfo",
    "StepDependencyConfig",
    "StepFailureData",
    "StepRetryData",
    "UnresolvedAssetJobDefinition",
    "UserFailureData",
    "are_daemons_live",
    "create_base_celery_app",
    "cron_string_iterator",
    "get_step_task",
    "pack_step_arguments",
    "register_step_task",
]


def are_daemons_live(instance: dg.DagsterInstance, heartbeat_tolerance_seconds: float) -> bool:
    from dagster._daemon.controller import all_daemons_live

    return all_daemons_live(instance, heartbeat_tolerance_seconds=heartbeat_tolerance_seconds)


def create_base_celery_app(redis_url: str) -> Celery:
    """Return `dagster-celery`'s app, with `redis_url` as its broker and result backend."""
    from dagster_celery.make_app import make_app

    return make_app({"broker": redis_url, "backend": redis_url})


def register_step_task(app: Celery, base_class: type[Task]) -> None:
    """Register in `app` the task that executes one step, as a subclass of `base_class`."""
    from dagster_celery.tasks import create_task

    create_task(app, base=base_class, shared=False, typing=False)


def get_step_task(app: Celery) -> Task:
    from dagster_celery.config import TASK_EXECUTE_PLAN_NAME

    return app.tasks[TASK_EXECUTE_PLAN_NAME]


def pack_step_arguments(
    context: PlanOrchestrationContext, active: ActiveExecution, step: ExecutionStep, retry_mode: RetryMode
) -> dict[str, object]:
    """Return the keyword arguments with which the step task executes `step`."""
    from dagster._grpc.types import ExecuteStepArgs

    # Match the job that the worker will request. It caches one job, and would otherwise reload two in every step.
    job = context.reconstructable_job.with_repository_load_data(None)
    arguments = ExecuteStepArgs(
        job_origin=job.get_python_origin(),
        run_id=context.run_id,
        step_keys_to_execute=[step.key],
        instance_ref=context.instance.get_ref(),
        retry_mode=retry_mode.for_inner_plan(),
        known_state=active.get_known_state(),
    )
    return {"execute_step_args_packed": pack_value(arguments), "executable_dict": job.to_dict()}
