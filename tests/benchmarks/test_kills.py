import importlib
from pathlib import Path

import pytest

import purgeline

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kill_results(tmp_path_factory):
    """The workspace after the last kill and its rerun, and the errors found after each kill."""
    directory = tmp_path_factory.mktemp("kills")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        results = list(importlib.import_module("kills").run_kill_trials(directory, kill_count=3, seed=1))
    return purgeline.open(directory / "killed"), results


def test_rerun_after_random_kill_matches_uninterrupted_run(kill_results):
    assert [errors for _, errors in kill_results[1]] == [[]] * 3, kill_results[1]


def test_up_to_date_run_restores_corrupt_copies_without_launching(kill_results, monkeypatch):
    workspace, _ = kill_results
    report_path = workspace.report("lab").path
    copy_path = next((workspace.root / ".purgeline" / "fits").rglob("part-0.parquet"))
    before = report_path.read_bytes(), copy_path.read_bytes()
    for path in (report_path, copy_path):
        path.write_bytes(b"torn")
    assert {workspace.root / fault.path for fault in workspace.verify().faults} == {report_path, copy_path}
    monkeypatch.setattr("purgeline.orchestration.launcher.materialize_steps", None)
    assert workspace.run().built == []
    assert (report_path.read_bytes(), copy_path.read_bytes()) == before
