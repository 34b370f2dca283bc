"""Harness of the comparative benchmarks. It uses only the standard library, so any environment can import it."""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TABLE_HEADER = "| Work | Beside | Ours | Theirs | Ratio | Target | Peak GB | Same answer |\n" + "|---" * 8 + "|"


@dataclass(frozen=True)
class Measurement:
    """The timed seconds of one implementation, the peak memory of its process, and its output."""

    seconds: float
    peak_gb: float
    output: Any = None


def run_isolated(function: Callable[..., tuple[float, Any]], *arguments: object) -> Measurement:
    """Run `function` in a new process. It must return its timed seconds and its output."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_call, function, *arguments).result()


def _measure_call(function: Callable[..., tuple[float, Any]], *arguments: object) -> Measurement:
    seconds, output = function(*arguments)
    return Measurement(seconds, _get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)), output)


def run_command(*arguments: object, python: object = sys.executable) -> Measurement:
    """Time a Python process with `arguments`, including start-up. The measurement's output is its stdout."""
    started = time.perf_counter()
    with subprocess.Popen([str(python), *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, arguments))} failed with wait status {status}.")
    return Measurement(time.perf_counter() - started, _get_peak_gigabytes(usage), output)


def run_peer_script(name: str, *arguments: object) -> Measurement | None:
    """Run a script in the environment `$PURGELINE_PEERS/<name>`, or return None if that is not installed.

    The last line that the script prints must be the JSON array [seconds, output].
    """
    python = Path(os.environ.get("PURGELINE_PEERS", ".peers"), name, "bin", "python")
    if not python.exists():
        return None
    measurement = run_command(*arguments, python=python)
    seconds, output = json.loads(measurement.output.splitlines()[-1])
    return Measurement(seconds, measurement.peak_gb, output)


def report_comparison(
    workload: str,
    baseline_name: str,
    target_speedup: float,
    measurement: Measurement,
    baseline: Measurement,
    comparison: str,
    outputs_match: bool,
) -> None:
    """Print one row of the results table, and exit with an error unless `outputs_match`.

    `comparison` describes how the two outputs were compared.
    """
    cells = [
        workload,
        baseline_name,
        f"{measurement.seconds:.3g} s",
        f"{baseline.seconds:.3g} s",
        f"{baseline.seconds / measurement.seconds:.3g}x",
    ]
    print(
        "|",
        " | ".join([*cells, f"{target_speedup:g}x", f"{measurement.peak_gb:.1f} / {baseline.peak_gb:.1f}", comparison]),
        "|",
        flush=True,
    )
    if not outputs_match:
        sys.exit(f"{workload}: the outputs of the two implementations differ ({comparison}).")


def report_not_measured(workload: str, baseline_name: str, target_speedup: float, reason: str) -> None:
    """Print a table row for a `workload` that was skipped for `reason`."""
    print(f"| {workload} | {baseline_name} | | | not measured: {reason} | {target_speedup:g}x | | |", flush=True)


def _get_peak_gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
