import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from helpers.bar_feed import DAY, KEYS, QUANTILES, WEEKLY, SimulatedFeed
from helpers.builders import build_assets
from purgeline.assets.steps.inputs.repin import repin_split
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market
from purgeline.workspace.graph import WorkspaceGraph

# A model that forecasts its training quantiles, and distorts them if its rows extend past `after`.
DISTORTED_MODEL_SOURCE = """
    class DistortionParams(purgeline.Params):
        after: int = 2**62
        stretch: float = 1
        shift: float = 0

    @purgeline.model("distorted")
    class Distorted(purgeline.ArrayModel):
        params_type = DistortionParams

        def fit(self, fit, stop):
            quantiles = np.nanquantile(fit.target, self.task.levels, axis=0).T
            if stop.inputs.origin.max() > self.params.after:
                quantiles = self.params.stretch * quantiles
                quantiles[:, 1:-1] += self.params.shift * quantiles[:, -1:]
            self.state = {"quantiles": quantiles, "last": stop.inputs.origin[-1:]}

        def predict(self, inputs):
            return purgeline.Forecast(quantiles=np.tile(self.state["quantiles"], (len(inputs), 1, 1)))
"""


def read_fold_states(feed):
    return feed.read_table("folds").select("fold", "state").rows()


@pytest.fixture(scope="module")
def backfilled_feed(tmp_path_factory):
    """Return a feed that was pinned at day 60 and next ran at day 76."""
    feed = SimulatedFeed(tmp_path_factory.mktemp("refits"), WEEKLY)
    feed.run_nightly(60, refit=True)
    feed.run_nightly(76, refit=True)
    return feed


@pytest.fixture
def feed(backfilled_feed, tmp_path):
    shutil.copytree(backfilled_feed.workspace.root, tmp_path, dirs_exist_ok=True)
    return SimulatedFeed(tmp_path, WEEKLY, days=76)


def test_backfill_refits_each_week_and_serves_newest_fold(backfilled_feed):
    assert read_fold_states(backfilled_feed) == [(0, "retired"), (1, "retired"), (2, "retired"), (3, "serving")]
    folds = backfilled_feed.read_table("folds")
    first = backfilled_feed.anchor + DAY / 96
    assert folds["trained_until"].to_list()[1:] == [first, first + 3.5 * DAY, first + 7 * DAY]
    assert "Too few unsealed rows" in folds[1, "reason"]
    assert "skill in pinball over version 3" in folds[3, "reason"]


def test_backfilled_origin_is_not_issued_by_fit_trained_on_later_bars(backfilled_feed):
    issued = backfilled_feed.read_table("forecasts")
    spans = issued.group_by("fold").agg(pl.min("origin")).sort("fold")
    assert spans.rows() == [
        (1, backfilled_feed.anchor + DAY / 96),
        (2, backfilled_feed.anchor + 7 * DAY),
        (3, backfilled_feed.anchor + 14 * DAY),
    ]
    batch = backfilled_feed.read_table("predictions").join(issued, on=["model", "fold", *KEYS], suffix="_issued")
    assert batch.height > 0.99 * issued.height
    assert batch.select(QUANTILES).equals(batch.select(pl.col(f"{name}_issued").alias(name) for name in QUANTILES))


def test_refit_exposes_no_holdout_rows(backfilled_feed):
    sealed = backfilled_feed.read_table("splits").filter(role="holdout")["origin"]
    for name in ("predictions", "forecasts"):
        assert not backfilled_feed.read_table(name)["origin"].is_between(sealed.min(), sealed.max()).any()
    assert backfilled_feed.read_table("fits")["fold"].unique().to_list() == [0]
    assert "holdout" not in backfilled_feed.read_table("metrics")["role"]


def test_nightly_run_between_refit_dates_fits_nothing(feed):
    feed.bars = {
        path: pl.concat([rows, rows.tail(96).with_columns(pl.col("ts") + DAY)]) for path, rows in feed.bars.items()
    }
    assert not {"lab/refits", "lab/models/vol_table"} & feed.run_nightly(77, refit=True).keys()


