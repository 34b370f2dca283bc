"""Dagster's entry point: the definitions of the workspace in `PURGELINE_WORKSPACE` or the current directory."""

import dagster as dg

from purgeline.automation.jobs import build_jobs
from purgeline.automation.schedules import build_freshness_policies, build_schedules
from purgeline.automation.sensors import build_sensors
from purgeline.orchestration.launcher import build_definitions
from purgeline.workspace.config import resolve_workspace_root
from purgeline.workspace.graph import WorkspaceGraph


@dg.definitions
def defs() -> dg.Definitions:
    graph = WorkspaceGraph(resolve_workspace_root(None))
    return dg.Definitions.merge(
        build_definitions(graph, graph.steps, build_freshness_policies(graph)),
        dg.Definitions(jobs=build_jobs(graph), schedules=build_schedules(graph), sensors=build_sensors(graph)),
    )
