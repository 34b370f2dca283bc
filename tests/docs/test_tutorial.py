"""Runs the files and commands of docs/tutorial.md exactly as the page shows them."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import purgeline
from helpers.builders import build_assets
from purgeline.cli import app
from purgeline.warehouse.errors import DataError

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
CODE_BLOCKS = re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL)


def run_command(command):
    program, *arguments = shlex.split(command)
    if program == "python":
        runpy.run_path(*arguments)
        return ""
    assert program == "purgeline"
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_tutorial_commands_print_the_documented_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PURGELINE_WORKSPACE", raising=False)
    for language, title, text in CODE_BLOCKS:
        if title:
            Path(title).write_text(text)
        elif language == "sh":
            output = "".join(map(run_command, text.splitlines()))
        else:
            for expected_fragment in re.split(r"\s*…\s*|\n", text):
                assert expected_fragment in output
    assert (tmp_path / "bundles" / "lab" / "manifest.json").exists()

    assert "`.rolling_mean(32, center=True)`" in PAGE
    Path("mine.py").write_text(Path("mine.py").read_text().replace("32, min_samples=16", "32, center=True"))
    with pytest.raises(DataError, match="recent_range"):
        build_assets(purgeline.open(), "lab/features")
