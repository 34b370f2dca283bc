"""Shared test helpers that create bars and workspaces, build assets and run the CLI."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from textwrap import dedent
from uuid import uuid4

import polars as pl
import yaml

import purgeline
from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import Context
from purgeline.warehouse.bar_series import iter_bar_series
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, write_market
from purgeline.warehouse.timestamps import MINUTE, to_microseconds
from purgeline.workspace.graph import WorkspaceGraph

START = datetime(2024, 1, 1, tzinfo=UTC)
CALENDAR_15M = ContinuousCalendar(15 * MINUTE)


def parse_utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def make_bars(closes, symbol="A", start=START, interval=timedelta(minutes=15), **columns):
    """Return flat bars at `closes`, one per `interval` from `start`. A close of None is a missing bar."""
    prices = pl.Series(closes, dtype=pl.Float64)
    timestamps = [start + index * interval for index in range(len(closes))]
    values = dict.fromkeys(["open", "high", "low", "close"], prices) | {"volume": [1.0] * len(closes)}
    values |= {name: pl.Series(column, dtype=pl.Float64) for name, column in columns.items()}
    return pl.DataFrame({"symbol": symbol, "ts": timestamps} | values).drop_nulls("close")


def make_bar_series(bars, calendar=CALENDAR_15M, before=0, after=0):
    """Return the `BarSeries` of the first symbol in `bars`, padded by `before` and `after` slots."""
    block_slots = calendar.get_slot_range(to_microseconds(bars["ts"].min()), to_microseconds(bars["ts"].max()) + 1)
    return next(
        iter_bar_series(bars, calendar, range(block_slots.start - before, block_slots.stop + after), block_slots)
    )


def configure_workspace(root, **settings):
    """Write `settings` to `purgeline.yaml` in `root`, and open the workspace."""
    root.mkdir(parents=True, exist_ok=True)
    (root / "purgeline.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return purgeline.open(root)


def create_simulated_workspace(root, market=None, dataset=(), plugins=(), **study):
    """Return a workspace with the study `lab` on the simulated dataset `sim`. Existing bars in `root` are reused."""
    market = market or Market(days=60)
    if not (root / "data").exists():
        write_market(market, root / "data")
    market_settings = market.model_dump(mode="json", include={"interval", "calendar"})
    dataset_settings = {"files": "data/*.parquet", "simulated": True, "allow_shrink": True}
    dataset_settings |= market_settings | dict(dataset)
    study_settings = {"recipe": "quantile-lab", "dataset": "sim", "models": ["vol-table"], "controls": []} | study
    return configure_workspace(
        root,
        datasets={"sim": dataset_settings},
        studies={"lab": study_settings},
        **({"plugins": plugins} if plugins else {}),
    )


def create_plugin_workspace(root, source, **study):
    """Return `create_simulated_workspace` with a plugin file that contains `source`."""
    root.mkdir(parents=True, exist_ok=True)
    (root / "mine.py").write_text("import numpy as np\nimport polars as pl\nimport purgeline\n" + dedent(source))
    return create_simulated_workspace(root, plugins=["mine.py"], **study)


def edit_bars(path, when, **columns):
    """Rewrite the Parquet file at `path`, setting `columns` in the rows where `when` is true."""
    expressions = {name: pl.when(when).then(value).otherwise(name) for name, value in columns.items()}
    pl.read_parquet(path).with_columns(**expressions).write_parquet(path)


def build_assets(workspace, *names):
    """Run the steps selected by `names` without Dagster or MLflow, and return the blocks built per asset key."""
    graph = WorkspaceGraph(workspace.root)
    context = Context(graph.root, uuid4().hex, graph.context.hub, "cpu")
    block_counts = {}
    for step in graph.select_steps(names):
        context.store.retire_assets(step.key.partition("/")[0], [graph_step.key for graph_step in graph.steps])
        planned = lifecycle.plan_step(context, step)
        list(lifecycle.build_missing_blocks(context, step, planned.plans))
        outcome = lifecycle.run_asset_checks(context, step, planned)
        if outcome.errors:
            context.store.save_rejected_manifest(outcome.manifest)
            raise DataError(f"{step.key}: {' '.join(outcome.errors)}")
        lifecycle.publish_manifest(context, step, outcome.manifest, None)
        block_counts[step.key] = outcome.built_count
    return {key: count for key, count in block_counts.items() if count}


def run_cli(*arguments, cwd=None, **environment):
    """Run the `purgeline` command with `arguments` in a subprocess, with `environment` added to its variables."""
    command = [sys.executable, "-m", "purgeline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
