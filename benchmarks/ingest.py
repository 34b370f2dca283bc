"""Benchmark the ingestion of simulated minute bars from CSV against a bare Polars copy of the same files to Parquet.

    python benchmarks/ingest.py --bars 36_000_000

Each implementation runs in its own process, and is timed from after its imports. The ingest is all of a dataset's steps
with their hashes and checks, without Dagster and MLflow.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pandera.polars  # noqa: F401
import polars as pl

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import Context
from purgeline.assets.pipeline.dataset import build_dataset_steps
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.warehouse.ingest.settings import Dataset

MINUTE = timedelta(minutes=1)


def write_csv(root: Path, bar_count: int, one_file: bool) -> None:
    from purgeline.warehouse.simulation.market import Market, simulate

    symbol_count = -(-bar_count // 1_000_000)
    day_count = -(-bar_count // symbol_count // 1440)
    market = Market(symbols=symbol_count, interval=MINUTE, days=day_count, start=datetime(2023, 1, 1, tzinfo=UTC))
    for rows in simulate(market):
        with (root / f"{'all' if one_file else rows[0, 'symbol']}.csv").open("ab") as file:
            rows.write_csv(file, include_header=not file.tell(), float_precision=4, datetime_format="%F %T")


def copy_to_parquet(root: Path) -> int:
    for path in root.glob("*.csv"):
        pl.scan_csv(path).sink_parquet(path.with_suffix(".parquet"))
    return pl.scan_parquet(root / "*.parquet").select(pl.len()).collect().item()


def ingest_dataset(root: Path) -> int:
    context = Context(root, "benchmark", BackboneHub(root, None))
    steps = build_dataset_steps("simulated", Dataset(files=("*.csv",), interval=MINUTE, simulated=True))
    for step in steps.all_steps:
        planned = lifecycle.plan_step(context, step)
        list(lifecycle.build_missing_blocks(context, step, planned.plans))
        outcome = lifecycle.run_asset_checks(context, step, planned)
        assert not outcome.errors, outcome.errors
        lifecycle.publish_manifest(context, step, outcome.manifest, None)
    return context.get_current_manifest(steps.bars).rows


def measure_call(function: Callable[[Path], int], root: Path) -> tuple[int, float, float, float]:
    """Run `function`, and return its bar count, wall seconds, CPU seconds, and the process's peak memory in GB."""
    wall = time.perf_counter()
    cpu = time.process_time()
    bar_count = function(root)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return bar_count, time.perf_counter() - wall, time.process_time() - cpu, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bars", type=int, default=36_000_000)
    parser.add_argument("--one-file", action="store_true", help="all symbols in one file, not a million bars in each")
    options = parser.parse_args()
    spawn_context = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, spawn_context, max_tasks_per_child=1) as pool:
        root = Path(directory)
        pool.submit(write_csv, root, options.bars, options.one_file).result()
        print(f"{sum(path.stat().st_size for path in root.iterdir()) / 1e9:.2f} GB of CSV")
        results = {}
        for name, function in (
            ("bare copy", copy_to_parquet),
            ("ingest", ingest_dataset),
            ("unchanged run", ingest_dataset),
        ):
            bar_count, wall, cpu, peak = results[name] = pool.submit(measure_call, function, root).result()
            print(f"{name:14}{bar_count:12,} bars {wall:7.1f} s wall {cpu:7.1f} s CPU {peak:6.2f} GB peak", flush=True)
    wall, cpu = (results["ingest"][index] / results["bare copy"][index] for index in (1, 2))
    print(f"ingest / bare copy: {wall:.2f}x wall, {cpu:.2f}x CPU")


if __name__ == "__main__":
    main()
