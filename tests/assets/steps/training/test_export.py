import json

import numpy as np
import onnxruntime
import polars as pl
import pytest

from helpers.builders import build_assets, create_simulated_workspace, parse_utc
from purgeline.assets.steps.training.export import export_model
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

ALL_HEAD_OPTIONS = {
    "tokens": True,
    "statistics": True,
    "readout": "attention",
    "base": "vol-table",
    "scaling": "volatility",
}
MODELS = [
    "vol-table",
    "zero-shot",
    {"name": "ridge", "params": {"features": True}},
    {"name": "lightgbm", "params": {"n_estimators": 3}},
    {"name": "best", "params": {"epochs": 1, "members": 2, "final_epochs": 1}},
    {"name": "head", "type": "quantile-head", "params": {"epochs": 1, "family": "residual", **ALL_HEAD_OPTIONS}},
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory, tiny_bolt):
    market = Market(symbols=1, days=60)
    workspace = create_simulated_workspace(
        tmp_path_factory.mktemp("lab"), market, models=MODELS, backbone=str(tiny_bolt), stride=4
    )
    build_assets(workspace, "lab/predictions")
    return workspace


def export_and_read(lab, name, output_directory):
    graph = WorkspaceGraph(lab.root)
    export_model(graph.context, graph.get_study_steps("lab").predictions.fits[name], output_directory)
    return [
        json.loads((output_directory / file).read_text(), parse_constant=pytest.fail)
        for file in ("model.json", "parity.json")
    ]


@pytest.mark.parametrize("name", ["best", "head"])
def test_onnx_export_reproduces_head_forecasts_from_raw_inputs(lab, name, tmp_path):
    model, parity = export_and_read(lab, name, tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {name: np.array(values, np.float32) for name, values in parity["inputs"].items()}
    expected = np.array(parity["forecast"]["quantiles"])
    for rows in (slice(None), slice(-1, None)):
        (quantiles,) = session.run(None, {name: values[rows] for name, values in inputs.items()})
        np.testing.assert_allclose(quantiles, expected[rows], atol=1e-5 * expected.std(), rtol=1e-5)
    assert expected[:, 0, 0].std() > 0

    is_first_origin = pl.col("origin") == parse_utc(parity["rows"][0]["origin"])
    stored = lab.table("lab.features").filter(is_first_origin).select(model["feature_columns"]).to_numpy()
    np.testing.assert_array_equal(inputs["features"][:1], stored)
    assert lab.table("lab.splits").filter(is_first_origin)["role"].to_list() == ["stop"]
    assert b"purgeline" not in (tmp_path / "model.onnx").read_bytes()


def test_vol_table_json_reproduces_stored_predictions(lab, tmp_path):
    model, _ = export_and_read(lab, "vol-table", tmp_path)
    rows = lab.sql(
        "from lab.predictions join lab.features using (symbol, origin) where model = 'vol-table' and horizon = 4"
    )
    edges = model["state"]["edges"]
    table = model["state"]["table"]
    actual = [table[sum(edge <= value for edge in edges)][1][0] for value in rows[model["features"][0]["name"]]]
    assert actual == rows["q05"].to_list()


def test_ridge_usage_formula_reproduces_parity_outputs(lab, tmp_path):
    model, parity = export_and_read(lab, "ridge", tmp_path)
    centre, scale = np.array(model["state"]["scaler"])
    columns = np.array(parity["inputs"]["columns"], float)
    design = np.c_[np.nan_to_num(np.clip((columns - centre) / scale, -6, 6)), np.ones(len(columns))]
    point = design @ np.transpose(model["state"]["weights"]) + model["state"]["centre"]
    np.testing.assert_allclose(point, parity["outputs"]["point"], atol=1e-8)


def test_lightgbm_exports_native_model_file(lab, tmp_path):
    from lightgbm import Booster

    _, parity = export_and_read(lab, "lightgbm", tmp_path)
    bps = Booster(model_file=tmp_path / "h1-q0.05.txt").predict(np.array(parity["inputs"]["features"], float))
    np.testing.assert_allclose(bps / 1e4, np.array(parity["outputs"]["quantiles"])[:, 0, 0])


def test_rejected_export_writes_nothing(lab, tmp_path):
    with pytest.raises(ValueError, match="nothing to export"):
        export_and_read(lab, "zero-shot", tmp_path / "out")
    (tmp_path / "mine.txt").touch()
    with pytest.raises(ValueError, match="not empty"):
        export_and_read(lab, "vol-table", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
