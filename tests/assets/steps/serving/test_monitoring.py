import numpy as np
import polars as pl
import pytest

from helpers.bar_feed import KEYS, QUANTILES, SimulatedFeed
from purgeline.workspace.graph import WorkspaceGraph


def read_check_results(feed):
    return WorkspaceGraph(feed.workspace.root).context.store.read_manifest("lab/monitoring").verdicts


def test_stationary_market_passes_checks_and_is_scored_daily(tmp_path):
    feed = SimulatedFeed(tmp_path, horizons=[4])
    feed.run_nightly(60)
    assert all("Too few" in result.message for result in read_check_results(feed).values())
    feed.run_nightly(80)
    assert all(result.passed for result in read_check_results(feed).values())

    truth = feed.read_table("labels").filter(target="return").drop_nulls("value")
    baseline = feed.read_table("predictions").filter(model="marginal", role="forward")
    model_rows, baseline_rows = (rows.join(truth, on=KEYS) for rows in (feed.read_table("forecasts"), baseline))

    def compute_pinball_loss(rows):
        errors = rows.select("value").to_numpy() - rows.select(QUANTILES).to_numpy()
        levels = np.array([5, 25, 50, 75, 95]) / 100
        return np.maximum(levels * errors, (levels - 1) * errors).mean()

    days = feed.read_table("monitoring")
    assert (days.height, days["n"].sum()) == (20, model_rows.height)
    assert days[-1, "rolling_skill"] == pytest.approx(
        1 - compute_pinball_loss(model_rows) / compute_pinball_loss(baseline_rows)
    )
    assert days[-1, "rolling_coverage"] == pytest.approx(
        model_rows["value"].is_between(model_rows["q05"], model_rows["q95"]).mean()
    )


def test_volatility_jump_fails_coverage_and_drift_checks(tmp_path):
    feed = SimulatedFeed(tmp_path)
    feed.run_nightly(60)
    for path, rows in feed.bars.items():
        level = rows.filter(pl.col("ts") < feed.anchor)[-1, "close"]
        prices = pl.col("open", "high", "low", "close")
        amplified_prices = pl.when(pl.col("ts") >= feed.anchor).then((prices / level) ** 6 * level).otherwise(prices)
        feed.bars[path] = rows.with_columns(amplified_prices)
    feed.run_nightly(80)
    results = read_check_results(feed)
    assert "not calibrated" in results["rolling_coverage"].message
    assert "left their range in training" in results["feature_drift"].message
    assert not results["rolling_coverage"].passed
    assert not results["feature_drift"].passed
    assert feed.read_table("drift")["median_percentile"].max() > 99


def test_forecasts_worse_than_the_baselines_fail_the_skill_check(tmp_path):
    source = """
        @purgeline.model("wide")
        class Wide(purgeline.ArrayModel):
            def fit(self, fit, stop):
                self.state = {"quantiles": 4 * np.nanquantile(fit.target, self.task.levels, axis=0).T}

            def predict(self, inputs):
                return purgeline.Forecast(quantiles=np.tile(self.state["quantiles"], (len(inputs), 1, 1)))
    """
    feed = SimulatedFeed(tmp_path, source=source, models=["wide"], serve="wide")
    feed.run_nightly(60)
    feed.run_nightly(70)
    assert not read_check_results(feed)["rolling_skill"].passed
    assert "over marginal was -" in read_check_results(feed)["rolling_skill"].message
