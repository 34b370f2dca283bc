import polars as pl
import pytest

from helpers.builders import build_assets, configure_workspace, create_simulated_workspace
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph


@pytest.mark.parametrize("funding", [{}, {"funding": "funding.parquet"}])
def test_the_full_lab_expands_the_head_matrix_with_or_without_funding(tmp_path, funding):
    dataset = {"files": "bars.parquet", "interval": "15m"} | funding
    study = {"recipe": "quantile-lab", "dataset": "btc", "size": "full"}
    configure_workspace(tmp_path, datasets={"btc": dataset}, studies={"lab": study})
    models = WorkspaceGraph(tmp_path).get_study_steps("lab").study.models
    matrix = [model for name, model in models.items() if name.startswith("token-heads")]
    assert len({(model.params.family, model.params.readout) for model in matrix}) == 12
    assert {model.feature_names for model in matrix} == {("funding_rate",) * len(funding)}
    assert len(models["location-scale"].features) == 12


def test_the_probes_find_volatility_and_no_direction_in_a_market_that_has_none(tmp_path):
    market = Market(symbols=1, days=300)
    models = ["features-ridge"]
    workspace = create_simulated_workspace(tmp_path, market, recipe="quantile-probes", models=models, stride=4)
    build_assets(workspace, "lab/metrics")
    scores = workspace.sql("from lab.metrics where metric = 'r2' and horizon = 16 and fold is null and slice is null")
    r2 = dict(scores.filter(pl.col("role") == "validation").select("target", "value").rows())
    assert r2.pop("log_realized_volatility") > 0.2
    assert r2.keys() == {"return", "scaled_return", "triple_barrier"}
    assert max(r2.values()) < 0.01


@pytest.mark.slow
def test_best_and_the_volatility_probe_reach_their_reference_scores_on_bitcoin(real_data, tmp_path):
    btc = {"files": str(real_data / "crypto/spot_15m/BTCUSDT.parquet"), "interval": "15m", "until": "2026-05-01"}
    probe = {"name": "probe", "type": "ridge-probe", "features": ["exogenous"], "target": "log_realized_volatility"}
    lab = {"recipe": "quantile-lab", "dataset": "btc", "models": ["best", probe], "regimes": []}
    workspace = configure_workspace(tmp_path, datasets={"btc": btc}, studies={"lab": lab})
    build_assets(workspace, "lab/metrics")
    scores = workspace.sql("from lab.metrics where fold is null and slice is null")
    best = dict(scores.filter(pl.col("horizon").is_null(), model="best").select("metric", "value").rows())
    assert 0.075 < best["pinball_skill"] < 0.085
    assert best["coverage_90"] == pytest.approx(0.9, abs=0.01)
    assert scores.filter(model="probe", metric="r2", horizon=16)["value"].item() > 0.45
