"""The version and the reloading of plugins that import local modules."""

import sys

import pytest

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.assets.steps.training.model_identity import compute_configuration_id
from purgeline.plugins import load_plugins
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.store.code_version import get_plugin_version
from purgeline.warehouse.store.hashing import compute_digest, compute_file_digest
from purgeline.workspace.graph import WorkspaceGraph

PLUGIN = """
import importlib, json, sys
from pathlib import Path
import numpy, purgeline
{module_level}
@purgeline.feature(lookback=0)
def mine(bars):
    {function_level}
    return FACTOR
"""


@pytest.fixture(autouse=True)
def restore_import_state(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    load_plugins(tmp_path, [])


def write_files(root, sources):
    for name, source in sources.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)


def load_version_and_value(root):
    compute = load_plugins(root, ["mine.py"]).features["mine"].compute
    return get_plugin_version(compute), compute.__wrapped__(None)


@pytest.mark.parametrize(
    ("module_level", "function_level", "edited_file"),
    [
        ("from factors import FACTOR", "", "factors.py"),
        ("", "from factors import FACTOR", "factors.py"),
        ("from indirect import FACTOR", "", "factors.py"),
        ("", "from package.outer import FACTOR", "package/inner.py"),
        ("", "from namespace.nested import factors; FACTOR = factors.FACTOR", "namespace/nested/factors.py"),
        ("", "FACTOR = importlib.import_module('factors').FACTOR", "factors.py"),
        ("FACTOR = importlib.import_module('FACTORS'.lower()).FACTOR", "", "factors.py"),
        ("sys.path.insert(0, str(Path(__file__).parent / 'lib'))", "from factors import FACTOR", "lib/factors.py"),
    ],
)
def test_editing_an_imported_module_changes_version_and_value(tmp_path, module_level, function_level, edited_file):
    sources = {
        "mine.py": PLUGIN.format(module_level=module_level, function_level=function_level),
        "indirect.py": "from factors import FACTOR",
        "package/__init__.py": "",
        "package/outer.py": "from .inner import FACTOR",
    }
    results = []
    for factor in (2, 3, 2):
        write_files(tmp_path, sources | {edited_file: f"FACTOR = {factor}", "unused.py": f"# {len(results)}"})
        results.append(load_version_and_value(tmp_path))
    versions, values = zip(*results, strict=True)
    assert values == (2, 3, 2)
    assert versions[0] == versions[2] != versions[1]


def test_modules_of_one_name_belong_to_their_workspace_and_paths_do_not_count(tmp_path):
    plugin = PLUGIN.format(module_level="from factors import FACTOR", function_level="")
    results = []
    for name, factor in (("a", 2), ("b", 3), ("c", 2)):
        write_files(tmp_path / name, {"mine.py": plugin, "factors.py": f"FACTOR = {factor}"})
        results.append(load_version_and_value(tmp_path / name))
    assert [value for _, value in results] == [2, 3, 2]
    assert results[0] == results[2]


def test_a_plugin_without_local_imports_counts_by_its_file_alone(tmp_path):
    write_files(tmp_path, {"mine.py": PLUGIN.format(module_level="FACTOR = 2", function_level=""), "numpy.py": "1/0"})
    file_digest = compute_file_digest(tmp_path / "mine.py")
    assert load_version_and_value(tmp_path) == (compute_digest(file_digest, file_digest), 2)


def test_editing_a_module_rebuilds_the_feature_and_is_a_new_configuration(tmp_path):
    source = (
        "import factors\n@purgeline.feature(lookback=0)\ndef mine(bars): return np.full(bars.height, factors.FACTOR)"
    )
    model = {"name": "table", "type": "vol-table", "params": {"feature": "mine"}}
    workspace = create_plugin_workspace(tmp_path, source, market=Market(days=20, symbols=1), models=[model], stride=1)
    configuration_ids = []
    for factor in (2, 3):
        (tmp_path / "factors.py").write_text(f"FACTOR = {factor}.0")
        build_assets(workspace, "lab/models/table")
        assert workspace.table("lab.features")["mine"].drop_nulls().unique().to_list() == [factor]
        graph = WorkspaceGraph(tmp_path)
        fit = graph.get_study_steps("lab").predictions.fits["table"]
        manifest = graph.context.get_current_manifest(fit)
        configuration_ids.append(compute_configuration_id(fit.study, fit.model, manifest, ()))
    assert configuration_ids[0] != configuration_ids[1]
