"""The rejection rates of each test and interval under a true null, when the losses have a persistent component."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import ndtr

from purgeline.ml.scores.bootstrap import DayBootstrap, Score
from purgeline.ml.scores.chance import compute_chance_scores
from purgeline.ml.scores.pit import compute_pit_scores
from purgeline.ml.scores.significance import (
    compare_paired_losses,
    compute_diebold_mariano,
    compute_mcs_p_values,
)

ORIGINS = np.arange(2000)
BOOTSTRAP = DayBootstrap(ORIGINS // 8)


def simulate_series(*shape, persistent_fraction=0.03):
    """Return standard normal series (*shape, origins), of whose variance `persistent_fraction` is an AR(1) of 0.98."""
    rng = np.random.default_rng(0)
    persistent = lfilter([np.sqrt(1 - 0.98**2)], [1, -0.98], rng.normal(size=(*shape, len(ORIGINS) + 200)))[..., 200:]
    noise = rng.normal(size=persistent.shape)
    return np.sqrt(persistent_fraction) * persistent + np.sqrt(1 - persistent_fraction) * noise


def compute_rejection_rates(series):
    """Return the rates of Diebold-Mariano, the bootstrap p-value and the bootstrap interval, at 5%."""
    benchmark_losses = np.full(len(ORIGINS), 100.0)
    tests = [compare_paired_losses(100 + values, benchmark_losses, ORIGINS, BOOTSTRAP, 0) for values in series]
    return np.mean(
        [[test.test.p_value < 0.05, test.p_bootstrap < 0.05, np.prod(test.skill.interval) > 0] for test in tests],
        axis=0,
    )


@pytest.mark.parametrize("persistent_fraction", [0, 0.03])
def test_paired_tests_keep_their_size(persistent_fraction):
    rates = compute_rejection_rates(simulate_series(500, persistent_fraction=persistent_fraction))
    assert rates == pytest.approx([0.05] * 3, abs=0.03)


def test_paired_tests_detect_a_mean_of_four_standard_errors():
    series = simulate_series(200, persistent_fraction=0) + 4 / np.sqrt(len(ORIGINS))
    assert compute_rejection_rates(series).min() > 0.88


def test_diebold_mariano_keeps_its_size_at_the_holm_threshold_of_five_models():
    p_values = [[compute_diebold_mariano(values, 0).p_value for values in family] for family in simulate_series(400, 5)]
    assert (np.min(p_values, axis=1) < 0.05 / 5).mean() < 0.08


def test_confidence_set_retains_all_equal_models_nine_times_in_ten():
    minima = [compute_mcs_p_values(losses.T, BOOTSTRAP, 0).min() for losses in simulate_series(200, 4)]
    assert np.mean(np.array(minima) < 0.1) == pytest.approx(0.1, abs=0.06)


def test_accuracy_test_keeps_its_size():
    p_values = [
        score.value
        for values in simulate_series(400)
        for score in compute_chance_scores(Score("accuracy", 0, BOOTSTRAP.compute_mean(1.0 * (values > 0)), 2000))
        if score.metric == "p_clustered"
    ]
    assert np.mean(np.array(p_values) < 0.05) == pytest.approx(0.05, abs=0.03)


def test_pit_uniformity_test_keeps_its_size():
    p_values = [
        score.value
        for values in simulate_series(200)
        for score in compute_pit_scores(ndtr(values)[:, None], BOOTSTRAP, 0)
        if score.metric == "pit_ks_p"
    ]
    assert np.mean(np.array(p_values) < 0.05) < 0.08
