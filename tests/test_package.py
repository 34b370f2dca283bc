import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import purgeline.api

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "dagster_project": "purgeline",
    **{name: f"purgeline/{name}" for name in ("assets", "resources", "warehouse", "ml")},
}


def test_the_wheel_holds_the_whole_tree_under_one_name(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    expected = {
        f"{package}/{path.relative_to(tmp_path / folder)}"
        for folder, package in FOLDERS.items()
        for path in (tmp_path / folder).rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_each_lower_bound_is_the_tested_release():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    tested = {canonicalize_name(line.split("==")[0]): line.split("==")[1] for line in lines if "==" in line}
    for requirement in map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        (bound,) = (Version(clause.version) for clause in requirement.specifier if clause.operator == ">=")
        assert bound.release[:2] == Version(tested[canonicalize_name(requirement.name)]).release[:2], requirement


def test_windows_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("purgeline.supported_systems.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(ValueError, match="WSL"):
        purgeline.open(tmp_path)
    script = "import sys; from purgeline.cli import main; sys.platform = 'win32'; main()"
    result = subprocess.run([sys.executable, "-c", script, "demo", tmp_path / "demo"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "WSL" in result.stderr
    assert not list(tmp_path.iterdir())
