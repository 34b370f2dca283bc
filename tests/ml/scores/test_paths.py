from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scoringrules
from scipy import stats

from purgeline.ml.distributions.steps import STEP_LEVELS, Steps
from purgeline.ml.scores import ensembles
from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.ml.scores.path_losses import compute_path_losses, select_loss_rows
from purgeline.ml.scores.paths import compute_path_row_loss, compute_path_scores

ROWS = 1500
LENGTH = 12
HORIZONS = (3, 12)
SCALE = 2e-4
DF = 5.0
SHAPE = (ROWS, LENGTH)
DAYS = DayBootstrap(np.arange(ROWS) // 10)
INDEPENDENT = Steps(np.zeros(SHAPE), np.full(SHAPE, SCALE), np.full(SHAPE, DF))
MODELS = {
    "true": replace(INDEPENDENT, loadings=np.full((*SHAPE, 1), 0.6)),
    "independent": INDEPENDENT,
    "wide": replace(INDEPENDENT, scale=1.5 * INDEPENDENT.scale),
}


@cache
def simulate_outcomes():
    """Return steps with correlation 0.36. Every fifth row ends early, every seventh has a gap, and one is all NaN."""
    rng = np.random.default_rng(0)
    normal_scores = 0.6 * rng.normal(size=(ROWS, 1)) + 0.8 * rng.normal(size=SHAPE)
    steps = SCALE * stats.t.ppf(stats.norm.cdf(normal_scores), DF)
    steps[::5, 6:] = steps[::7, 1] = steps[3] = np.nan
    return steps


def compute_losses(steps, outcomes, keys=None):
    keys = np.arange(len(outcomes)) if keys is None else keys
    return compute_path_losses(steps, outcomes, keys, np.full(len(outcomes), SCALE), HORIZONS)


@cache
def get_model_losses(name):
    return compute_losses(MODELS[name], simulate_outcomes())


@cache
def get_model_scores(name):
    computed_scores = compute_path_scores(
        get_model_losses(name), {"independent": get_model_losses("independent")}, DAYS
    )
    return {(score.metric, score.horizon): score for score in computed_scores}


def test_ensemble_scores_match_scoringrules_on_observed_steps():
    rng = np.random.default_rng(1)
    paths = 50 + rng.standard_t(4, (3, 7, 20))
    outcomes = 50 + rng.normal(size=(3, 7))
    reference_options = {"estimator": "fair", "backend": "numpy"}
    assert ensembles.compute_ensemble_crps(paths, outcomes) == pytest.approx(
        scoringrules.crps_ensemble(outcomes, paths, **reference_options)
    )
    outcomes[:, [2, 6]] = np.nan
    observed = outcomes[:, [0, 1, 3, 4, 5]], paths[:, [0, 1, 3, 4, 5]].swapaxes(1, 2)
    float32_paths = paths.astype(np.float32)
    assert ensembles.compute_energy_score(float32_paths, outcomes) == pytest.approx(
        scoringrules.es_ensemble(*observed, **reference_options), rel=1e-4
    )
    assert ensembles.compute_variogram_score(float32_paths, outcomes) == pytest.approx(
        scoringrules.vs_ensemble(*observed, **reference_options), rel=1e-4
    )


def test_step_scores_match_reference_means_over_observed_steps():
    outcomes = simulate_outcomes()[~np.isnan(simulate_outcomes())]
    distribution = stats.t(DF, 0, SCALE)
    alphas = np.array([0.5, 0.2, 0.05])
    levels = np.array(STEP_LEVELS)
    intervals = scoringrules.interval_score(
        outcomes,
        *(np.tile(distribution.ppf(tail_levels), (len(outcomes), 1)) for tail_levels in (alphas / 2, 1 - alphas / 2)),
        alphas,
        backend="numpy",
    )
    expected = {
        "crps": scoringrules.crps_t(outcomes, DF, 0, SCALE, backend="numpy").mean(),
        "quantile_loss": scoringrules.quantile_score(
            outcomes[:, None], distribution.ppf(levels), levels, backend="numpy"
        ).mean(),
        "wis": (np.abs(outcomes) / 2 + intervals @ alphas / 2).mean() / 3.5,
        "log_score": -distribution.logpdf(outcomes).mean(),
        "coverage_80": (np.abs(outcomes) <= distribution.ppf(0.9)).mean(),
        "width_95": 2 * distribution.ppf(0.975),
        "pit_ks": stats.kstest(outcomes, distribution.cdf).statistic,
        "pit_95": (outcomes > distribution.ppf(0.95)).mean(),
    }
    assert {metric: get_model_scores("true")[metric, None].value for metric in expected} == pytest.approx(
        expected, rel=1e-3
    )
    assert get_model_scores("true")["crps_sampled", None].value == pytest.approx(expected["crps"], rel=3e-3)
    assert get_model_scores("true")["crps", None].n == ROWS - 1


def test_horizon_scores_of_gaussian_random_walk_match_closed_forms():
    steps = replace(INDEPENDENT, mu=np.full(SHAPE, 1e-9), df=np.full(SHAPE, np.inf))
    actual = {
        score.metric: score
        for score in compute_path_scores(compute_losses(steps, simulate_outcomes()), {}, DAYS, True)
        if score.horizon == 1
    }
    complete_paths = simulate_outcomes()[~np.isnan(simulate_outcomes()).any(axis=1)]
    total = complete_paths.sum(axis=1)
    ratio = np.square(complete_paths).mean(axis=1) / SCALE**2
    width = SCALE * np.sqrt(LENGTH)
    events = np.array([total < -2 * width, total > 2 * width])
    assert actual["crps"].n == len(complete_paths)
    assert actual["crps"].value == pytest.approx(
        scoringrules.crps_normal(total, 0, width, backend="numpy").mean(), 3e-3
    )
    assert actual["qlike"].value == pytest.approx((ratio - np.log(ratio) - 1).mean(), rel=1e-5)
    assert actual["tail_brier"].value == pytest.approx(np.square(events - stats.norm.cdf(-2)).mean(), rel=0.01)
    assert actual["accuracy"].value == pytest.approx((total > 0).mean())
    assert actual["balanced_accuracy"].value == 0.5
    assert "pit_ks" not in actual


def test_true_copula_is_calibrated_and_beats_independence_on_joint_scores():
    true = get_model_scores("true")
    independent = get_model_scores("independent")
    assert true["crps_skill", None].value == 0
    for key in [("energy_skill", None), ("variogram_skill", None), ("crps_skill", 1), ("tail_brier_skill", 1)]:
        assert true[key].interval[0] > 0
    for percent in (50, 80, 95):
        low, high = true[f"coverage_{percent}", 1].interval
        assert independent[f"coverage_{percent}", 1].value < low < percent / 100 < high
    assert true["pit_ks_p", None].value > 0.05 > get_model_scores("wide")["pit_ks_p", None].value
    assert true["pit_ks", None].interval[0] == 0 < get_model_scores("wide")["pit_ks", None].interval[0]


def test_resampling_changes_skill_by_small_fraction_of_interval():
    redrawn = [
        compute_losses(MODELS[name], simulate_outcomes(), np.arange(ROWS) + ROWS) for name in ("true", "independent")
    ]
    for score in compute_path_scores(redrawn[0], {"independent": redrawn[1]}, DAYS, skip_diagnostics=True):
        if score.baseline:
            low, high = score.interval
            assert abs(score.value - get_model_scores("true")[score.metric, score.horizon].value) <= (high - low) / 3


@pytest.mark.parametrize(("metric", "horizon"), [("crps", None), ("crps", 1), ("qlike", None), ("variogram", None)])
def test_row_losses_average_to_score(metric, horizon):
    assert np.nanmean(compute_path_row_loss(get_model_losses("true"), metric, horizon)) == pytest.approx(
        get_model_scores("true")[metric, horizon].value
    )


def test_row_losses_are_bitwise_identical_in_any_batch():
    for rows in (np.array([1499]), np.array([700, 3, 5, 7])):
        subset_losses = compute_losses(MODELS["true"][rows], simulate_outcomes()[rows], rows)
        np.testing.assert_equal(subset_losses, select_loss_rows(get_model_losses("true"), rows))


def test_flat_path_has_finite_losses_and_unobserved_path_has_no_score():
    flat = compute_losses(INDEPENDENT[:1], np.zeros((1, LENGTH)))
    assert [name for name, values in flat.items() if not np.isfinite(values).all()] == [
        "accuracy",
        "accuracy_of_rises",
        "accuracy_of_falls",
    ]
    assert (
        compute_path_scores(select_loss_rows(get_model_losses("true"), np.array([3])), {}, DayBootstrap(np.array([0])))
        == []
    )


def test_horizon_pit_is_uniform_under_true_distribution():
    row_count = 40_000
    steps = Steps(np.zeros((row_count, 2)), np.ones((row_count, 2)), np.full((row_count, 2), np.inf))
    outcomes = np.random.default_rng(0).standard_normal((row_count, 2))
    pit = compute_path_losses(steps, outcomes, np.arange(row_count), np.ones(row_count), [2])["pit"].ravel()
    assert stats.chisquare(np.histogram(pit, 20, (0, 1))[0]).pvalue > 0.01
