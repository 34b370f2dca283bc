"""Tests of which blocks a change rebuilds, and that an incremental build equals a full rebuild."""

import shutil

import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace, create_simulated_workspace, edit_bars, parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, write_market

pytestmark = pytest.mark.slow

YEAR_END_MARKET = Market(start="2023-11-01", days=120)
LINEAR_MODEL_SOURCE = """
@purgeline.feature(lookback={window})
def momentum(bars): return (bars["close"] / bars["close"].shift({window})).log()

@purgeline.model("linear")
class Linear(purgeline.ArrayModel):
    def fit(self, fit, stop):
        self.state = {{"w": np.linalg.lstsq(np.nan_to_num(fit.inputs.features), np.nan_to_num(fit.target))[0]}}
    def predict(self, inputs):
        return purgeline.Forecast(point=np.einsum("rf,fh->rh", np.nan_to_num(inputs.features), self.state["w"]))
"""


def test_rerun_builds_nothing_and_new_model_builds_only_its_blocks(tmp_path):
    build_assets(create_simulated_workspace(tmp_path))
    assert build_assets(create_simulated_workspace(tmp_path)) == {}
    five = {"name": "five", "type": "vol-table", "params": {"buckets": 5}}
    built = build_assets(create_simulated_workspace(tmp_path, models=["vol-table", five]))
    assert built == {
        "lab/models/five": 1,
        "lab/predictions": 2,
        "lab/metrics": 1,
        "lab/backtests": 1,
        "lab/significance": 1,
        "lab/report": 1,
    }


def test_edited_feature_refits_only_dependent_models(tmp_path):
    def build_with_window(window):
        models = ["vol-table", {"name": "linear", "features": ["momentum"]}]
        workspace = create_plugin_workspace(tmp_path, LINEAR_MODEL_SOURCE.format(window=window), models=models)
        return build_assets(workspace, "lab/predictions"), workspace.table("lab.features")["momentum"]

    before = build_with_window(20)[1]
    built, after = build_with_window(21)
    assert not before.equals(after)
    assert [key for key in built if "/models/" in key] == ["lab/models/linear"]


def test_appended_bars_preserve_fits_and_splits_and_match_full_rebuild(tmp_path):
    write_market(YEAR_END_MARKET, tmp_path / "all")
    root = tmp_path / "workspace"
    (root / "data").mkdir(parents=True)

    def write_bars_until(until):
        for path in (tmp_path / "all").iterdir():
            pl.read_parquet(path).filter(pl.col("ts") < parse_utc(until)).write_parquet(root / "data" / path.name)

    write_bars_until("2024-02-20")
    workspace = create_plugin_workspace(root, LINEAR_MODEL_SOURCE.format(window=20), models=["vol-table", "linear"])
    build_assets(workspace)
    lock = (root / "purgeline.lock").read_text()
    previous_predictions = workspace.table("lab.predictions")
    write_bars_until("2024-03-01")
    built = build_assets(workspace)

    assert not [key for key in built if "/models/" in key]
    assert built["sim/bars"] == built["lab/features"] == 2
    assert (root / "purgeline.lock").read_text() == lock
    predictions = workspace.table("lab.predictions")
    assert predictions.filter(pl.col("role") == "validation").equals(previous_predictions)
    assert predictions.filter(pl.col("role") == "forward")["origin"].min() == parse_utc("2024-02-20 00:15")

    incremental_tables = {name: workspace.table(name) for name in workspace.tables()}
    shutil.rmtree(root / ".purgeline")
    build_assets(workspace)
    assert [name for name, rows in incremental_tables.items() if not rows.equals(workspace.table(name))] == []


def test_changing_bars_after_training_period_refits_nothing(tmp_path):
    workspace = create_simulated_workspace(tmp_path)
    build_assets(workspace, "lab/predictions")
    start = workspace.sql("SELECT min(origin) FROM lab.splits WHERE role = 'validation'").item()
    scaled_prices = {name: pl.col(name) * 1.1 for name in ("open", "high", "low", "close")}
    edit_bars(tmp_path / "data" / "SIM1.parquet", pl.col("ts") >= start - pl.duration(minutes=15), **scaled_prices)
    built = build_assets(workspace, "lab/predictions")
    assert "lab/labels" in built
    assert not [key for key in built if "/models/" in key]


def test_changed_split_raises_until_repinned(tmp_path):
    build_assets(create_simulated_workspace(tmp_path), "lab/splits")
    workspace = create_simulated_workspace(tmp_path, split={"holdout": 0.05})
    with pytest.raises(DataError, match="purgeline repin lab"):
        build_assets(workspace, "lab/splits")
    messages = workspace.repin("lab")
    assert messages[0] == "2024-02-24 00:15 to 2024-02-27 00:15 was holdout, and will now be trained or validated on."
    assert "lab/splits" in build_assets(workspace, "lab/splits")


def test_removing_model_removes_its_rows(tmp_path):
    build_assets(create_simulated_workspace(tmp_path), "lab/backtests", "lab/metrics")
    workspace = create_simulated_workspace(tmp_path, models=[], costs_bps=[])
    build_assets(workspace, "lab/metrics")
    assert workspace.table("lab.fits")["model"].unique().item() == "marginal"
    assert "lab.trades" not in workspace.tables()


def test_new_symbol_preserves_cross_asset_features_and_outdates_report(tmp_path):
    workspace = create_simulated_workspace(tmp_path, Market(days=60, first_symbol=2), extra_features=["cross-asset"])
    build_assets(workspace)
    before = workspace.table("lab.features")
    write_market(Market(days=60, symbols=1), tmp_path / "data")
    assert workspace.report("lab").outdated == "data/SIM1.parquet has changed since the last run."
    build_assets(workspace, "lab/features")
    assert workspace.table("lab.features").filter(pl.col("symbol") != "SIM1").equals(before)
