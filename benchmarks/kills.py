"""Kill runs at random times, and check that a rerun produces the same tables as an uninterrupted run.

    python benchmarks/kills.py [KILLS] [SEED]

The study is a small one on a simulated market. Every third kill hits a first run, and the others a nightly run with
new bars and a corrected old one. Each is a SIGKILL. The libraries are imported beforehand, so that it lands in the
run itself. After it, and before the rerun, every table must be readable and `verify` must find no error.
"""

import math
import multiprocessing
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import polars as pl
import psutil
import yaml

import purgeline
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.simulation.market import Market, simulate

SETTINGS = {
    "datasets": {"sim": {"files": "SIM1.parquet", "interval": "1h", "simulated": True}},
    "studies": {"lab": {"recipe": "quantile-lab", "dataset": "sim", "models": ["vol-table"], "horizons": [1]}},
}
SETTINGS["studies"]["lab"] |= {"controls": [], "regimes": [], "costs_bps": [], "features": []}
# Timestamp columns, which differ between any two runs.
TIMESTAMP_COLUMNS = ("issued_at", "decided_at")
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    [
        "purgeline.orchestration.launcher",
        "mlflow",
        "mlflow.store.tracking.sqlalchemy_store",
        "matplotlib.figure",
        "pandera.polars",
        "arch.bootstrap",
        "pyarrow.parquet",
    ]
)


def _run_workspace(root: Path) -> None:
    purgeline.open(root).run()


def run_in_subprocess(root: Path, kill_after: float = math.inf) -> tuple[float, bool]:
    """Run the workspace at `root` in a child process, and kill it after `kill_after` CPU seconds.

    Returns the CPU seconds used and whether it was killed. CPU time is unaffected by other load on the machine.
    """
    process = PROCESS_CONTEXT.Process(target=_run_workspace, args=(root,))
    process.start()
    monitor = psutil.Process(process.pid)
    seconds = 0.0
    with suppress(psutil.NoSuchProcess):
        while process.is_alive() and (seconds := sum(monitor.cpu_times()[:2])) < kill_after:
            process.join(0.02)
    if was_killed := seconds >= kill_after:
        process.kill()
    process.join()
    if process.exitcode and not was_killed:
        raise RuntimeError(f"The run in {root} failed with exit code {process.exitcode}.")
    return seconds, was_killed


def read_tables(root: Path) -> dict[str, pl.DataFrame]:
    """Return every table of the workspace at `root`, and its ledger, without timestamps."""
    workspace = purgeline.open(root)
    ledger = read_ledger(root).entries
    tables = {name: workspace.table(name).drop(TIMESTAMP_COLUMNS, strict=False) for name in workspace.tables()}
    return tables | {"the ledger": pl.DataFrame([[entry.model_dump_json(exclude={"at"}) for entry in ledger]])}


def prepare_scenarios(directory: Path) -> Iterator[tuple[Path, float, dict[str, pl.DataFrame]]]:
    """Yield, for a first run and a nightly run: the initial workspace, the CPU seconds, and the expected tables."""
    (bars,) = simulate(Market(symbols=1, interval="1h", days=130))
    initial_bars = bars.filter(pl.col("ts") < bars["ts"].max() - timedelta(days=3))
    corrected = bars.with_columns(
        pl.col("close", "high") * pl.when(pl.int_range(pl.len()) == 900).then(1.01).otherwise(1)
    )
    (reference_root := directory / "uninterrupted").mkdir()
    (reference_root / "purgeline.yaml").write_text(yaml.safe_dump(SETTINGS))
    for name, rows in (("first run", initial_bars), ("night", corrected)):
        rows.write_parquet(reference_root / "SIM1.parquet")
        yield (
            shutil.copytree(reference_root, directory / name),
            run_in_subprocess(reference_root)[0],
            read_tables(reference_root),
        )


def run_kill_trials(directory: Path, kill_count: int, seed: int) -> Iterator[tuple[str, list[str]]]:
    """Yield, for each kill, a description of when it occurred and the errors found afterwards."""
    rng = random.Random(seed)
    (first_run, nightly_run) = prepare_scenarios(directory)
    root = directory / "killed"
    for index in range(kill_count):
        (initial_root, seconds, expected) = first_run if index % 3 == 2 else nightly_run
        was_killed = False
        while not was_killed:
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(initial_root, root)
            seconds, was_killed = run_in_subprocess(root, kill_time := rng.uniform(0, seconds))
        reused_count = sum(change.action == "reuse" for change in purgeline.open(root).dry_run())
        errors = [f"{error.path} was {error.problem}" for error in purgeline.open(root).verify().faults]
        read_tables(root)
        try:
            run_in_subprocess(root)
        except RuntimeError:
            errors.append("the rerun failed")
        actual = read_tables(root)
        differing_tables = [
            name
            for name in actual | expected
            if name not in actual.keys() & expected or not actual[name].equals(expected[name])
        ]
        yield (
            f"{initial_root.name} at {kill_time:.2f} s, with {reused_count} assets current",
            errors + [f"{name} differs" for name in differing_tables],
        )


def main(kill_count: int = 50, seed: int = 0) -> None:
    passed_count = 0
    with tempfile.TemporaryDirectory() as directory:
        for description, errors in run_kill_trials(Path(directory), kill_count, seed):
            print(f"{description}: {'; '.join(errors) or 'same tables'}", flush=True)
            passed_count += not errors
    print(f"{passed_count} of {kill_count} kills ended with the tables of an uninterrupted run.")
    sys.exit(passed_count < kill_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
