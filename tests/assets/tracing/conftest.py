"""Two shared, read-only workspaces: one with every recipe, and one with irregular source files."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from helpers.builders import START, build_assets, configure_workspace
from helpers.irregular_csv import create_irregular_workspace
from purgeline.warehouse.simulation.market import Market, write_market

MINUTE = timedelta(minutes=1)
LIGHTGBM_PARAMS = {"n_estimators": 8, "min_child_samples": 20}


def make_model_entry(name, **params):
    return {"name": name, "params": params}


@pytest.fixture(scope="session")
def recipe_workspace(tmp_path_factory, tiny_bolt):
    root = tmp_path_factory.mktemp("recipes")
    write_market(Market(symbols=2, days=40, outages=60), root / "quarters")
    write_market(Market(symbols=3, days=5, interval=MINUTE, signal=-0.1, outages=300), root / "minutes")
    write_market(Market(symbols=1, days=36, interval=MINUTE, calendar="XNYS"), root / "sessions")
    rates = np.random.default_rng(0).normal(1e-4, 1e-4, (2, 120))
    settlement_times = [START + index * timedelta(hours=8) for index in range(120)]
    funding = (
        pl.DataFrame({"symbol": f"SIM{index + 1}", "ts": settlement_times, "funding_rate": rates[index]})
        for index in (0, 1)
    )
    pl.concat(funding).write_csv(root / "funding.csv")
    datasets = {
        "quarters": {"files": "quarters/*", "interval": "15m", "funding": "funding.csv"},
        "hours": {"files": "quarters/*", "interval": "1h"},
        "minutes": {"files": "minutes/*", "interval": "1m"},
        "sessions": {"files": "sessions/*", "interval": "1m", "calendar": "XNYS"},
    }
    tokens = make_model_entry("location-scale-tokens", epochs=1)
    best = make_model_entry("best", epochs=1, members=1, conformal_days=3) | {"features": ["scale"]}
    lightgbm = make_model_entry("lightgbm", **LIGHTGBM_PARAMS)
    no_holdout = {"split": {"holdout": 0}}
    mrpt = make_model_entry("mrpt", epochs=1, width=8, hidden=8, layers=1, heads=1) | {"fit_stride": "60m"}
    probe = {"name": "barrier", "type": "ridge-probe", "target": "triple_barrier"}
    studies = {
        "lab": {"recipe": "quantile-lab", "dataset": "quarters", "models": ["vol-table", lightgbm, tokens, best]}
        | {"stride": 4, "backbone": str(tiny_bolt), "costs_bps": []},
        "probes": {"recipe": "quantile-probes", "dataset": "quarters", "models": [probe]}
        | {"horizons": [1, 16], "stride": 4},
        "minute": {"recipe": "minute-direction", "dataset": "minutes"}
        | {"models": [lightgbm, make_model_entry("mlp-cqr", epochs=1)], "stride": "5m"},
        "ceiling": {"recipe": "minute-ceiling", "dataset": "minutes"}
        | {"models": [{"name": "logistic", "features": ["cross-asset"]}]},
        "hourly": {"recipe": "hourly-direction", "dataset": "hours", "models": ["logistic"], "split": {"folds": 2}},
        "paths": {"recipe": "intraday-paths", "dataset": "sessions", "models": ["seasonal-har", "garch", mrpt]}
        | no_holdout
        | {"horizons": ["5m", "10m"]},
    }
    studies = {name: study | {"controls": []} for name, study in studies.items()}
    simulated = {name: dataset | {"simulated": True} for name, dataset in datasets.items()}
    workspace = configure_workspace(root, datasets=simulated, studies=studies)
    build_assets(workspace, *(f"{name}/metrics" for name in studies))
    return workspace


@pytest.fixture(scope="session")
def irregular_workspace(tmp_path_factory):
    workspace = create_irregular_workspace(tmp_path_factory.mktemp("untidy"))
    build_assets(workspace, "lab/metrics")
    return workspace
