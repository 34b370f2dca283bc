"""The intraday-paths recipe on simulated markets."""

import shutil
from datetime import timedelta

import polars as pl
import pytest
import scoringrules

from helpers.builders import build_assets, create_plugin_workspace, create_simulated_workspace, parse_utc
from purgeline.assets.steps.training.model_identity import compute_configuration_id
from purgeline.ml.errors import ModelError
from purgeline.recipes import list_preset_names
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.simulation.market import Market, simulate, write_market
from purgeline.workspace.graph import WorkspaceGraph

pytestmark = pytest.mark.slow

SHORT_HORIZON_STUDY = {"recipe": "intraday-paths", "horizons": [5, 15], "stride": 30}
PANEL = Market(symbols=1, interval="1m", calendar="XNYS", start=parse_utc("2023-11-01"), days=100, outages=30)
# The held-out symbols have the lowest and the highest volatility.
VOLATILITIES = {"SIM1": 0.005, "SIM2": 0.01, "SIM3": 0.02, "SIM4": 0.04}
SPLIT = {"stop": "2023-12-11", "validation": "2023-12-18", "holdout": "2024-02-05", "held_out": ["SIM1", "SIM4"]}


def query_scores(workspace, metric, where="horizon IS NULL AND slice IS NULL", by="model", role="validation"):
    rows = workspace.sql(f"FROM lab.metrics WHERE metric = '{metric}' AND role = '{role}' AND fold IS NULL AND {where}")
    return {row[by]: row for row in rows.to_dicts()}


@pytest.fixture(scope="module")
def panel(tmp_path_factory):
    """Four symbols with clustered, seasonal volatility and no direction."""
    root = tmp_path_factory.mktemp("panel")
    for number, volatility in enumerate(VOLATILITIES.values(), start=1):
        write_market(PANEL.model_copy(update={"first_symbol": number, "daily_volatility": volatility}), root / "data")
    (root / "kinds.csv").write_text("symbol,sector,asset_class\nSIM1,a,etf\nSIM2,a,stock\nSIM3,b,stock\nSIM4,b,stock\n")
    study = SHORT_HORIZON_STUDY | {"models": ["ridge"], "split": SPLIT}
    build_assets(
        workspace := create_simulated_workspace(root, PANEL, {"instruments": "kinds.csv"}, **study),
        "lab/metrics",
        "lab/holdout",
    )
    return workspace


def test_crps_matches_the_stored_steps_and_labels(panel):
    rows = panel.sql("""
        SELECT step, value, df, mu, scale FROM lab.steps JOIN lab.labels USING (symbol, origin)
        WHERE model = 'ridge' AND target = 'step_return' AND horizon = step AND value IS NOT NULL""")
    crps = scoringrules.crps_t(*rows.drop("step").to_numpy().T, backend="numpy")
    crps_by_model = query_scores(panel, "crps")
    assert crps_by_model["ridge"]["value"] == pytest.approx(crps.mean(), rel=1e-5)
    stored_losses = panel.sql(
        "SELECT sum(crps * steps) / sum(steps), sum(steps)::INT FROM lab.losses WHERE model = 'ridge'"
    )
    assert stored_losses.row(0) == (pytest.approx(crps.mean(), rel=1e-5), len(crps))
    for baseline in ("random-walk", "seasonal-har"):
        skill = query_scores(panel, "crps_skill", f"horizon IS NULL AND slice IS NULL AND baseline = '{baseline}'")[
            "ridge"
        ]
        assert skill["value"] == pytest.approx(1 - crps_by_model["ridge"]["value"] / crps_by_model[baseline]["value"])


def test_derived_quantiles_cover_their_labels(panel):
    rows = panel.sql("""
        SELECT target, avg((value <= q90)::INT) AS below FROM lab.predictions
        JOIN lab.labels USING (symbol, origin, target, horizon) WHERE model = 'seasonal-har' GROUP BY ALL""")
    expected = dict.fromkeys(["return", "realized_variance", "high_excursion", "low_excursion"], 0.9)
    assert dict(rows.rows()) == pytest.approx(expected, abs=0.1)


