"""Time every command, Python call and explorer page on a tiny workspace and on three large ones.

    python benchmarks/wide.py [WORKSPACE...] [--share 0.5]

Commands are timed whole, in a new process. `--share` scales the symbols or the models, to show how time grows.
"""

import argparse
import html
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import harness
import polars as pl
import yaml

import purgeline
from purgeline.warehouse.simulation.market import Market, write_market

DAY = timedelta(days=1)


@dataclass(frozen=True)
class BenchmarkCase:
    market: Market
    study: dict[str, Any] = field(default_factory=dict)


def build_cases(size_factor: float) -> dict[str, BenchmarkCase]:
    lab = {"recipe": "quantile-lab", "models": ["vol-table", "lightgbm"], "controls": []}
    sweep_models = [
        {"name": f"m{seed}", "type": "lightgbm", "params": {"num_leaves": 3 + seed}}
        for seed in range(round(37 * size_factor))
    ]
    daily = {"horizons": [1, 5], "stride": 1, "fit_stride": 5}
    return {
        "tiny": BenchmarkCase(Market(symbols=2, days=60, seed=11), lab),
        "daily": BenchmarkCase(
            Market(symbols=round(500 * size_factor), interval=DAY, days=1090, calendar="XNYS", seed=12), lab | daily
        ),
        "minute": BenchmarkCase(
            Market(symbols=round(100 * size_factor), interval=timedelta(minutes=1), days=120, seed=13),
            {"recipe": "minute-direction", "models": ["reversal", "lightgbm"], "split": {"holdout": 0.1}},
        ),
        "models": BenchmarkCase(
            Market(symbols=2, days=120, seed=14), lab | {"models": [*lab["models"], *sweep_models]}
        ),
    }