@pytest.mark.parametrize(
    ("distortion", "reason"), [({"stretch": 0.3}, "not calibrated"), ({"shift": 0.7}, "significantly worse")]
)
def test_miscalibrated_or_worse_refit_is_not_promoted(tmp_path, distortion, reason):
    after = 1_709_424_000_000_000  # 2024-03-03, two days past the anchor
    model = {"name": "distorted", "params": {"after": after, **distortion}}
    feed = SimulatedFeed(tmp_path, WEEKLY, DISTORTED_MODEL_SOURCE, models=[model], serve="distorted")
    feed.run_nightly(60, refit=True)
    feed.run_nightly(68, refit=True)
    assert read_fold_states(feed) == [(0, "retired"), (1, "serving"), (2, "rejected")]
    result = WorkspaceGraph(tmp_path).context.store.read_manifest("lab/promotions").verdicts["promotion"]
    assert not result.passed
    assert reason in result.message
    assert feed.read_table("forecasts")["version"].unique().to_list() == [2]


def test_rollback_persists_across_reruns_and_store_rebuild(feed):
    graph = WorkspaceGraph(feed.workspace.root)
    assert graph.get_serving_model("lab").roll_back(graph.context, None).number == 3
    assert graph.get_serving_model("lab").roll_back(graph.context, None).number == 2
    issued = feed.read_table("forecasts")
    shutil.rmtree(feed.workspace.root / ".purgeline")
    feed.run_nightly(76, refit=True)
    assert read_fold_states(feed) == [(0, "retired"), (1, "serving"), (2, "retired"), (3, "retired")]
    assert_frame_equal(feed.read_table("forecasts"), issued)
    assert feed.workspace.forecast("lab")["version"].unique().to_list() == [2]
    with pytest.raises(DataError, match="has versions 1 to 4, and no 9"):
        graph.get_serving_model("lab").roll_back(graph.context, 9)


def test_fit_is_not_served_after_settings_change(feed):
    feed.update_study(levels=[0.05, 0.5, 0.95])
    with pytest.raises(DataError, match="older than its settings"):
        feed.workspace.forecast("lab")
    build_assets(feed.workspace, "lab/metrics")
    assert feed.workspace.forecast("lab").select("version", "fold").unique().rows() == [(5, 0)]
    graph = WorkspaceGraph(feed.workspace.root)
    with pytest.raises(DataError, match="other settings or code"):
        graph.get_serving_model("lab").roll_back(graph.context, 4)


def test_a_corrected_bar_refits_only_the_folds_that_read_it(feed, backfilled_feed):
    original = feed.bars
    spike = pl.when(pl.col("ts") == backfilled_feed.anchor + 5 * DAY).then(1.03).otherwise(1)
    feed.bars = {path: rows.with_columns(pl.col("close", "high") * spike) for path, rows in feed.bars.items()}
    assert feed.run_nightly(76, refit=True)["lab/refits"] == 1
    assert read_fold_states(feed)[3:] == [(3, "retired"), (3, "serving")]
    feed.bars = original
    feed.run_nightly(76, refit=True)
    assert read_fold_states(feed)[3:] == [(3, "serving"), (3, "retired")]


def test_a_correction_does_not_undo_a_rollback(feed, backfilled_feed):
    graph = WorkspaceGraph(feed.workspace.root)
    graph.get_serving_model("lab").roll_back(graph.context, 3)
    spike = pl.when(pl.col("ts") == backfilled_feed.anchor + 5 * DAY).then(1.03).otherwise(1)
    feed.bars = {path: rows.with_columns(pl.col("close", "high") * spike) for path, rows in feed.bars.items()}
    feed.run_nightly(76, refit=True)
    assert read_fold_states(feed)[2:] == [(2, "serving"), (3, "retired"), (3, "rejected")]


def test_refit_on_daily_bars_reserves_enough_rows_for_promotion_test(tmp_path):
    market = Market(interval=DAY, days=900, calendar="XNYS", start="2021-01-01", outages=0)
    feed = SimulatedFeed(
        tmp_path, {"schedule": {"refit": "70d"}}, days=700, market=market, horizons=[1], dataset={"timezone": "UTC"}
    )
    feed.run_nightly(700, refit=True)
    feed.run_nightly(845, refit=True)
    assert "skill in pinball over version" in feed.read_table("folds")[-1, "reason"]


