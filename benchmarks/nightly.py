"""Benchmark a nightly run against a cold run, on a tenth of the history and on all of it.

    python benchmarks/nightly.py BTCUSDT.parquet [--stride N] [--models NAME...] [--nights N] [--keep DIR]

The file holds 15-minute bars: `ts, open, high, low, close, volume`. The study is `quantile-lab` at its quick size,
with amazon/chronos-bolt-tiny. Each figure times the real command in a new process, imports included. Each night adds
a day to the one file, so the whole file is read again.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import polars as pl
import yaml

DAY = timedelta(days=1)


def time_command(root: Path, *command: str) -> tuple[float, float]:
    """Run the Purgeline `command` on the workspace at `root`, and return its wall seconds and CPU seconds."""
    started = time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run([sys.executable, "-m", "purgeline", "-w", str(root), *command], capture_output=True)
    if process.returncode:
        sys.exit(process.stderr.decode())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_runs(root: Path, bars: pl.DataFrame, study: dict, night_count: int) -> dict[str, tuple[float, float]]:
    def write_bars_until(night: int) -> None:
        bars.filter(pl.col("ts") < end - (night_count + 1 - night) * DAY).write_parquet(root / "BTCUSDT.parquet")

    root.mkdir(parents=True)
    end = bars["ts"].dt.truncate("1d").max()
    settings = {"datasets": {"btc": {"files": "BTCUSDT.parquet", "interval": "15m"}}, "studies": {"lab": study}}
    (root / "purgeline.yaml").write_text(yaml.safe_dump(settings))
    write_bars_until(0)
    timings = {"cold run": time_command(root, "run"), "unchanged run": time_command(root, "run")}
    nightly_timings = []
    for night in range(1, night_count + 1):
        write_bars_until(night)
        nightly_timings.append(time_command(root, "run"))
    timings["new day"] = tuple(map(statistics.median, zip(*nightly_timings, strict=True)))
    write_bars_until(night_count + 1)
    return timings | {
        "dry run": time_command(root, "run", "--dry-run"),
        "forecast": time_command(root, "forecast", "lab"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--models", nargs="+", help="models to run instead of the recipe's")
    parser.add_argument("--nights", type=int, default=3, help="number of nightly runs; the median is reported")
    parser.add_argument("--keep", type=Path, help="a new directory for the workspaces")
    options = parser.parse_args()
    study = {"recipe": "quantile-lab", "dataset": "btc", "stride": options.stride}
    study |= {"models": options.models} if options.models else {}
    bars = pl.read_parquet(options.file)
    nightly_timings = []
    with tempfile.TemporaryDirectory() as directory:
        for name, history in (("tenth", bars.tail(bars.height // 10)), ("all", bars)):
            timings = measure_runs((options.keep or Path(directory)) / name, history, study, options.nights)
            print(f"{history.height:,} bars")
            for label, (wall, cpu) in timings.items():
                print(
                    f"  {label:14} {wall:7.1f} s  {cpu:7.1f} s of CPU  {wall / timings['cold run'][0]:6.1%}", flush=True
                )
            nightly_timings.append(timings["new day"])
    (wall, cpu), (long_wall, long_cpu) = nightly_timings
    print(
        f"With ten times the history a night costs {long_wall / wall:.2f} times as much ({long_cpu / cpu:.2f} in CPU)."
    )


if __name__ == "__main__":
    main()
