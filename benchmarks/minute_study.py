"""Benchmark the minute study on simulated bars, from files to report, against `minute_plain.py`.

    python benchmarks/minute_study.py --bars 36000000

Each implementation is timed as a whole process, with the same files, features, split and LightGBM settings.
"""

import argparse
import json
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import harness

import purgeline
from purgeline.warehouse.simulation.market import Market, write_market

BARS_PER_SYMBOL = 1_800_000
WORKSPACE = """\
datasets:
  simulated: {files: data/*.parquet, interval: 1m, simulated: true}
studies:
  minute: {recipe: minute-direction, dataset: simulated, models: [lightgbm]}
"""


def build_market(bar_count: int) -> Market:
    """Return a simulated market of `bar_count` bars, whose reversal signal is about as strong as in real data."""
    symbol_count = max(2, round(bar_count / BARS_PER_SYMBOL))
    day_count = round(bar_count / symbol_count / 1440)
    return Market(symbols=symbol_count, days=day_count, interval=timedelta(minutes=1), signal=-0.015, memory=30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bars", type=int, default=36_000_000)
    bar_count = parser.parse_args().bars
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_market(build_market(bar_count), root / "data")
        (root / "purgeline.yaml").write_text(WORKSPACE, encoding="utf-8")
        # Flush the files now, so that the first measurement does not include the writeback.
        os.sync()
        measurement = harness.run_command("-m", "purgeline", "run", "--workspace", root)
        baseline = harness.run_command(Path(__file__).with_name("minute_plain.py"), root / "data")
        query = """SELECT value, low, high, n FROM minute.metrics WHERE model = 'lightgbm' AND metric = 'accuracy'
                   AND role = 'validation' AND fold IS NULL AND horizon IS NULL AND slice IS NULL"""
        accuracy, low, high, row_count = purgeline.open(root).sql(query).row(0)
    baseline_scores = json.loads(baseline.output)
    print(
        f"The script's LightGBM fit took {baseline_scores['fit_seconds']:.1f} s, for {baseline_scores['trees']} trees."
    )
    outputs_match = abs(row_count - baseline_scores["rows"]) <= row_count / 100 and (
        low is None or low <= baseline_scores["accuracy"] <= high
    )
    comparison = f"accuracy {accuracy:.2%} and {baseline_scores['accuracy']:.2%}"
    workload = f"Minute study, files to report, {bar_count / 1e6:g}M bars"
    harness.report_comparison(
        workload, "a pandas and LightGBM script", 1.5, measurement, baseline, comparison, outputs_match
    )


if __name__ == "__main__":
    main()
