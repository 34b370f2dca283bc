"""Runs through Dagster: the metadata recorded in Dagster and MLflow, and the effect of a failed check."""

import dagster as dg
import pytest

from helpers.builders import create_plugin_workspace
from purgeline.orchestration.launcher import RunFailedError, create_tracker, materialize_steps
from purgeline.resources.dagster_instance import open_instance
from purgeline.workspace.graph import WorkspaceGraph

pytestmark = pytest.mark.slow

FEATURE = "@purgeline.feature(lookback=1)\ndef mine(bars): return bars['volume'].shift({})"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    workspace = create_plugin_workspace(tmp_path_factory.mktemp("launch"), FEATURE.format(1), extra_features=["mine"])
    return workspace, workspace.run()


def get_latest_materialization(root, key):
    with open_instance(root) as instance:
        return instance.get_latest_materialization_event(dg.AssetKey.from_user_string(key))


def search_mlflow_runs(root, **tags):
    client = create_tracker(WorkspaceGraph(root)).create_client()
    filter_string = " AND ".join(f"tags.{name} = '{value}'" for name, value in tags.items())
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()], filter_string)


def test_every_materialization_is_one_mlflow_run(first_run):
    workspace, result = first_run
    assert sorted(result.built) == sorted(step.key for step in WorkspaceGraph(workspace.root).steps)
    event = get_latest_materialization(workspace.root, "lab/metrics")
    runs = {run.data.tags["asset"]: run for run in search_mlflow_runs(workspace.root, dagster_run_id=event.run_id)}
    assert sorted(runs) == sorted(result.built)
    assert runs["lab/features"].data.tags["input/sim/bars"] == runs["sim/bars"].data.tags["data_version"]
    assert runs["lab/models/vol_table"].data.params["params.buckets"] == "10"
    skill = runs["lab/metrics"].data.metrics["validation/vol-table/pinball_skill/marginal"]
    assert skill == workspace.report("lab").leaderboard.filter(model="vol-table")["pinball_skill"].item()
    artifacts = (
        create_tracker(WorkspaceGraph(workspace.root)).create_client().list_artifacts(runs["lab/report"].info.run_id)
    )
    assert "report.html" in [artifact.path for artifact in artifacts]
    assert f"/runs/{runs['lab/metrics'].info.run_id}" in event.asset_materialization.metadata["mlflow_run"].value


def test_dagster_metadata_has_row_count_span_schema_and_versions(first_run):
    workspace, _ = first_run
    materialization = get_latest_materialization(workspace.root, "lab/features").asset_materialization
    manifest = WorkspaceGraph(workspace.root).context.store.read_manifest("lab/features")
    assert materialization.metadata["dagster/row_count"].value == workspace.table("lab.features").height
    assert materialization.metadata["time_span"].value == "2024-01-01 00:15 to 2024-03-01 00:00 UTC"
    assert [
        column.name for column in materialization.metadata["dagster/column_schema"].value.columns
    ] == workspace.table("lab.features").columns
    assert materialization.tags["dagster/data_version"] == manifest.version
    assert (
        materialization.tags["dagster/code_version"]
        == WorkspaceGraph(workspace.root).get_study_steps("lab").tables.features.code_version
    )


def test_a_second_run_reuses_everything(first_run):
    workspace, first = first_run
    second = workspace.run()
    assert (second.built, sorted(second.reused)) == ([], sorted(first.built))


def test_a_failed_check_keeps_the_last_version_and_blocks_a_downstream_only_run(first_run):
    workspace, _ = first_run
    root = workspace.root
    before = workspace.table("lab.features")
    create_plugin_workspace(root, FEATURE.format(-1), extra_features=["mine"])
    with pytest.raises(RunFailedError, match="mine reads the future"):
        workspace.run("lab/models/vol-table")
    assert workspace.table("lab.features").equals(before)
    assert search_mlflow_runs(root, asset="lab/features")[0].info.status == "FAILED"
    with open_instance(root) as instance:
        key = dg.AssetCheckKey(dg.AssetKey(["lab", "features"]), "causality")
        assert not instance.get_latest_asset_check_evaluation_record(key).evaluation.passed
    assert "lab/features failed" in workspace.report("lab").outdated

    graph = WorkspaceGraph(root)
    with pytest.raises(RunFailedError, match="lab/features failed when it last ran"):
        materialize_steps(graph, graph.steps, only=[graph.get_study_steps("lab").predictions])
    create_plugin_workspace(root, FEATURE.format(1), extra_features=["mine"])
    assert workspace.run("lab/features").built == []
    assert workspace.report("lab").outdated is None
