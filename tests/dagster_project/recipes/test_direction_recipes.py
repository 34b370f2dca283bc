from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from helpers.builders import build_assets, configure_workspace, create_simulated_workspace
from purgeline.warehouse.simulation.market import Market, simulate
from purgeline.warehouse.store.store import BlockStore
from purgeline.workspace.graph import WorkspaceGraph

MINUTE_MARKET = Market(interval=timedelta(minutes=1), days=30, signal=-0.1, memory=30)
TRANSFORMER = {"name": "ft-transformer-cqr", "target": "return", "params": {"width": 8, "layers": 1, "epochs": 1}}
MODELS = ["reversal", "logistic", "lightgbm", {"name": "mlp-cqr", "params": {"epochs": 1}}, TRANSFORMER]


def create_minute_study(root, transform=None, **study):
    if transform:
        (root / "data").mkdir()
        for bars in simulate(MINUTE_MARKET):
            transform(bars).write_parquet(root / "data" / f"{bars[0, 'symbol']}.parquet")
    return create_simulated_workspace(root, MINUTE_MARKET, **{"recipe": "minute-direction", "models": MODELS} | study)


def get_overall_scores(workspace, metric):
    rows = workspace.sql(
        f"""FROM lab.metrics WHERE metric = '{metric}' AND role = 'validation'
            AND fold IS NULL AND horizon IS NULL AND slice IS NULL"""
    )
    return {row["model"]: row for row in rows.to_dicts()}


def read_fit_files(workspace):
    store = BlockStore(workspace.root)
    fits = [manifest for manifest in store.iter_manifests() if "/models/" in manifest.key]
    return {
        fit.key: [path.read_bytes() for path in store.get_block_paths(fit.blocks[0]) if path.parent.name != "log"]
        for fit in fits
    }


@pytest.fixture(scope="module")
def minute_workspace(tmp_path_factory):
    workspace = create_minute_study(tmp_path_factory.mktemp("minute"))
    build_assets(workspace, "lab/metrics")
    return workspace


def test_an_injected_reversal_is_detected(minute_workspace):
    accuracy = get_overall_scores(minute_workspace, "accuracy")
    assert all(accuracy[model]["value"] > 0.56 for model in ("reversal", "logistic", "lightgbm", "mlp-cqr"))
    assert accuracy["majority"]["value"] < 0.55


def test_every_row_is_forecast_and_only_moves_beyond_the_band_are_scored(minute_workspace):
    rows = minute_workspace.sql(
        """SELECT p_up, value FROM lab.predictions JOIN lab.labels USING (symbol, origin)
           WHERE model = 'lightgbm' AND labels.target = 'return'"""
    )
    assert rows.height == minute_workspace.sql("FROM lab.splits WHERE role = 'validation'").height
    rows = rows.drop_nulls().with_columns(right=(pl.col("p_up") > 0.5) == (pl.col("value") > 0))
    beyond = rows.filter(pl.col("value").abs() > 10e-4)
    scored = get_overall_scores(minute_workspace, "accuracy")
    assert {row["n"] for row in scored.values()} == {beyond.height}
    assert scored["lightgbm"]["value"] == pytest.approx(beyond["right"].mean())
    assert get_overall_scores(minute_workspace, "accuracy_all_rows")["lightgbm"]["value"] == pytest.approx(
        rows["right"].mean()
    )


def test_the_minute_split_is_85_15_with_15_percent_of_training_for_early_stopping(minute_workspace):
    roles = minute_workspace.sql("SELECT role FROM lab.splits WHERE role != 'purged'")["role"].value_counts(
        normalize=True
    )
    assert dict(roles.rows()) == pytest.approx({"fit": 0.85 * 0.85, "stop": 0.85 * 0.15, "validation": 0.15}, abs=0.002)


