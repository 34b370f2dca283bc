import numpy as np
import pytest

from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores import catalog
from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.ml.scores.losses import RowLoss
from purgeline.ml.scores.metric import make_mean_metric, make_skill_metric
from purgeline.ml.scores.registry import find_metric, list_metrics
from purgeline.ml.scores.sample import Sample
from purgeline.ml.scores.scorers import compute_all_scores

LEVELS = (0.0125, 0.25, 0.5, 0.75, 0.9875)


@pytest.fixture
def sample():
    truth, point, baseline_point = np.random.default_rng(0).normal(size=(3, 400, 2))
    forecast, baseline = (
        Forecast(values, values[..., None] + np.arange(-2, 3), 1 / (1 + np.exp(-values)))
        for values in (point, baseline_point)
    )
    bootstrap = DayBootstrap(np.arange(400) // 10)
    unit = np.tile([1.0, 2.0], (400, 1))
    return Sample(forecast, {"other": baseline}, truth, unit, LEVELS, bootstrap, truth, np.sign(truth))


def test_metric_names_are_unique():
    names = [metric.name for metric in list_metrics()]
    assert len(names) == len(set(names))


def test_scorers_yield_exactly_the_registered_metrics(sample):
    scores = compute_all_scores(sample)
    assert len({(score.metric, score.horizon, score.baseline) for score in scores}) == len(scores)
    assert all(find_metric(score.metric).is_relative == bool(score.baseline) for score in scores)
    missing = {metric.name for metric in list_metrics() if metric.compute} - {score.metric for score in scores}
    assert missing == {"coverage_90", "below_q05"}


@pytest.mark.parametrize("name", ["coverage_", "coverage_100", "below_q", "pit_07", "auc_skill"])
def test_malformed_family_member_is_not_found(name):
    assert find_metric(name) is None


def test_mean_and_skill_of_a_row_loss_omit_its_unscored_rows(sample, monkeypatch):
    def compute_error_on_rises(inputs):
        return np.where(inputs.truth > 0, np.abs(inputs.truth - inputs.forecast.point), np.nan)

    metric = make_mean_metric("rise_error", RowLoss("error on rises", compute_error_on_rises, unit_power=1))
    monkeypatch.setattr("purgeline.ml.scores.scorers.METRICS", [*catalog.METRICS, metric, make_skill_metric(metric)])
    scores = {(score.metric, score.horizon): score for score in compute_all_scores(sample)}
    is_rise = sample.truth > 0
    errors, baseline_errors = (
        np.abs(sample.truth - forecast.point).mean(axis=0, where=is_rise)
        for forecast in (sample.forecast, sample.baselines["other"])
    )
    assert scores["rise_error", None].value == pytest.approx((errors[0] + errors[1] / 2) / 2)
    assert scores["rise_error", 1].n == is_rise[:, 1].sum()
    assert scores["rise_error_skill", 1].value == pytest.approx(1 - errors[1] / baseline_errors[1])