def test_volatility_skill_generalizes_to_held_out_symbols_and_no_direction_is_found(panel):
    assert set(panel.sql("SELECT symbol FROM lab.splits WHERE role IN ('fit', 'stop')")["symbol"]) == {"SIM2", "SIM3"}
    random_walk_filter = "horizon IS NULL AND model = 'seasonal-har' AND baseline = 'random-walk'"
    assert query_scores(panel, "crps_skill", random_walk_filter, "slice")["held_out=true"]["low"] > 0
    null = query_scores(panel, "accuracy", "horizon = 5 AND slice IS NULL")["ridge"]
    assert null["low"] <= 0.5 <= null["high"]


def test_subgroups_divide_the_rows_at_thresholds_from_training(panel):
    crps_by_slice = query_scores(panel, "crps", "horizon IS NULL AND model = 'random-walk'", "slice")
    for name in ("asset_class", "sector", "volatility", "traded_value", "time_of_day", "year", "stress"):
        parts = [row["n"] for part, row in crps_by_slice.items() if part and part.startswith(f"{name}=")]
        assert len(parts) > 1, name
        assert sum(parts) == crps_by_slice[None]["n"], name
    features = panel.table("lab.features")
    limit = features.filter(pl.col("origin") < parse_utc(SPLIT["validation"]))["log_scale"].quantile(2 / 3)
    scored = panel.table("lab.losses").filter(model="random-walk").drop_nulls().join(features, ["symbol", "origin"])
    assert crps_by_slice["volatility=high"]["n"] == (scored["log_scale"] > limit).sum()
    assert crps_by_slice["stress=true"]["value"] > crps_by_slice["stress=false"]["value"]


def test_holdout_steps_are_hidden_until_opened_and_then_visible_only_for_that_model(panel):
    assert set(panel.table("lab.steps")["role"]) == {"validation"}
    graph = WorkspaceGraph(panel.root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, "seasonal-har", "a test", again=False)
    build_assets(panel, "lab/holdout")
    for table in ("steps", "predictions", "metrics"):
        assert set(panel.table(f"lab.{table}").filter(role="holdout")["model"]) == {"random-walk", "seasonal-har"}
    assert query_scores(panel, "crps_skill", role="holdout")["seasonal-har"]["n"] > 100


def test_an_injected_trend_is_detected_in_a_24_7_market_and_improves_the_copula(tmp_path):
    market = Market(symbols=1, interval=timedelta(minutes=1), days=30, signal=0.4, memory=5, tail=30)
    copula = {"name": "mrpt-copula", "params": {"parent": "seasonal-har", "epochs": 2, "learning_rate": 0.05}}
    study = SHORT_HORIZON_STUDY | {
        "models": ["ridge", copula],
        "split": {"validation": 0.4, "holdout": 0.02},
        "costs_bps": [0],
    }
    workspace = create_simulated_workspace(tmp_path, market, **study)
    build_assets(workspace, "lab/metrics", "lab/significance", "lab/backtests")
    assert query_scores(workspace, "accuracy", "horizon = 5 AND slice IS NULL")["ridge"]["low"] > 0.5
    assert workspace.table("lab.backtests").filter(model="ridge", horizon=5)["net_bps"].item() > 0
    midnight = workspace.table("lab.losses").filter(pl.col("origin").dt.time() == parse_utc("2024-01-01").time())
    assert midnight["crps"].count() > 0.9 * midnight.height > 0
    joint = workspace.table("lab.significance").filter(model="mrpt-copula", baseline="independent", loss="variogram")
    assert joint["low"].item() > 0
    graph = WorkspaceGraph(tmp_path)
    compared = graph.get_study_steps("lab").evaluation.significance.compare_models(
        graph.context, "mrpt-copula", "seasonal-har"
    )
    energy = query_scores(workspace, "energy_skill", "horizon IS NULL AND slice IS NULL AND baseline = 'independent'")
    assert (compared.loss, compared.skill) == ("energy", pytest.approx(energy["mrpt-copula"]["value"]))

    next_day = next(simulate(market)).head(1440).with_columns(pl.col("ts") + timedelta(days=30))
    next_day.write_parquet(tmp_path / "data" / "night.parquet")
    built = build_assets(workspace, "lab/metrics", "lab/significance")
    assert set(query_scores(workspace, "crps", role="forward")) == set(query_scores(workspace, "crps"))
    assert (built["lab/metrics"], built["lab/losses"]) == (4, 4)
    assert not [key for key in built if "models" in key or "significance" in key]


