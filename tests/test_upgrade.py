"""A workspace of each released format keeps its records under the present code. Never rewrite the archives."""

import json
import tarfile
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import purgeline
from helpers.builders import build_assets, edit_bars, parse_utc
from purgeline.orchestration.launcher import create_tracker
from purgeline.workspace.graph import WorkspaceGraph

ARCHIVE = Path(__file__).parent / "references" / "workspace-0.2.1.tar.xz"
STUDIES = ("network", "trees", "plugin")
RECORDS = ["purgeline.lock", "records/ledger.jsonl", *(f"records/forecasts/{s}/promotions.jsonl" for s in STUDIES)]


def extract_workspace(directory, with_cache=True):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, [item for item in archive if with_cache or ".purgeline" not in item.name])
    return purgeline.open(directory / "workspace")


def read_records(workspace):
    return {name: (workspace.root / name).read_bytes() for name in RECORDS}


def read_expected(workspace, table):
    return pl.read_parquet(workspace.root.parent / "expected" / f"{table}.parquet")


def list_holdout_models(workspace, study):
    return set(workspace.table(f"{study}.metrics").filter(role="holdout")["model"])


def get_serving_version(workspace, study):
    return workspace.table(f"{study}.folds").filter(state="serving")["version"].item()


@pytest.fixture(scope="module", params=[True, False], ids=["with cache", "without cache"])
def upgraded(request, tmp_path_factory):
    """The workspace after its first run, and its records before that run."""
    workspace = extract_workspace(tmp_path_factory.mktemp("upgrade"), request.param)
    records = read_records(workspace)
    workspace.run()
    return workspace, records


def test_the_first_run_changes_no_byte_of_the_lock_the_ledger_or_the_promotions(upgraded):
    workspace, records = upgraded
    assert read_records(workspace) == records
    assert not workspace.verify().faults


@pytest.mark.parametrize("study", STUDIES)
def test_the_versions_and_the_issued_forecasts_are_unchanged(upgraded, study):
    workspace, _ = upgraded
    for table in (f"{study}.folds", f"{study}.forecasts"):
        assert_frame_equal(workspace.table(table), read_expected(workspace, table), check_exact=True)
    assert get_serving_version(workspace, study) == {"network": 2, "trees": 1, "plugin": 3}[study]


@pytest.mark.parametrize("study", STUDIES)
def test_the_counts_of_trials_and_of_holdout_reads_are_unchanged(upgraded, study):
    workspace, _ = upgraded
    released = json.loads((workspace.root.parent / "expected" / "verdicts.json").read_text())[study][-1]
    assert "6 configurations" in released
    assert "2 reads" in released
    verdict = " ".join(workspace.report(study).verdict)
    assert "6 configurations" in verdict
    assert "2 reads" in verdict


@pytest.mark.parametrize(("study", "model"), [("network", "location-scale"), ("plugin", "scaled-quantiles")])
def test_the_holdout_stays_open_with_the_same_loss(upgraded, study, model):
    workspace, _ = upgraded
    expected, actual = (
        metrics.filter(role="holdout", model=model, metric="pinball")["value"].sort().to_list()
        for metrics in (read_expected(workspace, f"{study}.metrics"), workspace.table(f"{study}.metrics"))
    )
    assert expected
    assert actual == pytest.approx(expected, rel=1e-5)
    released_models = read_expected(workspace, f"{study}.metrics").filter(role="holdout")["model"]
    assert list_holdout_models(workspace, study) == set(released_models)


@pytest.mark.parametrize("study", STUDIES)
def test_a_forecast_that_each_version_issued_verifies(upgraded, study):
    workspace, _ = upgraded
    origins = read_expected(workspace, f"{study}.forecasts").group_by("version").agg(pl.max("origin"))["origin"]
    assert len(origins) > 1
    for origin in origins:
        assert workspace.trace(study, table="forecasts", origin=origin, verify=True).verification.agrees


@pytest.mark.parametrize("study", STUDIES)
def test_every_old_version_can_be_rolled_back_to_and_forecasts(upgraded, study):
    workspace, _ = upgraded
    for version in (1, 2, 3, 4):
        workspace.rollback(study, version)
        assert get_serving_version(workspace, study) == version
        assert workspace.forecast(study)["version"].unique().to_list() == [version]
    assert (
        create_tracker(WorkspaceGraph(workspace.root))
        .create_client()
        .get_model_version_by_alias(study, "champion")
        .version
        == 4
    )


def test_a_plugin_that_is_edited_with_the_upgrade_loses_its_holdout_and_its_versions(tmp_path):
    workspace = extract_workspace(tmp_path, with_cache=False)
    plugin = workspace.root / "mine.py"
    plugin.write_text(plugin.read_text().replace('* self.state["quantiles"]', '* 2 * self.state["quantiles"]'))
    build_assets(workspace, "plugin/holdout", "plugin/metrics")
    assert list_holdout_models(workspace, "plugin") == {"marginal"}
    with pytest.raises(ValueError, match="Version 2"):
        workspace.rollback("plugin", 2)


def test_a_training_bar_that_is_corrected_with_the_upgrade_closes_the_holdout(tmp_path):
    workspace = extract_workspace(tmp_path, with_cache=False)
    edit_bars(workspace.root / "data" / "SIM1.parquet", pl.col("ts") == parse_utc("2024-01-20"), close=pl.col("high"))
    build_assets(workspace, "plugin/holdout", "plugin/metrics")
    assert list_holdout_models(workspace, "plugin") == set()
