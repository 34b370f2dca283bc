"""Each built-in model's and feature's output on fixed data is pinned to its `behavior_version`.

If a change of output is intended, raise that version, name it in the changelog, and run this file with
PURGELINE_PIN_BEHAVIOR=1. That adds pins for new versions, and replaces none.
"""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
import torch
from safetensors.numpy import load_file

from helpers.builders import build_assets, create_simulated_workspace
from purgeline.ml.models.registry import MODELS
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.simulation.market import Market, simulate_funding
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.workspace.graph import WorkspaceGraph

PINS = Path(__file__).parent / "references" / "behavior_pins.json"
SHORT = {"epochs": 1}
TREES = {"n_estimators": 5, "min_child_samples": 50}
PATH_NETWORK = SHORT | {"parent": None, "most_rows": 128}
STUDIES = {
    "quantile-lab": {
        **{name: {} for name in ["marginal", "regime-table", "zero-shot", "ridge-probe"]},
        **dict.fromkeys(["quantile-head", "adaptive-head", "mlp-probe"], SHORT),
        "lightgbm-quantile": TREES,
    },
    "minute-direction": {
        **{name: {} for name in ["majority", "reversal", "logistic"]},
        **dict.fromkeys(["mlp-cqr", "ft-transformer-cqr"], SHORT | {"width": 8, "direction": "sign"}),
        "lightgbm-direction": TREES,
    },
    "intraday-paths": {
        **{name: {} for name in ["random-walk", "seasonal", "ewma-t", "har", "seasonal-har", "garch", "egarch"]},
        **{name: {} for name in ["path-ridge", "path-elastic-net", "path-lightgbm", "path-zero-shot"]},
        **dict.fromkeys(["path-mlp", "tcn", "itransformer"], PATH_NETWORK),
        "mrpt": PATH_NETWORK | {"width": 16, "layers": 1, "heads": 1, "hidden": 16},
        "mrpt-copula": SHORT,
    },
}


def summarize_values(values):
    """Return six evenly spaced finite values, and the mean magnitude of all."""
    finite = values[np.isfinite(values)].astype(float)
    samples = [*finite[np.linspace(0, len(finite) - 1, 6).astype(int)], np.abs(finite).mean()] if len(finite) else []
    return [float(f"{value:.7g}") for value in samples]


def find_changed_pins(actual, tolerance):
    pins = json.loads(PINS.read_text())
    if os.environ.get("PURGELINE_PIN_BEHAVIOR"):
        pins = actual | pins
        PINS.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(pins[key])}' for key in sorted(pins)) + "\n}\n")

    def is_unchanged(key, value):
        if isinstance(value, str) or key not in pins:
            return pins.get(key) == value
        return value == pytest.approx(pins[key], abs=tolerance * max(map(abs, pins[key]), default=0))

    return {key: (value, pins.get(key)) for key, value in actual.items() if not is_unchanged(key, value)}


def digest_stored_keys(directory):
    """Return a digest of the names of a fit's weight files and of the arrays in them."""
    arrays = {path.name: sorted(load_file(path)) for path in directory.glob("*.safetensors")}
    return compute_digest(arrays, sorted(path.name for path in directory.glob("*.txt")))


def test_every_built_in_model_is_pinned_and_has_its_own_type_id():
    assert {name for models in STUDIES.values() for name in models} == MODELS.keys()
    assert len({vars(model_class)["type_id"] for model_class in MODELS.values()}) == len(MODELS)


@pytest.mark.parametrize("recipe", STUDIES)
def test_a_model_gives_the_forecasts_and_weight_keys_pinned_for_its_versions(recipe, tmp_path, tiny_bolt, monkeypatch):
    # Pins are in float32, whatever the processor offers.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    models = [{"name": name, "type": name, "params": dict(params)} for name, params in STUDIES[recipe].items()]
    for model in models:
        if model["type"].endswith("-cqr"):
            model["target"] = "return"
        if model["type"] == "path-zero-shot":
            model["params"]["backbone"] = str(tiny_bolt)
    study = {"recipe": recipe, "models": models, "backbone": str(tiny_bolt), "horizons": [1, 3], "stride": 12}
    workspace = create_simulated_workspace(
        tmp_path, Market(symbols=1, interval="5m", days=45), split={"scheme": "static"}, **study
    )
    build_assets(workspace, "lab/predictions")

    graph, actual = WorkspaceGraph(tmp_path), {}
    fits = graph.get_study_steps("lab").predictions.fits
    predictions = workspace.table("lab.predictions").sort("origin", "target", "horizon")
    for name in STUDIES[recipe]:
        family, model_class = fits[name].model.family, MODELS[name]
        model_versions = [member.type.get_behavior_version(member.task, symbol_count=1) for member in family]
        # A model's forecasts also change with its parents and its features.
        versions = [*model_versions, *(feature.behavior_version for member in family for feature in member.features)]
        key = f"model {model_class.type_id} {model_versions[-1]}.{sum(versions) - len(versions)}"
        forecasts = predictions.filter(model=name).select(cs.float()).to_numpy()
        assert np.isfinite(forecasts).any()
        actual[key] = summarize_values(forecasts)
        directory = graph.context.store.get_block_directory(
            graph.context.get_current_manifest(fits[name]).blocks[0].fingerprint
        )
        actual[f"weights {model_class.type_id} {model_class.weights_format}"] = digest_stored_keys(directory)
    assert find_changed_pins(actual, tolerance=2e-3) == {}


def test_a_feature_gives_the_values_pinned_for_its_version(tmp_path):
    market = Market(days=100)
    create_simulated_workspace(tmp_path, market)
    for path in (tmp_path / "data").iterdir():
        share = 0.5 + 0.4 * (pl.col("close") / pl.col("open")).log().mul(300).tanh()
        order_flow = {
            "quote_volume": pl.col("volume") * (pl.col("high") + pl.col("low")) / 2,
            "trades": pl.col("volume").sqrt().ceil(),
            "taker_buy_volume": pl.col("volume") * share,
        }
        pl.read_parquet(path).with_columns(**order_flow).write_parquet(path)
    simulate_funding(market).write_parquet(tmp_path / "funding.parquet")
    dataset = {"funding": "funding.parquet"}
    workspace = create_simulated_workspace(tmp_path, market, dataset, features=list(FEATURE_SETS), stride=8)
    build_assets(workspace, "lab/features")

    table = workspace.table("lab.features").sort("symbol", "origin")
    actual = {
        f"feature {feature.name} {feature.behavior_version}": summarize_values(table[feature.name].to_numpy())
        for feature in WorkspaceGraph(tmp_path).get_study_steps("lab").study.features
    }
    assert all(actual.values())
    assert find_changed_pins(actual, tolerance=1e-5) == {}
