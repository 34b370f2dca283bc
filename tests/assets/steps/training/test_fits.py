"""Tests of the data that a model receives, and of the handling of invalid models."""

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace
from purgeline.ml.errors import ModelError
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

MODEL_SOURCE = """
@purgeline.feature(lookback=4)
def last_hour(bars): return (bars["close"] / bars["close"].shift(4)).log()

@purgeline.model("mine")
class Mine:
    def needs(self): return purgeline.Needs({needs})
    def fit(self, fit, stop): self.seen = np.concatenate([fit.inputs.origin, stop.inputs.origin])
    def save(self, folder): np.save(folder / "seen.npy", self.seen)
    def load(self, folder): pass
    def predict(self, inputs):
        x, history = np.nan_to_num(inputs.features[:, :1]) * np.ones(3), inputs.history
        return purgeline.Forecast({forecast})
"""


def make_model_workspace(root, forecast="point=x", needs="", **study):
    study = {"models": ["mine"], "features": ["last_hour"], "regimes": []} | study
    return create_plugin_workspace(root, MODEL_SOURCE.format(forecast=forecast, needs=needs), **study)


def test_fit_receives_training_rows_and_features_align_with_labels(tmp_path):
    workspace = make_model_workspace(tmp_path, market=Market(days=60, outages=0))
    build_assets(workspace)
    received_origins = np.load(tmp_path / ".purgeline" / "fits" / "lab" / "mine" / "fold-0" / "seen.npy")
    expected = workspace.sql("SELECT epoch_us(origin) FROM lab.splits WHERE role IN ('fit', 'stop')").to_series()
    assert sorted(received_origins) == sorted(expected)
    pairs = workspace.sql("""
        SELECT p.point, l.value FROM lab.predictions p JOIN lab.labels l ON p.symbol = l.symbol AND p.origin = l.ends_at
        WHERE model = 'mine' AND p.horizon = 4 AND l.horizon = 4 AND l.target = 'return'""")
    assert pairs.height > 1000
    assert np.abs(pairs["point"] - pairs["value"].cast(pl.Float32)).max() < 1e-9


def test_crossing_quantiles_are_sorted_and_counted(tmp_path):
    workspace = make_model_workspace(tmp_path, "quantiles=x[..., None] * 0 + [0.2, 0.1, 0.3]", levels=[0.25, 0.5, 0.75])
    build_assets(workspace, "lab/predictions")
    rows = workspace.table("lab.predictions").filter(model="mine")
    assert rows.select("q25", "q50", "q75").unique().rows() == [(0.1, 0.2, 0.3)]
    assert WorkspaceGraph(tmp_path).context.store.read_manifest("lab/predictions").counts == {
        "mine quantiles put in order": rows.height
    }


def test_history_contains_exactly_the_matured_outcomes(tmp_path):
    workspace = make_model_workspace(
        tmp_path, "point=history.sum_over_window(history.target)", "history=20", market=Market(days=60, outages=300)
    )
    build_assets(workspace, "lab/predictions")
    pairs = workspace.sql("""
        SELECT any_value(point) AS point, coalesce(sum(value), 0) AS expected
        FROM lab.predictions p LEFT JOIN lab.labels l
          ON l.symbol = p.symbol AND l.horizon = p.horizon AND l.target = 'return'
          AND l.ends_at <= p.origin AND l.origin >= p.origin - INTERVAL 5 HOUR
        WHERE model = 'mine' GROUP BY p.symbol, p.origin, p.horizon""")
    assert pairs["point"].to_numpy() == pytest.approx(pairs["expected"].to_numpy(), abs=1e-12)


@pytest.mark.parametrize(
    ("forecast", "needs", "message"),
    [
        ("point=(x - x.mean()) / x.std()", "", "mine reads other rows"),
        ("point=np.roll(x, -1, axis=0)", "", "mine reads other rows"),
        ("point=np.nan_to_num(history.target[history.stop[:, 0] - 1])", "history=20", "mine reads other rows"),
        ("point=x * np.nan", "", "models/mine: .* one that is not finite"),
        ("p_up=x + 2", "", "between 0 and 1"),
        ("point=x[10**6]", "", "mine.py, line 16: IndexError"),
        ("", "", "models/mine: .* gave no forecast"),
        ("point=x[:, 0]", "", r"must be \(rows, horizons\)"),
    ],
)
def test_a_leaky_or_malformed_forecast_is_not_published(tmp_path, forecast, needs, message):
    workspace = make_model_workspace(tmp_path, forecast, needs)
    with pytest.raises((DataError, ModelError), match=message):
        build_assets(workspace, "lab/predictions")
    assert "lab.predictions" not in workspace.tables()


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ("kinds=('sign',)", "it forecasts sign, but its target return is return"),
        ("labels={'log_realized_volatility': 'return'}", "needs the label log_realized_volatility to be return"),
        ("features=('nothing',)", "'nothing' is unknown"),
    ],
)
def test_unsatisfied_model_needs_raise(tmp_path, needs, message):
    with pytest.raises(DataError, match=message):
        WorkspaceGraph(make_model_workspace(tmp_path, needs=needs).root)


def test_symbol_codes_are_stable_and_model_can_save_subdirectories(tmp_path):
    source = MODEL_SOURCE.format(forecast="point=inputs.symbol[:, None] * np.ones(3)", needs="")
    source = source.replace(
        'np.save(folder / "seen.npy", self.seen)', '(folder / "a").mkdir(); (folder / "a" / "b").touch()'
    )
    workspace = create_plugin_workspace(
        tmp_path, source + "    def __init__(self, params, task): pass\n", models=["mine"]
    )
    build_assets(workspace, "lab/predictions")
    symbol_codes = workspace.sql(
        "SELECT DISTINCT symbol, point FROM lab.predictions WHERE model = 'mine' ORDER BY symbol"
    )
    assert symbol_codes.rows() == [("SIM1", 0), ("SIM2", 1)]


def test_all_null_features_add_caveat_to_scores(tmp_path):
    workspace = make_model_workspace(tmp_path, extra_features=["order-flow"])
    build_assets(workspace, "lab/metrics")
    caveats = dict(workspace.table("lab.metrics").select("model", "caveat").unique().rows())
    assert caveats["marginal"] is None
    assert caveats["mine"].startswith("no value in training for ")
