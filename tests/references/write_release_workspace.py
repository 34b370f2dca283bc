"""Write the sample workspace of the installed release, for `tests/test_upgrade.py`.

    python tests/references/write_release_workspace.py tests/references/workspace-0.2.1.tar.xz

Run it once for each release that changes what is stored, and never rewrite an archive. It uses only the documented
interface. The archive holds the workspace and `expected/`, with the tables and counts that the release reported.
"""

import json
import os
import sys
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import purgeline
from purgeline.warehouse.simulation.market import Market, write_market

STUDIES = ("network", "trees", "plugin")
WORKSPACE = """\
plugins: [mine.py]
schedule: {{refit: 7d}}
datasets:
  sim: {{files: data/*.parquet, interval: 1h, simulated: true}}
studies:
  network: &study
    recipe: quantile-lab
    dataset: sim
    horizons: [1, 4]
    controls: []
    models: [{{name: location-scale, params: {{epochs: 2}}}}, {{name: vol-table, params: {{buckets: {buckets}}}}}]
    serve: location-scale
  trees:
    <<: *study
    models: [{{name: lightgbm, params: {{n_estimators: 5, min_child_samples: 50}}}}]
    serve: lightgbm
  plugin:
    <<: *study
    extra_features: [range_24]
    models: [scaled-quantiles]
    serve: scaled-quantiles
"""
PLUGIN = '''\
import numpy as np
import polars as pl

import purgeline


@purgeline.feature(lookback=24)
def range_24(bars):
    """The mean log range of the last 24 bars."""
    return (pl.col("high") / pl.col("low")).log().rolling_mean(24, min_samples=1)


@purgeline.model("scaled-quantiles")
class ScaledQuantiles(purgeline.ArrayModel):
    """Training quantiles in units of the recent range."""

    def fit(self, fit, stop):
        scaled = fit.target / fit.inputs.feature("range_24")[:, None]
        self.state = {"quantiles": np.nanquantile(scaled, self.task.levels, axis=0).T}

    def predict(self, inputs):
        return purgeline.Forecast(quantiles=inputs.feature("range_24")[:, None, None] * self.state["quantiles"])
'''


def write_workspace(root, expected_directory):
    write_market(Market(symbols=1, interval=timedelta(hours=1), days=120, outages=0), expected_directory)
    all_bars = pl.read_parquet(expected_directory / "SIM1.parquet")
    (root / "data").mkdir(parents=True)
    (root / "mine.py").write_text(PLUGIN)

    def run_until(day, buckets):
        end = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=day)
        all_bars.filter(pl.col("ts") < end).write_parquet(root / "data" / "SIM1.parquet")
        (root / "purgeline.yaml").write_text(WORKSPACE.format(buckets=buckets))
        purgeline.open(root).run()

    run_until(100, buckets=3)
    run_until(100, buckets=4)
    workspace = purgeline.open(root)
    workspace.holdout("network", "location-scale", "The final model")
    workspace.holdout("plugin", "scaled-quantiles", "The plugin", again=True)
    run_until(116, buckets=4)
    for study, version in zip(STUDIES, (2, 1, 3), strict=True):
        workspace.rollback(study, version)
    run_until(117, buckets=4)

    # Unused blocks and the reports' figures would triple the archive's size.
    workspace.gc(grace="0m")
    for pattern in ("*.png", "*.html"):
        for path in (root / ".purgeline").rglob(pattern):
            path.unlink()

    for study in STUDIES:
        for table in ("folds", "forecasts", "metrics"):
            workspace.table(f"{study}.{table}").write_parquet(expected_directory / f"{study}.{table}.parquet")
    verdicts = {study: workspace.report(study).verdict for study in STUDIES}
    (expected_directory / "verdicts.json").write_text(json.dumps(verdicts, indent=2))


def main():
    os.environ["LOGNAME"] = "ada"
    with TemporaryDirectory() as directory:
        write_workspace(Path(directory, "workspace"), Path(directory, "expected"))
        with tarfile.open(sys.argv[1], "x:xz", preset=9) as archive:
            for name in ("workspace", "expected"):
                archive.add(Path(directory, name), name)


if __name__ == "__main__":
    main()
