import numpy as np
import pytest
from scipy.stats import ttest_1samp

from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.ml.scores.significance import (
    adjust_p_values,
    compare_paired_losses,
    compute_diebold_mariano,
    compute_mcs_p_values,
)

rng = np.random.default_rng(0)


def test_variance_is_positive_for_alternating_differences():
    result = compute_diebold_mariano(np.array([2.0, 0] * 4), overlap=1)
    cosines = np.cos(np.pi * np.outer([1, 2], np.arange(8) + 0.5) / 8) / 2
    variance = np.mean((cosines @ ([2.0, 0] * 4)) ** 2)
    assert variance > 0
    assert (result.variance, result.statistic) == pytest.approx((variance, np.sqrt(8 / variance)))


def test_diebold_mariano_on_a_short_series_without_overlap_equals_t_test():
    differences = rng.normal(0.2, 1, 9)
    assert compute_diebold_mariano(differences, overlap=0).p_value == pytest.approx(ttest_1samp(differences, 0).pvalue)


@pytest.mark.parametrize("overlap", [0, 15, 95])
def test_bandwidth_is_never_below_the_overlap(overlap):
    differences = np.diff(np.random.default_rng(0).normal(size=1001))
    assert 1000 / compute_diebold_mariano(differences, overlap).degrees_of_freedom > 2 * overlap


def test_duplicated_symbol_does_not_change_significance():
    model_losses = rng.exponential(size=600)
    benchmark_losses = rng.exponential(size=600)
    origins = np.arange(600)
    single = compare_paired_losses(model_losses, benchmark_losses, origins, DayBootstrap(origins // 6), 0)
    duplicated = compare_paired_losses(
        *(np.tile(values, 9) for values in (model_losses, benchmark_losses, origins)),
        DayBootstrap(np.tile(origins // 6, 9)),
        0,
    )
    assert duplicated.test.p_value == pytest.approx(single.test.p_value)
    assert duplicated.skill.interval == pytest.approx(single.skill.interval)
    assert single.skill.value == pytest.approx(1 - model_losses.mean() / benchmark_losses.mean())


def test_holm_and_benjamini_hochberg_match_worked_example():
    holm, bh = adjust_p_values([0.01, 0.04, 0.03])
    assert list(holm) == pytest.approx([0.03, 0.06, 0.06])
    assert list(bh) == pytest.approx([0.03, 0.04, 0.04])


def test_tied_p_values_get_equal_adjustments_capped_at_one():
    holm, bh = adjust_p_values([0.02, 0.9, 0.02, 0.6])
    assert list(holm) == pytest.approx([0.08, 1, 0.08, 1])
    assert list(bh) == pytest.approx([0.04, 0.9, 0.04, 0.8])


def test_confidence_set_excludes_worse_model_and_retains_equal_models():
    good, equally_good, bad = rng.exponential(size=(3, 2000)) + np.array([[0], [0], [0.5]])
    p_values = compute_mcs_p_values(
        np.column_stack([bad, good, equally_good, good]), DayBootstrap(np.arange(2000) // 10), 0
    )
    assert (p_values > 0.1).tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("day_count", "origins_per_day", "horizon"), [(60, 96, 16), (250, 1, 16), (250, 1, 5), (12, 96, 16)]
)
def test_overlapping_noise_is_rejected_at_nominal_five_percent(day_count, origins_per_day, horizon):
    origins = np.arange(day_count * origins_per_day)
    bootstrap = DayBootstrap(origins // origins_per_day, -(-horizon // origins_per_day))
    noise_rng = np.random.default_rng(1)
    rejected = []
    for _ in range(400):
        model_losses = 100 + np.convolve(noise_rng.normal(size=len(origins) + horizon - 1), np.ones(horizon), "valid")
        comparison = compare_paired_losses(
            model_losses, np.full(len(model_losses), 100.0), origins, bootstrap, horizon - 1
        )
        rejected.append([comparison.test.p_value < 0.05, np.prod(comparison.skill.interval) > 0])
    assert np.mean(rejected, axis=0).tolist() == pytest.approx([0.05, 0.05], abs=0.04)