def test_corrupt_fit_is_not_archived(tmp_path):
    feed = SimulatedFeed(tmp_path)
    build_assets(feed.workspace, "lab/metrics")
    store = WorkspaceGraph(tmp_path).context.store
    (
        store.get_block_directory(store.read_manifest("lab/models/vol_table").blocks[0].fingerprint) / "settings.json"
    ).write_text("{}")
    with pytest.raises(DataError, match="is corrupt"):
        feed.workspace.forecast("lab")
    assert not (tmp_path / "records" / "fits").exists()


def test_versions_are_registered_and_champion_alias_loads_as_pyfunc(feed, monkeypatch, tmp_path_factory):
    import mlflow

    from purgeline.orchestration.launcher import create_tracker

    assert feed.workspace.rollback("lab", 3).filter(state="serving")["version"].item() == 3
    uri = create_tracker(WorkspaceGraph(feed.workspace.root)).uri
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    versions = mlflow.MlflowClient(uri).search_model_versions("name = 'lab'")
    assert sorted((int(version.version), version.tags["state"]) for version in versions)[2:] == [
        (3, "serving"),
        (4, "retired"),
    ]

    model = mlflow.pyfunc.load_model("models:/lab@champion")
    issued = feed.read_table("forecasts").filter(version=3).sort(KEYS)
    rows = feed.read_table("features").join(issued, on=["symbol", "origin"], how="semi")
    for frame in (rows, rows.select("symbol", "origin")):
        predicted = pl.DataFrame(model.predict(frame.to_pandas())).sort(KEYS)
        assert_frame_equal(predicted.select(*KEYS, *QUANTILES), issued.select(*KEYS, *QUANTILES))
        monkeypatch.setenv("PURGELINE_WORKSPACE", str(feed.workspace.root))
    holdout_keys = feed.read_table("splits").filter(role="holdout").select("symbol", "origin")
    holdout_features = feed.read_table("features").join(holdout_keys, on=["symbol", "origin"])
    for frame in (holdout_keys, holdout_features):
        with pytest.raises(DataError, match="sealed holdout"):
            model.predict(frame.to_pandas())
    monkeypatch.delenv("PURGELINE_WORKSPACE")
    exported_path = mlflow.artifacts.download_artifacts(
        "models:/lab@champion", dst_path=tmp_path_factory.mktemp("model")
    )
    with pytest.raises(DataError, match="sealed holdout"):
        mlflow.pyfunc.load_model(exported_path).predict(holdout_features.to_pandas())


def test_nightly_run_after_repin_hides_refit_predictions_in_new_holdout(feed):
    graph = WorkspaceGraph(feed.workspace.root)
    repin_split(graph.context, graph.get_study_steps("lab").tables.splits)
    feed.run_nightly(76)
    sealed = feed.read_table("splits").filter(role="holdout")["origin"]
    assert not feed.read_table("predictions")["origin"].is_between(sealed.min(), sealed.max()).any()


@pytest.mark.parametrize(
    ("split", "skipped_folds"),
    [({}, [4, 5, 6]), ({"scheme": "walk-forward", "folds": 1, "validation": 0.2, "window": "12d"}, [5, 6, 7])],
)
def test_folds_emptied_by_a_gap_are_skipped_and_reported(tmp_path, caplog, split, skipped_folds):
    """The `stop` periods of the folds due 42, 56 and 70 days after the anchor lie in the gap."""
    market = Market(days=118, symbols=1, interval="1h", outages=0)
    study = {"market": market, "horizons": [1], "stride": 1, "split": split}
    feed = SimulatedFeed(tmp_path, {"schedule": {"refit": "14d"}}, days=30, **study)
    build_assets(feed.workspace, "lab/splits")
    is_in_gap = pl.col("ts").is_between(feed.anchor + 15 * DAY, feed.anchor + 57 * DAY)
    feed.bars = {path: rows.filter(~is_in_gap) for path, rows in feed.bars.items()}
    feed.run_nightly(118, refit=True)
    folds = feed.read_table("folds")["fold"].to_list()
    assert [number for number in range(2, max(folds)) if number not in folds] == skipped_folds
    assert f"lab/refits skips fold {skipped_folds[0]} (due " in caplog.text
    issued = feed.read_table("forecasts").filter(pl.col("origin") > feed.anchor + 58 * DAY)
    assert issued["origin"].n_unique() == 30 * 24
