"""Tests of the sequences table, and of the windows that a model reads from it."""

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace, edit_bars, parse_utc
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.inputs import sequences
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.workspace.graph import WorkspaceGraph

MODEL_SOURCE = """
@purgeline.model("reader")
class Reader(purgeline.ArrayModel):
    def needs(self): return purgeline.Needs(learns=False, sequences=("fine", "medium", "coarse"))
    def fit(self, fit, stop): self.state = {{"none": np.zeros(1)}}
    def predict(self, inputs):
        branch = inputs.sequences["coarse"]
        last = branch.values[np.minimum(branch.end - 1 + {look_ahead}, len(branch.values) - 1), 0]
        return purgeline.Forecast(point=np.nan_to_num(last)[:, None])
"""
MARKET = Market(symbols=1, interval="1m", calendar="XNYS", start=parse_utc("2024-02-20"), days=60, outages=100)
SPLIT = {"stop": "2024-03-25", "validation": "2024-04-02", "holdout": 0}


def make_workspace(root, look_ahead=0, market=MARKET):
    study = {"models": ["reader"], "horizons": [5], "stride": 7, "features": [], "regimes": [], "costs_bps": []}
    return create_plugin_workspace(
        root, MODEL_SOURCE.format(look_ahead=look_ahead), market=market, split=SPLIT, **study
    )


def test_window_holds_completed_buckets_and_fit_ignores_later_buckets(tmp_path):
    workspace = make_workspace(tmp_path)
    build_assets(workspace, "lab/predictions")
    graph = WorkspaceGraph(tmp_path)
    steps = graph.get_study_steps("lab")
    context = graph.context
    blocks = {step: context.get_current_manifest(step).blocks for step in steps.predictions.parents}
    loader = ModelDataLoader(steps.tables, context, blocks)
    origins = loader.load_origins(0, ["fit", "validation"])[::401]
    inputs = loader.load_inputs(origins, steps.study.models["reader"])
    stored = workspace.table("lab.sequences")
    calendar = steps.study.calendar
    for name, branch in inputs.sequences.items():
        for window, origin in zip(branch.windows("return"), inputs.origin, strict=True):
            slots = calendar.get_slots(np.array([origin - 1])) + np.arange(-9000, 1)
            close_times = calendar.get_close_times(
                slots[(calendar.get_session_offsets(slots) + 1) % branch.bucket == 0]
            )[-branch.length :]
            returns_by_close = dict(stored.filter(branch=name).select(pl.col("origin").to_physical(), "return").rows())
            assert np.array_equal(
                window, [returns_by_close.get(close_time, np.nan) for close_time in close_times], equal_nan=True
            )
    assert np.isnan(inputs.sequences["fine"].windows("return")[1:]).any()
    assert len(inputs.sequences["fine"].values) <= 390 * len(inputs)

    edit_bars(tmp_path / "data/SIM1.parquet", pl.col("ts") == parse_utc("2024-04-02 13:30"), volume=1)
    assert "lab/models/reader" not in build_assets(workspace, "lab/predictions")
    edit_bars(tmp_path / "data/SIM1.parquet", pl.col("ts") == parse_utc("2024-04-01 13:30"), volume=1)
    assert {"lab/models/reader", "lab/models/marginal"} & {*build_assets(workspace, "lab/predictions")} == {
        "lab/models/reader"
    }


def test_incremental_build_equals_full_rebuild(tmp_path):
    bars = next(simulate(MARKET))
    tables = []
    for name, ends in {"incremental": ["2024-04-03 15:12", "2025-01-01"], "rebuilt": ["2025-01-01"]}.items():
        (tmp_path / name / "data").mkdir(parents=True)
        for end in ends:
            bars.filter(pl.col("ts") < parse_utc(end)).write_parquet(tmp_path / name / "data/SIM1.parquet")
            build_assets(workspace := make_workspace(tmp_path / name), "lab/sequences")
        tables.append(workspace.table("lab.sequences"))
    assert tables[0].equals(tables[1])


def test_model_reading_incomplete_bucket_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"reader reads other rows.*no branch past its `end`"):
        build_assets(make_workspace(tmp_path, look_ahead=1), "lab/predictions")


def test_column_reading_next_bar_fails_causality_check(tmp_path, monkeypatch):
    compute_causal_features = sequences.compute_bucket_features

    def compute_leaky_features(bar_series, indices, bucket_size):
        next_returns = bar_series.returns[np.minimum(indices + 1, len(bar_series) - 1)]
        return compute_causal_features(bar_series, indices, bucket_size) | {
            "gap": np.nan_to_num(next_returns).astype(np.float32)
        }

    monkeypatch.setattr(sequences, "compute_bucket_features", compute_leaky_features)
    with pytest.raises(DataError, match="In the fine branch, gap reads the future"):
        build_assets(make_workspace(tmp_path), "lab/sequences")


def test_buckets_longer_than_session_are_rejected(tmp_path):
    with pytest.raises(DataError, match="its coarse branch has buckets of 30 bars, and a session has only 24"):
        build_assets(make_workspace(tmp_path, market=Market(interval="1h", days=2)))