def test_changing_validation_labels_changes_no_fitted_model(minute_workspace, tmp_path):
    """A separate workspace ensures that the models are refitted, not read from the cache."""
    start = minute_workspace.sql("SELECT min(origin) FROM lab.splits WHERE role = 'validation'").item()
    # The last bar before validation changes too: it ends the label of a purged row.
    later = pl.col("ts") >= start - timedelta(minutes=1)
    perturbation = pl.when(later).then(1 + 0.02 * (pl.col("ts").dt.epoch("s") / 60).sin()).otherwise(1)
    changed = create_minute_study(
        tmp_path, lambda bars: bars.with_columns(pl.col("open", "high", "low", "close") * perturbation)
    )
    build_assets(changed, "lab/splits", *read_fit_files(minute_workspace))
    query = """SELECT value FROM lab.labels JOIN lab.splits USING (symbol, origin)
               WHERE role = 'validation' AND target = 'sign' ORDER BY symbol, origin"""
    assert (changed.sql(query)["value"] != minute_workspace.sql(query)["value"]).mean() > 0.4
    assert len(read_fit_files(minute_workspace)) == 6
    assert read_fit_files(changed) == read_fit_files(minute_workspace)


@pytest.mark.slow
def test_the_ceiling_table_is_on_common_rows_and_only_order_flow_sees_a_signal_planted_there(tmp_path):
    def add_informed_takers(bars):
        rises_next = (pl.col("close").shift(-15) > pl.col("close")).fill_null(False)
        return bars.with_columns(taker_buy_volume=pl.col("volume") * (0.4 + 0.2 * rises_next), trades=10.0)

    create_minute_study(tmp_path, add_informed_takers)
    dataset = {"files": "data/*.parquet", "interval": "1m", "simulated": True, "until": "2024-01-13"}
    workspace = configure_workspace(
        tmp_path, datasets={"sim": dataset}, studies={"lab": {"recipe": "minute-ceiling", "dataset": "sim"}}
    )
    build_assets(workspace, "lab/metrics")
    accuracy = get_overall_scores(workspace, "accuracy")
    assert len(accuracy) == 11
    assert len({row["n"] for row in accuracy.values()}) == 1
    assert [name for name, row in accuracy.items() if row["value"] > 0.9] == ["8-order-flow"]
    fit_rows = dict(workspace.sql("SELECT model, fit_rows FROM lab.fits").rows())
    assert fit_rows["3-wide"] / fit_rows["4-de-overlapped"] == pytest.approx(3, rel=0.01)


def test_the_hourly_control_walks_forward_covers_80_percent_and_finds_nothing_in_noise(tmp_path):
    market = Market(interval=timedelta(hours=1), days=365, symbols=3, seed=1)
    workspace = create_simulated_workspace(tmp_path, market, recipe="hourly-direction", models=[TRANSFORMER])
    build_assets(workspace, "lab/metrics")
    fit_rows = workspace.sql("SELECT fit_rows FROM lab.fits WHERE model = 'majority' ORDER BY fold")["fit_rows"]
    assert len(fit_rows) == 5
    assert (np.diff(fit_rows) > 0).all()
    coverage, accuracy = (
        get_overall_scores(workspace, name)["ft-transformer-cqr"] for name in ("coverage_80", "accuracy")
    )
    assert coverage["low"] < 0.8 < coverage["high"]
    assert accuracy["low"] < 0.5 < accuracy["high"]


@pytest.mark.parametrize("size", ["quick", "full"])
@pytest.mark.parametrize(
    ("recipe", "interval"), [("minute-direction", "5m"), ("minute-ceiling", "1m"), ("hourly-direction", "15m")]
)
def test_every_size_of_each_recipe_resolves(tmp_path, recipe, interval, size):
    datasets = {"sim": {"files": "data/*.parquet", "interval": interval}}
    configure_workspace(
        tmp_path, datasets=datasets, studies={"lab": {"recipe": recipe, "dataset": "sim", "size": size}}
    )
    assert "lab/models/reversal" in [step.key for step in WorkspaceGraph(tmp_path).select_steps(["lab"])]


@pytest.mark.slow
def test_real_minute_accuracy_matches_an_independent_script(real_data, tmp_path):
    dataset = {"files": str(real_data / "crypto" / "spot_1m" / "*.parquet"), "interval": "1m"}
    study = {"recipe": "minute-direction", "dataset": "spot", "models": ["lightgbm"]}
    workspace = configure_workspace(tmp_path, datasets={"spot": dataset}, studies={"lab": study})
    build_assets(workspace, "lab/metrics")
    assert get_overall_scores(workspace, "accuracy")["lightgbm"]["value"] == pytest.approx(0.530, abs=0.006)
