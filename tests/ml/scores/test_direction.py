import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.ml.scores.sample import Sample
from purgeline.ml.scores.scorers import compute_all_scores

LEVELS = (0.1, 0.5, 0.9)
DAYS = np.repeat(np.arange(200), 20)


def compute_scores(forecast, returns, band=0.0, days=DAYS, horizon=0, **baselines):
    direction = np.where(np.abs(returns) > band, np.sign(returns), np.nan)
    sample = Sample(forecast, baselines, returns, np.ones_like(returns), LEVELS, DayBootstrap(days), returns, direction)
    return {score.metric: score for score in compute_all_scores(sample) if score.horizon == horizon}


@pytest.fixture
def predictions():
    """Return probabilities with ties, and returns that they weakly predict."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(len(DAYS), 1))
    return np.round(stats.norm.cdf(0.2 * signal), 2) + 0.001, 0.1 * signal + rng.normal(0.1, 1, signal.shape)


def test_filtered_row_scores_match_scikit_learn(predictions):
    p_up, returns = predictions
    scores = compute_scores(Forecast(p_up=p_up), returns, band=0.5, coin=Forecast(p_up=np.full_like(p_up, 0.6)))
    is_retained = np.abs(returns) > 0.5
    p = p_up[is_retained]
    up = returns[is_retained] > 0
    brier = metrics.brier_score_loss(up, p)
    is_confident = (p >= 0.6) | (p <= 0.4)
    expected = {
        "accuracy": metrics.accuracy_score(up, p > 0.5),
        "accuracy_gain": metrics.accuracy_score(up, p > 0.5) - up.mean(),
        "accuracy_all_rows": metrics.accuracy_score(returns > 0, p_up > 0.5),
        "balanced_accuracy": metrics.balanced_accuracy_score(up, p > 0.5),
        "mcc": metrics.matthews_corrcoef(up, p > 0.5),
        "auc": metrics.roc_auc_score(up, p),
        "brier": brier,
        "brier_skill": 1 - brier / metrics.brier_score_loss(up, np.full(len(up), 0.6)),
        "accuracy_confident": metrics.accuracy_score(up[is_confident], p[is_confident] > 0.5),
        "confident_coverage": is_confident.mean(),
    }
    assert {name: scores[name].value for name in expected} == pytest.approx(expected)
    counts = [scores[name].n for name in ("accuracy", "accuracy_all_rows", "accuracy_confident")]
    assert counts == [is_retained.sum(), len(DAYS), is_confident.sum()]


def test_binomial_interval_and_p_value_match_scipy(predictions):
    p_up, returns = predictions
    scores = compute_scores(Forecast(p_up=p_up), returns)
    hit_count = int(((p_up > 0.5) == (returns > 0)).sum())
    assert scores["accuracy_binomial"].interval == pytest.approx(stats.binomtest(hit_count, len(DAYS)).proportion_ci())
    assert scores["p_binomial"].value == pytest.approx(
        stats.binomtest(hit_count, len(DAYS), alternative="greater").pvalue
    )


@pytest.mark.parametrize("hit_count", [0, 10])
def test_binomial_interval_matches_scipy_at_zero_and_full_accuracy(hit_count):
    scores = compute_scores(Forecast(point=np.full((10, 1), hit_count - 5.0)), np.ones((10, 1)), days=np.zeros(10, int))
    assert scores["accuracy_binomial"].interval == pytest.approx(stats.binomtest(hit_count, 10).proportion_ci())
    assert scores["p_binomial"].value == pytest.approx(0.5**hit_count)
    assert not {"auc", "balanced_accuracy", "p_clustered"} & scores.keys()


def test_duplicated_symbol_narrows_binomial_but_not_clustered_interval(predictions):
    p_up, returns = predictions
    single_scores = compute_scores(Forecast(p_up=p_up), returns)
    duplicated_scores = compute_scores(
        Forecast(p_up=np.tile(p_up, (4, 1))), np.tile(returns, (4, 1)), days=np.tile(DAYS, 4)
    )
    width = np.ptp(single_scores["accuracy_binomial"].interval)
    # With eight blocks, the interval has the quantile of Student's t with 7 degrees of freedom.
    assert np.ptp(single_scores["accuracy"].interval) == pytest.approx(width * 2.365 / 1.96, rel=0.25)
    assert np.ptp(duplicated_scores["accuracy_binomial"].interval) == pytest.approx(width / 2, rel=0.02)
    assert duplicated_scores["accuracy"].interval == pytest.approx(single_scores["accuracy"].interval)
    assert duplicated_scores["p_clustered"].value == pytest.approx(single_scores["p_clustered"].value)
    assert duplicated_scores["p_binomial"].value < single_scores["p_binomial"].value


def test_clustered_test_keeps_nominal_size_on_correlated_noise_unlike_binomial():
    rng = np.random.default_rng(1)
    days = np.repeat(np.arange(120), 10)
    noise = np.repeat(rng.normal(size=(200, 2, 120, 1)), 10, axis=2)
    runs = [compute_scores(Forecast(point=point), returns, days=days) for point, returns in noise]
    assert np.mean([run["p_clustered"].value < 0.05 for run in runs]) < 0.1
    assert np.mean([run["p_binomial"].value < 0.05 for run in runs]) > 0.2


def test_auc_draws_match_exact_reranking(predictions):
    p_up, returns = predictions
    draws = compute_scores(Forecast(p_up=p_up), returns)["auc"].draws
    weights = DayBootstrap(DAYS).weights
    up = returns[:, 0] > 0
    down = returns[:, 0] < 0
    wins = (1 + np.sign(p_up[up] - p_up[down].T)) / 2
    exact = [row[up] @ wins @ row[down] / row[up].sum() / row[down].sum() for row in weights[:30, DAYS]]
    assert draws[:30] == pytest.approx(exact, abs=1e-3)


def test_top_confidence_buckets_select_strongest_signals():
    point = np.arange(1.0, 101)[:, None] * np.tile([[1], [-1]], (50, 1))
    returns = np.where(np.abs(point) > 90, point, -point)
    scores = compute_scores(Forecast(point=point), returns, days=np.arange(100))
    buckets = [(scores[f"accuracy_top_{top}"].n, scores[f"accuracy_top_{top}"].value) for top in (50, 20, 5)]
    assert buckets == [(50, 0.2), (20, 0.5), (5, 1.0)]


@pytest.mark.parametrize(
    ("kinds", "accuracy"), [(("p_up", "point", "quantiles"), 1), (("point", "quantiles"), 0), (("quantiles",), 1)]
)
def test_signal_uses_probability_then_point_then_median(predictions, kinds, accuracy):
    returns = predictions[1]
    outputs = {"p_up": stats.norm.cdf(returns), "point": -returns, "quantiles": returns[..., None] + [-9, 0, 9]}
    assert compute_scores(Forecast(**{kind: outputs[kind] for kind in kinds}), returns)["accuracy"].value == accuracy


def test_zero_signal_scores_at_chance_and_empty_baseline_is_skipped(predictions):
    scores = compute_scores(Forecast(point=np.zeros((len(DAYS), 1))), predictions[1], other_target=Forecast())
    assert [scores[name].value for name in ("accuracy", "auc", "mcc")] == pytest.approx([0.5, 0.5, 0])
    assert "accuracy_gain" not in scores


def test_pooled_score_averages_only_horizons_with_known_outcomes(predictions):
    returns = predictions[1]
    outcomes = np.hstack([returns, -returns, np.full_like(returns, np.nan)])
    forecast = Forecast(point=np.tile(returns, 3))
    assert compute_scores(forecast, outcomes, horizon=None)["accuracy"].value == 0.5
    assert not compute_scores(forecast, outcomes, horizon=2)
