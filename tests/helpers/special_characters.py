"""A served study in which every user-supplied string contains HTML, SQL, LaTeX, Markdown or spreadsheet syntax."""

from datetime import timedelta
from functools import cache

import polars as pl

from helpers.builders import START, build_assets, configure_workspace
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.workspace.graph import WorkspaceGraph

MARKUP = '<x-evil onclick="1">\'; DROP TABLE t;--'
SYMBOLS = [f"../..\\{MARKUP}&a=b#c?%2F", r"=1+$\frac{$}_[a](b)|\input{x}"]
FILES = ["=a <x-evil>'\"&#%{$_$}.csv", "@b\\..\\[c](d)|`e`.csv"]
SECTORS = ["</td><x-evil>=a", "+$\\bad$"]
REASON = f"=cmd|' /C calc'!A0 {MARKUP} \\end{{table}} ![a](b)"
PLUGIN = f'''
import purgeline

@purgeline.feature(lookback=4, unit="<x-evil>")
def awkward(bars):
    r"""@SUM(1) {MARKUP} \\def *a* $"""
    return bars["close"].pct_change(4)
'''
DAYS = 50


def write_special_character_bars(root, days):
    for bars, symbol, file in zip(simulate(Market(days=DAYS + 10)), SYMBOLS, FILES, strict=True):
        rows = bars.filter(pl.col("ts") < START + timedelta(days=days)).with_columns(symbol=pl.lit(symbol))
        low = pl.when(pl.int_range(pl.len()) == 7).then(-1).otherwise("low")
        rows.with_columns(low=low).write_csv(root / "data" / file)


def make_special_character_settings(buckets):
    dataset_settings = {"files": "data/*.csv", "interval": "15m", "simulated": True, "instruments": "instruments.csv"}
    models = [
        {"name": "table", "type": "vol-table", "params": {"feature": "awkward", "buckets": buckets}},
        {"name": "other", "type": "clock-table", "description": REASON},
    ]
    study_settings = {
        "recipe": "quantile-lab",
        "dataset": "sim",
        "models": models,
        "serve": "table",
        "horizons": [1, 4],
    }
    study_settings |= {
        "stride": 4,
        "features": [],
        "regimes": [],
        "controls": [],
        "costs_bps": [],
        "split": {"validation": 0.3},
    }
    return {"plugins": ["mine.py"], "datasets": {"sim": dataset_settings}, "studies": {"lab": study_settings}}


@cache
def create_special_character_workspace(parent_directory):
    """Return a workspace under `parent_directory` after two runs.

    The first run issues a live forecast. The second has other settings, more bars, and the holdout open for the model
    `table` only.
    """
    root = parent_directory / "awkward"
    (root / "data").mkdir(parents=True)
    (root / "mine.py").write_text(PLUGIN)
    pl.DataFrame({"symbol": SYMBOLS, "sector": SECTORS}).write_csv(root / "instruments.csv")
    write_special_character_bars(root, DAYS)
    build_assets(first_workspace := configure_workspace(root, **make_special_character_settings(2)))
    first_workspace.forecast("lab")
    write_special_character_bars(root, DAYS + 10)
    workspace = configure_workspace(root, **make_special_character_settings(3))
    build_assets(workspace, "lab/predictions")
    graph = WorkspaceGraph(root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "table", REASON, again=False)
    build_assets(workspace)
    return workspace
