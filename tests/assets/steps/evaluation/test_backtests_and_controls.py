"""Tests of null and planted signals, backtests, controls and fit directories."""

import json

import polars as pl
import pytest

from helpers.builders import build_assets, create_simulated_workspace
from purgeline.warehouse.report.controls import summarize_controls
from purgeline.warehouse.simulation.market import Market, simulate_funding

SMALL_MODEL = {"name": "small", "type": "lightgbm", "params": {"n_estimators": 60, "min_child_samples": 200}}
RECIPES = {
    "quantile-lab": (
        {"interval": "15m", "days": 200},
        {"horizons": [1], "extra_features": ["microstructure"], "levels": [0.1, 0.5, 0.9]},
    ),
    "minute-direction": ({"interval": "1m", "days": 120, "memory": 30, "symbols": 1, "daily_volatility": 0.06}, {}),
    "hourly-direction": ({"interval": "1h", "days": 500}, {}),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("signal", [0, -0.2])
def test_direction_skill_is_significant_only_with_planted_signal(tmp_path, recipe, signal):
    market, study = RECIPES[recipe]
    market = Market(signal=signal / (2 if "memory" in market else 1), **market)
    split = {"scheme": "static", "validation": 0.3, "holdout": 0}
    workspace = create_simulated_workspace(tmp_path, market, recipe=recipe, models=[SMALL_MODEL], split=split, **study)
    build_assets(workspace, "lab/metrics")
    scores = workspace.table("lab.metrics").filter(
        pl.col("fold", "horizon", "slice").is_null().pipe(pl.all_horizontal), model="small"
    )
    chance_levels = [("accuracy", 0.5)]
    if recipe == "quantile-lab":
        chance_levels.append(("centre_skill", 0))
    for metric, chance in chance_levels:
        low, high = scores.filter(metric=metric).select("low", "high").row(0)
        assert low > chance if signal else low < chance < high


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("evidence")
    market = Market(days=240, symbols=1)
    simulate_funding(market).write_parquet(root / "funding.parquet")
    controls = ["time_shift", "independent", "decodable", "volatility", "scaled_target"]
    sweep = {"name": "table", "type": "vol-table", "sweep": {"buckets": [2, 10], "feature": ["volatility_16"]}}
    study = {"models": [sweep], "horizons": [1, 16], "split": {"validation": 0.4}, "controls": controls}
    workspace = create_simulated_workspace(root, market, {"funding": "funding.parquet"}, **study)
    build_assets(workspace)
    return workspace


def test_trade_returns_match_bars_and_funding(lab):
    rows = lab.sql("""
        SELECT gross_bps, funding_bps, 1e4 * side * (last.close / first.open - 1) AS gross,
               1e4 * side * (SELECT coalesce(sum(funding_rate), 0) FROM sim.funding f
                             WHERE f.ts > opened_at AND f.ts <= closed_at) AS paid
        FROM lab.trades t JOIN sim.bars first ON first.ts = t.origin
        JOIN sim.bars last ON last.ts = t.origin + (horizon - 1) * INTERVAL 15 MINUTE WHERE horizon = 16""")
    assert rows.height > 400
    assert rows["gross_bps"].to_numpy() == pytest.approx(rows["gross"].to_numpy())
    assert rows["funding_bps"].to_numpy() == pytest.approx(rows["paid"].to_numpy())


def test_backtest_averages_trades_after_tuning_period(lab):
    rows = lab.sql("""
        SELECT net_bps, avg(t.gross_bps + t.gap_bps - t.funding_bps - cost_bps * t.turnover) AS expected,
               min(origin) >= start AS is_after_tuning
        FROM lab.backtests b JOIN lab.trades t USING (model, horizon, threshold)
        GROUP BY model, horizon, cost_bps, net_bps, start""")
    assert rows["net_bps"].to_numpy() == pytest.approx(rows["expected"].to_numpy())
    assert rows["is_after_tuning"].all()
    assert lab.sql("SELECT DISTINCT side FROM lab.trades WHERE model = 'always long'").item() == 1


def test_always_long_earns_the_price_ratio_and_pays_one_round_trip(tmp_path):
    market = Market(days=60, symbols=1, outages=0)
    workspace = create_simulated_workspace(tmp_path, market, models=[], horizons=[4], stride=4, costs_bps=[0, 10])
    build_assets(workspace, "lab/backtests")
    price_ratio = workspace.sql("""
        SELECT arg_max(close, ts) / arg_min(open, ts) FROM sim.bars
        WHERE ts >= (SELECT min(opened_at) FROM lab.trades) AND ts < (SELECT max(closed_at) FROM lab.trades)""").item()
    totals = workspace.table("lab.backtests").filter(model="always long").sort("cost_bps")["total_bps"]
    assert (1 + totals / 1e4).to_list() == pytest.approx([price_ratio, price_ratio * 0.999], rel=2e-5)


def test_only_positive_controls_have_significant_skill(lab):
    skills = lab.table("lab.controls").filter(pl.col("horizon").is_null(), metric="skill")
    is_significant = dict(skills.select("control", pl.col("low") > 0).rows())
    assert {
        name: is_significant[name] for name in ("unaltered", "time_shift", "independent", "decodable", "volatility")
    } == {
        **dict.fromkeys(("unaltered", "decodable", "volatility"), True),
        **dict.fromkeys(("time_shift", "independent"), False),
    }
    assert skills.filter(control="unaltered")["value"].item() == pytest.approx(
        lab.report("lab").leaderboard[0, "pinball_skill"], abs=0.005
    )
    assert "All 4 controls with a pass mark passed on table-buckets_10-volatility_16." in lab.report("lab").verdict


def test_compare_matches_leaderboard(lab):
    result = lab.compare("lab", "table-buckets_10-volatility_16", "marginal")
    leaderboard = lab.report("lab").leaderboard
    assert result.winner == leaderboard[0, "model"]
    assert result.skill == pytest.approx(leaderboard[0, "pinball_skill"], abs=1e-9)
    assert lab.compare("lab", "marginal", leaderboard[0, "model"]).winner == leaderboard[0, "model"]


def test_fit_directory_and_results_json_are_self_contained(lab):
    fit_directory = lab.root / ".purgeline" / "fits" / "lab" / "table-buckets_10-volatility_16" / "fold-0"
    expected = {
        "settings.json",
        "split.parquet",
        "metrics.parquet",
        "controls.parquet",
        "model.safetensors",
        "predictions",
    }
    assert expected <= {path.name for path in fit_directory.iterdir()}
    assert pl.read_parquet(fit_directory / "predictions" / "*").equals(
        lab.table("lab.predictions").filter(model=fit_directory.parent.name)
    )
    results = json.loads(lab.report("lab").path.with_suffix(".json").read_text())
    assert {score["protocol"]["split"] for score in results["metrics"]} == {"static, on one clock for all symbols"}


def test_leaderboard_retains_results_of_earlier_runs(tmp_path):
    for buckets in (2, 5):
        workspace = create_simulated_workspace(
            tmp_path, models=[{"name": "table", "type": "vol-table", "params": {"buckets": buckets}}]
        )
        build_assets(workspace)
    runs = workspace.report("lab").all_runs
    assert sorted(runs["model"]) == ["marginal", "table", "table"]
    assert runs["pinball_skill"].is_sorted(descending=True)


def test_controls_pass_in_direction_study(tmp_path):
    study = {"recipe": "minute-direction", "models": ["logistic"], "split": {"validation": 0.4}}
    controls = ["time_shift", "independent", "decodable", "volatility"]
    workspace = create_simulated_workspace(
        tmp_path, Market(days=150, symbols=1), finalist="logistic", controls=controls, **study
    )
    build_assets(workspace, "lab/controls")
    assert summarize_controls(workspace.table("lab.controls"))["result"].to_list() == ["no pass mark", *["passed"] * 4]


def test_instrument_attributes_become_metric_slices(tmp_path):
    (tmp_path / "instruments.csv").write_text("symbol,sector\nSIM1,Energy\nSIM2,Banks\nSIM3,Energy\n")
    workspace = create_simulated_workspace(tmp_path, Market(days=60, symbols=3), {"instruments": "instruments.csv"})
    build_assets(workspace, "lab/metrics")
    counts = dict(
        workspace.table("lab.metrics").filter(model="marginal", metric="pinball", horizon=1).select("slice", "n").rows()
    )
    assert counts["sector=Energy"] == counts["symbol=SIM1"] + counts["symbol=SIM3"]


@pytest.mark.parametrize(("start", "caveat"), [("2024-01-01", "possibly seen in pretraining"), ("2025-01-01", None)])
def test_pretraining_overlap_adds_caveat_and_memory_budget_raises_fit_stride(tmp_path, tiny_bolt, start, caveat):
    study = {"models": ["ridge"], "backbone": str(tiny_bolt), "stride": 8, "memory_budget": "1MB"}
    workspace = create_simulated_workspace(tmp_path, Market(days=60, symbols=1, start=start), **study)
    build_assets(workspace, "lab/metrics")
    assert set(workspace.table("lab.metrics").select("model", "caveat").rows()) == {
        ("marginal", None),
        ("ridge", caveat),
    }
    fits = {row["model"]: row for row in workspace.table("lab.fits").to_dicts()}
    assert (fits["marginal"]["fit_stride"], fits["ridge"]["fit_stride"]) == (8, 16)
    assert (fits["ridge"]["fit_rows"] + fits["ridge"]["stop_rows"]) * 90 * 16 * 2 <= 1e6
