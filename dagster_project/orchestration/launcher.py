"""Converts a workspace graph to Dagster definitions, and launches runs from this process."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from uuid import uuid4
from weakref import WeakValueDictionary

import dagster as dg

from purgeline.assets.engine.step import Step
from purgeline.assets.factory import get_asset_key, make_asset
from purgeline.orchestration.dagster_internals import (
    IMPLICIT_ASSET_JOB_NAME,
    CustomPointer,
    ModuleCodePointer,
    ReconstructableJob,
    ReconstructableRepository,
)
from purgeline.orchestration.executor import create_executor, fail_killed_runs, get_failure_reasons
from purgeline.orchestration.run_result import RunResult
from purgeline.resources import mlflow_paths
from purgeline.resources.connections import require_redis
from purgeline.resources.dagster_instance import open_instance
from purgeline.resources.device import DeviceResource
from purgeline.resources.hub import ModelHub
from purgeline.resources.tracking import MlflowTracker
from purgeline.resources.warehouse import WarehouseResource
from purgeline.warehouse.errors import DataError
from purgeline.workspace.config import LOOPBACK_HOST, resolve_workspace_root
from purgeline.workspace.graph import WorkspaceGraph

# The launching process reuses the graph that it has loaded. Only a Celery worker reloads the workspace.
_graphs_by_launch_id: WeakValueDictionary[str, WorkspaceGraph] = WeakValueDictionary()


class RunFailedError(DataError):
    """Some assets failed and keep their last published version. The other assets were published."""


def uses_celery(graph: WorkspaceGraph) -> bool:
    return graph.config.executor == "celery"


def create_tracker(graph: WorkspaceGraph) -> MlflowTracker:
    return MlflowTracker(
        graph.root / mlflow_paths.MLFLOW_DIRECTORY,
        f"http://{LOOPBACK_HOST}:{graph.config.ports.mlflow}",
        uses_celery(graph),
    )


def build_definitions(
    graph: WorkspaceGraph, steps: Sequence[Step], freshness_policies: Mapping[Step, dg.FreshnessPolicy]
) -> dg.Definitions:
    """Build the Dagster assets, resources and executor for `steps`."""
    config = graph.config
    use_celery = uses_celery(graph)
    use_gpu = config.device == "cuda"
    return dg.Definitions(
        assets=[make_asset(step, use_celery, use_gpu, freshness_policies.get(step)) for step in steps],
        resources={
            "warehouse": WarehouseResource(
                graph.root, [step.key for step in graph.steps], f"http://{LOOPBACK_HOST}:{config.ports.explorer}"
            ),
            "tracking": create_tracker(graph),
            "hub": ModelHub(cache=config.model_cache),
            "device": DeviceResource(name=config.device),
        },
        executor=create_executor(graph, use_celery),
    )


def materialize_steps(graph: WorkspaceGraph, steps: Sequence[Step], only: Sequence[Step] | None = None) -> RunResult:
    """Run `steps`, or the subset `only`, on the workspace's Dagster instance, so that the UI shows the run.

    Raise `RunFailedError` if a step fails or the run is interrupted.
    """
    if uses_celery(graph):
        require_redis()
    with open_instance(graph.root, uses_celery(graph)) as instance:
        fail_killed_runs(graph, instance)
        result = dg.execute_job(
            _create_reconstructable_job(graph, steps),
            instance,
            run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            asset_selection=[get_asset_key(step) for step in only] if only else None,
            tags={"purgeline/launched_by": "command"},
        )
    if not result.success:
        raise RunFailedError(
            "\n".join(get_failure_reasons(result.all_events)) or "The run was interrupted. Run it again to resume."
        )
    materializations = [event.materialization for event in result.get_asset_materialization_events()]
    changed = {
        materialization.asset_key.to_user_string(): materialization.metadata["changed"].value
        for materialization in materializations
    }
    return RunResult([key for key in changed if changed[key]], [key for key in changed if not changed[key]])


def _create_reconstructable_job(graph: WorkspaceGraph, steps: Sequence[Step]) -> ReconstructableJob:
    """Return a job for `steps` that any worker process can reconstruct."""
    _graphs_by_launch_id[launch_id := uuid4().hex] = graph
    arguments = [str(graph.root), " ".join(step.key for step in steps), launch_id]
    pointer = CustomPointer(ModuleCodePointer(__name__, load_repository.__name__, None), arguments, [])
    return ReconstructableJob(ReconstructableRepository(pointer), IMPLICIT_ASSET_JOB_NAME)


@lru_cache(maxsize=1)
def load_repository(root: str, asset_keys: str, launch_id: str) -> dg.RepositoryDefinition:
    """Load the repository of the space-separated `asset_keys` in the workspace at `root`.

    `launch_id` is unique to each run, so that a cached repository never hides a configuration change.
    """
    graph = _graphs_by_launch_id.get(launch_id) or WorkspaceGraph(resolve_workspace_root(root))
    return build_definitions(graph, graph.select_steps(asset_keys.split()), {}).get_repository_def()
