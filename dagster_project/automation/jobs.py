"""The Dagster jobs: nightly, refit, rollback, rebuild and gc."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dagster as dg
from pydantic import Field

from purgeline.api import Workspace
from purgeline.assets.engine.step import Step
from purgeline.assets.factory import get_asset_key
from purgeline.ml.errors import ModelError
from purgeline.orchestration.dagster_internals import UnresolvedAssetJobDefinition
from purgeline.orchestration.executor import create_executor
from purgeline.orchestration.launcher import materialize_steps
from purgeline.planning.forced_rebuild import force_rebuild
from purgeline.resources.dagster_instance import SERIAL_RUN_TAG
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import Instant, Settings, validate_settings
from purgeline.workspace.graph import WorkspaceGraph

NIGHTLY_JOB = "nightly"
REFIT_JOB = "refit"
GC_JOB = "gc"
_SERIAL_RUN_TAGS = {SERIAL_RUN_TAG: "true"}


class RollbackConfig(dg.Config):
    study: str = Field(description="The study to roll back.")
    version: int | None = Field(None, description="The version to serve. Default: the previously served version.")


class RebuildConfig(dg.Config):
    since: str = Field(description="The first time, like 2024-01-31 or 2024-01-31T14:00, in UTC.")
    until: str = Field(description="The end, which is not included.")
    names: list[str] = Field(
        [], description="Datasets, studies or asset keys, with all that is upstream. Default: all."
    )


class GcConfig(dg.Config):
    dry_run: bool = Field(False, description="Only list what would be deleted.")


class _RebuildInterval(Settings):
    since: Instant
    until: Instant


def build_jobs(graph: WorkspaceGraph) -> list[dg.JobDefinition | UnresolvedAssetJobDefinition]:
    """Build the jobs of `graph`. The refit job exists only if some study is refitted."""

    @dg.op(name="roll_back", description="Serves an earlier version of a study's model again.")
    def roll_back(context: dg.OpExecutionContext, config: RollbackConfig) -> None:
        with _convert_errors_to_failure():
            folds = Workspace(graph.root).rollback(config.study, config.version)
            context.log.info(f"{config.study} now serves version {folds.filter(state='serving')['version'].item()}.")

    @dg.op(name="rebuild_range", description="Marks the blocks of a date range, and starts a run that builds them.")
    def rebuild_range(context: dg.OpExecutionContext, config: RebuildConfig) -> None:
        with _convert_errors_to_failure():
            span = validate_settings(_RebuildInterval, config.model_dump(exclude={"names"}))
            steps = graph.select_steps(config.names)
            block_counts = force_rebuild(graph.context.store, steps, span.since, span.until)
            context.log.info(f"Blocks to rebuild: {block_counts}")
            context.log.info(f"Built: {', '.join(materialize_steps(graph, steps).built) or 'nothing'}")

    @dg.op(name="collect_garbage", description="Removes old blocks and old history, as `retention:` says.")
    def collect_garbage(context: dg.OpExecutionContext, config: GcConfig) -> None:
        with _convert_errors_to_failure():
            context.log.info("\n".join(Workspace(graph.root).gc(dry_run=config.dry_run).format_summary()))

    def create_op_job(name: str, op: dg.OpDefinition, tags: dict[str, str]) -> dg.JobDefinition:
        single_op_graph = dg.GraphDefinition(name, description=op.description, node_defs=[op])
        return single_op_graph.to_job(
            description=op.description, executor_def=create_executor(graph, use_celery=False), tags=tags
        )

    nightly_description = (
        "Reads new bars, brings every study up to date, issues forecasts and scores those that have matured."
    )
    refit_description = "Fits the forward folds that are due, and promotes those that pass."
    return [
        _define_asset_job(NIGHTLY_JOB, nightly_description, graph.nightly_steps, {"dagster/priority": "1"}),
        *([_define_asset_job(REFIT_JOB, refit_description, graph.refit_steps, {})] if graph.refit_steps else []),
        # A rollback is urgent, so it bypasses the queue of serialized runs.
        create_op_job("rollback", roll_back, {}),
        create_op_job("rebuild", rebuild_range, _SERIAL_RUN_TAGS),
        create_op_job(GC_JOB, collect_garbage, _SERIAL_RUN_TAGS),
    ]


def _define_asset_job(
    name: str, description: str, steps: Sequence[Step], tags: dict[str, str]
) -> UnresolvedAssetJobDefinition:
    return dg.define_asset_job(
        name, [get_asset_key(step) for step in steps], description=description, tags=_SERIAL_RUN_TAGS | tags
    )


@contextmanager
def _convert_errors_to_failure() -> Iterator[None]:
    """Re-raise a `DataError` or `ModelError` as a Dagster failure with no traceback and no retry."""
    try:
        yield
    except (DataError, ModelError) as error:
        raise dg.Failure(str(error), allow_retries=False) from None
