"""Measure the overhead of the asset checks on a cold run and on an unchanged one.

    python benchmarks/guards.py WORKSPACE [NAME...]

It runs a copy of the workspace's `purgeline.yaml` in a new directory, so the paths in it must be absolute.
The time of each check is measured inside the real run, imports included.
"""

import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from purgeline.assets.engine.step import AssetCheck, Step, UnpublishedVersion
from purgeline.warehouse.store.records import CheckResult
from purgeline.workspace.graph import WorkspaceGraph


def instrument_checks(step: Step, seconds_by_check: Counter[str]) -> None:
    """Wrap the checks of `step`, so that each adds its duration to `seconds_by_check`."""

    def wrap_check(asset_check: AssetCheck) -> Callable[[UnpublishedVersion], CheckResult]:
        def run_timed_check(candidate: UnpublishedVersion) -> CheckResult:
            started = time.perf_counter()
            result = asset_check.check(candidate)
            seconds_by_check[f"{step.key} {asset_check.name}"] += time.perf_counter() - started
            return result

        return run_timed_check

    timed_checks = [replace(asset_check, check=wrap_check(asset_check)) for asset_check in step.get_checks()]
    step.get_checks = lambda: timed_checks


def measure_run(title: str, root: Path, names: list[str]) -> None:
    started = time.perf_counter()
    seconds_by_check = Counter()
    from purgeline.orchestration.launcher import materialize_steps

    graph = WorkspaceGraph(root)
    for step in graph.steps:
        instrument_checks(step, seconds_by_check)
    materialize_steps(graph, graph.select_steps(names))
    total_seconds = time.perf_counter() - started
    check_seconds = seconds_by_check.total()
    overhead = check_seconds / (total_seconds - check_seconds)
    print(f"{title}: {total_seconds:.1f} s, of which checks {check_seconds:.2f} s. They add {overhead:.1%}.")
    for name, seconds in seconds_by_check.most_common(5):
        print(f"  {seconds:5.2f} s  {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(Path(sys.argv[1]) / "purgeline.yaml", directory)
        for title in ("Cold run", "Unchanged run"):
            measure_run(title, Path(directory), sys.argv[2:])
