"""Measure the latency of `purgeline trace`, including start-up, and the report's size, on the minute study's workspace.

    python benchmarks/trace.py --bars 36000000

It exits with an error if the median trace takes a second, or the report 10 MB.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
from minute_study import WORKSPACE, build_market

import purgeline
from purgeline.warehouse.simulation.market import write_market

MAX_SECONDS = 1.0
MAX_REPORT_BYTES = 10_000_000


def measure_traces(root: Path, row_count: int) -> bool:
    """Print the timings for `row_count` random predictions, and return whether both targets were met."""
    workspace = purgeline.open(root)
    sample = workspace.table("minute.predictions").filter(model="lightgbm").sample(row_count, seed=0)
    row_keys = sample.select("symbol", "origin").rows()
    arguments_by_query = {
        "A prediction": [("--symbol", symbol, "--origin", origin) for symbol, origin in row_keys],
        "A bar's readers": [("--symbol", symbol, "--bar", origin) for symbol, origin in row_keys[:3]],
        "A metric's worst rows": [("--metric", "accuracy")] * 3,
        "A prediction, verified": [
            ("--symbol", symbol, "--origin", origin, "--verify") for symbol, origin in row_keys[:3]
        ],
    }
    command = "-m", "purgeline", "trace", "minute", "--model", "lightgbm", "--workspace", root
    seconds = {
        name: [harness.run_command(*command, *arguments).seconds for arguments in runs]
        for name, runs in arguments_by_query.items()
    }
    for symbol, origin in row_keys:
        started = time.perf_counter()
        workspace.trace("minute", model="lightgbm", symbol=symbol, origin=origin)
        seconds.setdefault("A prediction, in a running Python", []).append(time.perf_counter() - started)
    print("| Trace | Median | Slowest | Runs |\n|---|---|---|---|")
    for name, durations in seconds.items():
        print(f"| {name} | {statistics.median(durations):.2f} s | {max(durations):.2f} s | {len(durations)} |")
    report_bytes = workspace.report("minute").path.stat().st_size
    bar_count = workspace.sql("SELECT count(*) FROM simulated.bars").item()
    print(f"The report is {report_bytes / 1e6:.2f} MB, for {bar_count:,} bars.")
    return statistics.median(seconds["A prediction"]) < MAX_SECONDS and report_bytes < MAX_REPORT_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bars", type=int, default=36_000_000)
    parser.add_argument("--rows", type=int, default=20, help="how many random predictions to trace")
    parser.add_argument("--workspace", type=Path, help="keep the workspace here, and reuse one that is there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = options.workspace or Path(directory)
        if not (root / "data").exists():
            write_market(build_market(options.bars), root / "data")
            (root / "purgeline.yaml").write_text(WORKSPACE, encoding="utf-8")
        harness.run_command("-m", "purgeline", "run", "--workspace", root)
        if not measure_traces(root, options.rows):
            sys.exit(
                f"The median trace must take under {MAX_SECONDS} s, and the report under {MAX_REPORT_BYTES:,} bytes."
            )


if __name__ == "__main__":
    main()
