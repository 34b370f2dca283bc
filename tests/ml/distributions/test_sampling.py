from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.derived import compute_realized_quantities, derive_forecasts
from purgeline.ml.distributions.sampling import compute_row_keys, sample_paths
from purgeline.ml.distributions.steps import STEP_LEVELS, Steps


def make_random_steps(kind, row_count, step_count):
    rng = np.random.default_rng(0)
    shape = (row_count, step_count)
    steps = Steps(rng.normal(0, 0.1, shape), rng.uniform(0.5, 2, shape), rng.uniform(2.1, 9, shape))
    if kind == "knots":
        steps = replace(steps, knots=steps.scale[..., None] * stats.gumbel_r.ppf(STEP_LEVELS))
    return steps if kind == "independent" else replace(steps, loadings=rng.uniform(-0.49, 0.49, (*shape, 4)))


def make_normal_steps(row_count, mu=0.0):
    return Steps(np.full((row_count, 60), mu), np.ones((row_count, 60)), np.full((row_count, 60), np.inf))


@pytest.mark.parametrize("kind", ["independent", "copula", "knots"])
def test_samples_match_marginals_and_copula_correlation(kind):
    steps = make_random_steps(kind, 1, 5)
    paths = sample_paths(steps, np.array([7]), 10_000)[0].T
    scores = marginals.compute_normal_scores(steps[np.zeros(len(paths), int)], paths)
    assert min(stats.kstest(half, "norm").pvalue.min() for half in np.split(scores, 2)) > 0.005
    expected_correlation = np.zeros((5, 5)) if steps.loadings is None else steps.loadings[0] @ steps.loadings[0].T
    np.fill_diagonal(expected_correlation, 1)
    assert np.corrcoef(scores.T) == pytest.approx(expected_correlation, abs=0.04)


@pytest.mark.parametrize("kind", ["independent", "copula", "knots"])
def test_derived_forecast_is_bitwise_identical_in_any_batch(kind):
    steps = make_random_steps(kind, 21, 60)
    keys = np.arange(21)

    def flatten_forecasts(rows):
        derived = derive_forecasts(steps[rows], keys[rows], np.ones(len(rows)), (5, 60), (0.05, 0.5))
        parts = [
            array for forecast in derived.forecasts.values() for array in vars(forecast).values() if array is not None
        ]
        return np.column_stack([array.reshape(len(rows), -1) for array in (*parts, derived.p_fall, derived.p_rise)])

    full_batch = flatten_forecasts(np.arange(21))
    for rows in ([13], [20, 3, 13]):
        assert np.array_equal(flatten_forecasts(np.array(rows)), full_batch[rows])


def test_row_keys_depend_only_on_symbol_name_origin_and_seed():
    origins = np.array([60, 120])
    keys = compute_row_keys(["B"], np.array([0, 0]), origins, 0)
    assert np.array_equal(compute_row_keys(["A", "B"], np.array([1, 1]), origins, 0), keys)
    other_keys = (
        compute_row_keys(["A"], np.array([0, 0]), origins, 0),
        compute_row_keys(["B"], np.array([0, 0]), origins, 1),
    )
    assert len(np.unique([keys, *other_keys])) == 6


def test_gaussian_random_walk_quantities_match_closed_forms():
    derived = derive_forecasts(make_normal_steps(300), np.arange(300), np.ones(300), (15, 60), (0.05, 0.5, 0.95))
    total, variance, high, low = derived.forecasts.values()
    horizons = np.array([[15], [60]])
    assert total.quantiles.mean(axis=0) == pytest.approx(np.sqrt(horizons) * [-1.645, 0, 1.645], rel=0.02, abs=1e-6)
    assert variance.quantiles.mean(axis=0) == pytest.approx(stats.chi2.ppf([0.05, 0.5, 0.95], horizons), rel=0.02)
    # Spitzer's identity for the expected maximum.
    expected_maximum = [(1 / np.sqrt(2 * np.pi * np.arange(1, horizon + 1))).sum() for horizon in (15, 60)]
    assert high.point.mean(axis=0) == pytest.approx(expected_maximum, rel=0.01)
    assert low.point == pytest.approx(-high.point, rel=1e-5)
    assert derived.p_fall.mean(axis=0) == pytest.approx(stats.norm.cdf(-2), rel=0.1)
    assert (variance.point == [15, 60]).all()
    assert (total.p_up == 0.5).all()


def test_drift_shifts_tail_probabilities_and_empty_input_gives_empty_output():
    derived = derive_forecasts(make_normal_steps(1, mu=0.2), np.array([0]), np.ones(1), (60,), (0.5,))
    assert derived.forecasts["return"].point == pytest.approx(12)
    assert derived.p_rise.item() == pytest.approx(stats.norm.sf(2 - 0.2 * np.sqrt(60)), abs=0.05)
    assert derived.p_fall.item() < 0.01
    assert derive_forecasts(make_normal_steps(0), np.arange(0), np.ones(0), (60,), (0.5,)).p_fall.shape == (0, 1)


def test_realized_quantities_include_origin_and_are_nan_after_missing_step():
    outcomes = compute_realized_quantities(np.array([[1.0, 2.0, -4.0, np.nan, 1.0]]), (2, 3, 5))
    expected = [[3, -1, np.nan], [5, 21, np.nan], [3, 3, np.nan], [0, -1, np.nan]]
    np.testing.assert_array_equal(np.concatenate(list(outcomes.values())), expected)