def write_workspace(root: Path, case: BenchmarkCase) -> Callable[[], None]:
    """Write the workspace for `case` without its last day, and return a function that adds that day's file."""
    write_market(case.market, root / "all")
    (root / "data").mkdir()
    cutoff = pl.scan_parquet(root / "all" / "SIM1.parquet").select(pl.max("ts")).collect().item() - DAY
    last_day_bars = []
    for path in (root / "all").iterdir():
        bars = pl.read_parquet(path)
        bars.filter(pl.col("ts") <= cutoff).write_parquet(root / "data" / path.name)
        last_day_bars.append(bars.filter(pl.col("ts") > cutoff))
    shutil.rmtree(root / "all")
    dataset = {"files": "data/*.parquet", "simulated": True} | case.market.model_dump(
        mode="json", include={"interval", "calendar"}
    )
    settings = {"datasets": {"sim": dataset}, "studies": {"lab": case.study | {"dataset": "sim", "serve": "lightgbm"}}}
    (root / "purgeline.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    return lambda: pl.concat(last_day_bars).write_parquet(root / "data" / "late.parquet")


def time_commands(root: Path, add_last_day: Callable[[], None]) -> Iterator[tuple[str, harness.Measurement]]:
    def time_command(*arguments: object) -> harness.Measurement:
        return harness.run_command("-m", "purgeline", "--workspace", root, *arguments)

    yield "`--help`", time_command("--help")
    (root / "new").mkdir()
    yield "`init`", time_command("init", "--files", root / "data" / "*.parquet", "--workspace", root / "new")
    yield "`run`, cold", time_command("run")
    yield "`run`, unchanged", time_command("run")
    add_last_day()
    yield "`run --dry-run`, a new day", time_command("run", "--dry-run")
    yield "`forecast`", time_command("forecast", "lab")
    yield "`run`, a new day", time_command("run")
    yield (
        "`sql`, the bars by symbol",
        time_command("sql", "SELECT symbol, count(*), max(close) FROM sim.bars GROUP BY ALL"),
    )
    yield "`sql`, the metrics", time_command("sql", "SELECT * FROM lab.metrics WHERE slice IS NULL AND horizon IS NULL")
    yield "`report`", time_command("report", "lab")
    yield "`report --bundle`", time_command("report", "lab", "--bundle")
    yield (
        "`compare`",
        time_command("compare", "lab", "lightgbm", purgeline.open(root).report("lab").leaderboard[-1, "model"]),
    )
    row_arguments = ("--model", "lightgbm", "--symbol", "SIM1")
    yield "`trace`", time_command("trace", "lab", *row_arguments, "--origin", find_last_origin(root))
    yield (
        "`trace --verify`",
        time_command("trace", "lab", *row_arguments, "--origin", find_last_origin(root), "--verify"),
    )
    yield "`trace --bar`", time_command("trace", "lab", *row_arguments, "--bar", find_previous_bar(root))
    yield "`verify`", time_command("verify")
    yield "`gc`", time_command("gc")
    yield "`holdout`", time_command("holdout", "lab", "--model", "lightgbm", "--reason", "a benchmark")


def find_last_origin(root: Path) -> str:
    query = "SELECT max(origin) FROM lab.splits WHERE role = 'validation' AND symbol = 'SIM1'"
    return purgeline.open(root).sql(query).item().isoformat()


def find_previous_bar(root: Path) -> str:
    return (
        purgeline.open(root)
        .sql(f"SELECT max(ts) FROM sim.bars WHERE symbol = 'SIM1' AND ts < '{find_last_origin(root)}'")
        .item()
        .isoformat()
    )


def time_api_calls(root: Path) -> Iterator[tuple[str, float]]:
    """Yield the duration of each Python API call when it is repeated, as in a notebook."""
    workspace = purgeline.open(root)
    origin = find_last_origin(root)
    api_calls: dict[str, Callable[[], object]] = {
        "Python `table`, the predictions": lambda: workspace.table("lab.predictions"),
        "Python `sql`": lambda: workspace.sql("SELECT count(*) FROM lab.features"),
        "Python `report`": lambda: workspace.report("lab"),
        "Python `trace`": lambda: workspace.trace("lab", model="lightgbm", symbol="SIM1", origin=origin),
        "Python `forecast`": lambda: workspace.forecast("lab"),
        "Python `run`, unchanged": workspace.run,
    }
    for name, call in api_calls.items():
        call()
        started = time.perf_counter()
        call()
        yield name, time.perf_counter() - started


def time_explorer_pages(root: Path) -> Iterator[tuple[str, float]]:
    """Yield the load time of each kind of explorer page, following the first link to it."""
    from starlette.testclient import TestClient

    from purgeline.explorer.app import create_explorer_app

    client = TestClient(create_explorer_app(root), base_url="http://127.0.0.1")
    pending_urls = ["/"]
    visited_routes = set()
    while pending_urls:
        url = pending_urls.pop(0)
        if (route := re.sub(r"(models|figures)/.*", r"\1/...", urlsplit(url).path)) not in visited_routes:
            visited_routes.add(route)
            started = time.perf_counter()
            page = client.get(url).raise_for_status()
            yield f"Explorer `{route}`", time.perf_counter() - started
            pending_urls += map(html.unescape, re.findall(r'(?:href|src)="(/[^"]*)"', page.text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="WORKSPACE", help=f"among {', '.join(build_cases(1))}; by default all"
    )
    parser.add_argument("--share", type=float, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the workspaces")
    options = parser.parse_args()
    table = {}
    names = options.names or list(build_cases(1))
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            root = (options.keep or Path(directory)) / name
            peak = 0.0
            for operation, measurement in time_commands(root, write_workspace(root, build_cases(options.share)[name])):
                table.setdefault(operation, {})[name] = f"{measurement.seconds:.2f}"
                peak = max(peak, measurement.peak_gb)
            for operation, seconds in (*time_api_calls(root), *time_explorer_pages(root)):
                table.setdefault(operation, {})[name] = f"{seconds:.2f}"
            table.setdefault("Peak memory of any command, GB", {})[name] = f"{peak:.1f}"
    print("| Seconds |", " | ".join(names), "|\n|---" + "|---:" * len(names) + "|")
    for operation, cells in table.items():
        print("|", operation, "|", " | ".join(cells.get(name, "") for name in names), "|")


if __name__ == "__main__":
    main()
