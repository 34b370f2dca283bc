"""Recording runs in MLflow."""

import json
import math
import shutil
from pathlib import Path

from purgeline.resources.mlflow_paths import MLFLOW_DIRECTORY
from purgeline.resources.tracking import MlflowTracker, TrackingEntry


def test_a_copied_workspace_reads_old_runs_and_writes_new_ones_in_its_own_directory(tmp_path):
    original = MlflowTracker(tmp_path / "p%20q?" / MLFLOW_DIRECTORY, "")
    curves = {"loss": [(0, 3.0), (1, 0.5)]}
    entry = TrackingEntry("lab/x", {"p": "'é"}, {"t%": "1"}, {"nan": math.nan}, curves, [], {"a": [1]}, "It failed.")
    old_run_id = original.record_run(entry).id
    shutil.copytree(tmp_path / "p%20q?", tmp_path / "it's #2 %41")
    copy = MlflowTracker(tmp_path / "it's #2 %41" / MLFLOW_DIRECTORY, "")

    for run_id in (old_run_id, copy.record_run(entry).id):
        run = copy.client.get_run(run_id)
        assert (run.info.run_name, run.info.status, run.data.params) == ("lab/x", "FAILED", {"p": "'é"})
        assert (run.data.tags["t_"], run.data.tags["failure"]) == ("1", "It failed.")
        assert math.isnan(run.data.metrics["nan"])
        assert [(point.step, point.value) for point in copy.client.get_metric_history(run_id, "loss")] == curves["loss"]
        artifact_directory = Path.from_uri(run.info.artifact_uri)
        assert artifact_directory.is_relative_to(copy.directory)
        assert json.loads((artifact_directory / "materialization.json").read_text()) == {"a": [1]}
    assert [path.name for path in original.directory.glob("artifacts/lab/*")] == [old_run_id]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["it's #2 %41", "p%20q?"]
