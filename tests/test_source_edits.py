"""Editing Purgeline's own source, in a copy of it, under a served study with a rollback and an open holdout."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.bar_feed import WEEKLY, SimulatedFeed
from helpers.builders import build_assets
from purgeline.ml.models.registry import MODELS
from purgeline.workspace.graph import WorkspaceGraph

ROOT = Path(__file__).parents[1]
BUILD = """
import json, sys
import purgeline
from helpers.builders import build_assets
assert purgeline.__file__.startswith(sys.argv[2])
workspace = purgeline.open(sys.argv[1])
built = build_assets(workspace)
assert workspace.trace("lab", table="forecasts", symbol="SIM1", origin="2024-03-10", verify=True).verification.agrees
print(json.dumps(built))
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    feed = SimulatedFeed(tmp_path_factory.mktemp("served"), WEEKLY)
    feed.run_nightly(60, refit=True)
    graph = WorkspaceGraph(feed.workspace.root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(
        graph.context, "vol-table", "The final model", again=False
    )
    feed.run_nightly(76, refit=True)
    graph.get_serving_model("lab").roll_back(graph.context, 2)
    feed.advance_to_day(77)
    build_assets(feed.workspace)
    return feed.workspace


def build_with_edited_source(workspace, directory, edit):
    """Build `workspace` with a copy of Purgeline in which `edit` has rewritten every module."""
    package = directory / "purgeline"
    shutil.copytree(ROOT / "dagster_project", package)
    for name in ("assets", "resources", "warehouse", "ml"):
        shutil.copytree(ROOT / name, package / name)
    for path in package.rglob("*.py"):
        path.write_text(edit(path.read_text()))
    environment = os.environ | {"PYTHONPATH": f"{directory}:{ROOT / 'tests'}", "XDG_CACHE_HOME": str(directory)}
    command = [sys.executable, "-c", BUILD, workspace.root, directory]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def read_records(workspace):
    paths = [workspace.root / "purgeline.lock", *(workspace.root / "records").rglob("*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_a_comment_in_every_module_rebuilds_nothing(workspace, tmp_path):
    assert build_with_edited_source(workspace, tmp_path, lambda source: f"# A comment.\n{source}") == {}


def test_renaming_a_model_class_changes_no_record(workspace, tmp_path):
    model_class, records = MODELS["regime-table"], read_records(workspace)
    assert f"class {model_class.__name__}(" in inspect.getsource(model_class)
    # A name after a dot is the class's `type_id`, which a rename leaves alone.
    pattern = re.compile(rf"(?<![.\w]){model_class.__name__}\b")
    built = build_with_edited_source(workspace, tmp_path, lambda source: pattern.sub("RenamedModel", source))
    assert "lab/models/vol_table" in built
    assert read_records(workspace) == records
    assert workspace.table("lab.folds").filter(state="serving")["version"].item() == 2
    assert "vol-table" in workspace.table("lab.metrics").filter(role="holdout")["model"]