@pytest.mark.parametrize("size", ["quick", "full"])
def test_every_preset_resolves(tmp_path, size):
    (tmp_path / "data").mkdir()
    create_simulated_workspace(
        tmp_path, PANEL, recipe="intraday-paths", size=size, models=list_preset_names("intraday-paths")
    )
    models = WorkspaceGraph(tmp_path).get_study_steps("lab").study.models
    assert {model.params.preset for model in models.values() if hasattr(model.params, "preset")} == {
        "tiny" if size == "quick" else "base"
    }
    assert [model.name for model in models["mrpt-copula"].family] == ["seasonal-har", "mrpt", "mrpt-copula"]


PLUGIN = """
@purgeline.model("mine")
class Mine(purgeline.ArrayModel):
    def needs(self): return purgeline.Needs(learns=False, kinds=("step_return",))
    def fit(self, fit, stop): self.state = {{"spread": np.nanstd(fit.target, axis=0)}}
    def predict(self, inputs):
        scale = np.tile(self.state["spread"], (len(inputs), 1))
        return {}
"""


@pytest.mark.parametrize(
    ("forecast", "message"),
    [
        ("purgeline.Forecast(point=scale)", "mine forecasts a path. Return"),
        ("purgeline.Forecast(steps=purgeline.Steps(0, scale, 5))", r"`mu` of shape \(\). It must be \(rows, steps\)"),
        ("purgeline.Forecast(steps=purgeline.Steps(0 * scale, -scale, 5 + scale))", "a scale is positive"),
        ("purgeline.Forecast(steps=purgeline.Steps(0 * scale, scale, 1 + 0 * scale))", "degrees of freedom exceed 1"),
    ],
)
def test_a_plugin_with_an_invalid_distribution_is_rejected(tmp_path, forecast, message):
    market = Market(symbols=1, interval="5m", days=15)
    study = {"recipe": "intraday-paths", "models": ["mine"], "horizons": [2], "stride": 12}
    with pytest.raises((ModelError, DataError), match=message):
        build_assets(
            create_plugin_workspace(tmp_path, PLUGIN.format(forecast), market=market, **study), "lab/predictions"
        )


def test_changing_a_short_horizon_recomputes_predictions_without_a_refit(tmp_path):
    market = Market(symbols=1, interval="5m", days=15)
    study = {"recipe": "intraday-paths", "models": [], "stride": 12}
    build_assets(create_simulated_workspace(tmp_path, market, horizons=[1, 3], **study), "lab/predictions")
    workspace = create_simulated_workspace(tmp_path, market, horizons=[2, 3], **study)
    assert "lab/models/random_walk" not in build_assets(workspace, "lab/predictions")
    assert set(workspace.table("lab.predictions")["horizon"]) == {2, 3}


def test_changed_weights_change_the_identity_of_a_zero_shot_model(tmp_path, tiny_bolt):
    shutil.copytree(tiny_bolt, tmp_path / "bolt")
    study = {"recipe": "intraday-paths", "models": [{"name": "chronos", "params": {"backbone": "bolt"}}], "stride": 12}
    workspace = create_simulated_workspace(tmp_path, Market(symbols=1, interval="5m", days=15), horizons=[2], **study)
    identities = set()
    for _ in range(2):
        assert "lab/models/chronos" in build_assets(workspace, "lab/models/chronos")
        graph = WorkspaceGraph(tmp_path)
        fit = graph.get_study_steps("lab").predictions.fits["chronos"]
        configuration_id = compute_configuration_id(fit.study, fit.model, graph.context.get_current_manifest(fit), ())
        identities |= {configuration_id, read_lock(tmp_path).studies["lab"].revisions["bolt"]}
        with (tmp_path / "bolt" / "config.json").open("a") as config:
            config.write(" ")
    assert len(identities) == 4


def test_path_models_reject_export(panel, tmp_path):
    with pytest.raises(DataError, match="ridge cannot be exported"):
        panel.export("lab", "ridge", tmp_path / "out")
