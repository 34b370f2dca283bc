from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from purgeline.ml.models.mrpt.copula import Copula
from purgeline.ml.networks.paths.copula import CopulaNetwork, compute_copula_log_density
from purgeline.ml.scores.path_losses import compute_path_losses
from references.examples import fit_example_model
from references.hourly import STEPS, TASK, simulate_hourly_examples

TRUE_LOADINGS = np.column_stack([np.full(STEPS, 0.4), 0.5 * np.cos(np.linspace(0, np.pi, STEPS))])


def compute_correlation(loadings):
    return np.where(np.eye(len(loadings)), 1, loadings @ loadings.T)


def mask_targets(examples):
    is_missing = np.random.default_rng(0).random(examples.target.shape) < 0.3
    return replace(examples, target=np.where(is_missing, np.nan, examples.target))


@pytest.fixture(scope="module")
def copula():
    return fit_example_model(
        Copula,
        mask_targets(simulate_hourly_examples(3000, 0, TRUE_LOADINGS)),
        mask_targets(simulate_hourly_examples(400, 1, TRUE_LOADINGS)),
        TASK,
        parent="truth",
    )


def test_likelihood_matches_scipy_on_observed_steps():
    rng = np.random.default_rng(0)
    network = CopulaNetwork(STEPS, 4, 1).double()
    network.weights.data = torch.tensor(rng.standard_normal((STEPS, 4)))
    scores = np.where(rng.random((6, STEPS)) < np.linspace(0, 0.9, 6)[:, None], np.nan, rng.standard_normal((6, STEPS)))
    batch = {"statistics": torch.zeros(6, 1).double(), "scores": torch.tensor(scores)}
    covariance = compute_correlation(network(batch)[0].detach().numpy())
    is_observed = ~np.isnan(scores)
    joint = [
        stats.multivariate_normal(cov=covariance[mask][:, mask]).logpdf(row[mask])
        for row, mask in zip(scores, is_observed, strict=True)
    ]
    actual = compute_copula_log_density(network.weights.detach().expand(6, -1, -1), batch["scores"])
    np.testing.assert_allclose(actual, joint - np.nansum(stats.norm.logpdf(scores), axis=1), rtol=1e-9)
    assert network.compute_loss(batch).item() == pytest.approx(-sum(joint) / is_observed.sum(), rel=1e-9)
    assert compute_copula_log_density(
        network.weights[None], torch.full((1, STEPS), torch.nan).double()
    ).item() == pytest.approx(0)


def test_copula_recovers_true_correlation_and_leaves_marginals_unchanged(copula):
    inputs = simulate_hourly_examples(5, 2).inputs
    steps = copula.predict(inputs).steps
    assert np.sqrt(np.mean((compute_correlation(steps.loadings[0]) - compute_correlation(TRUE_LOADINGS)) ** 2)) < 0.025
    np.testing.assert_equal(vars(replace(steps, loadings=None)), vars(inputs.parents["truth"].steps))


def test_copula_outperforms_independent_sampling_of_same_marginals(copula):
    test = simulate_hourly_examples(300, 2, TRUE_LOADINGS)
    dependent, independent = (
        compute_path_losses(steps, test.target, np.arange(300), np.ones(300), (60,))
        for steps in (copula.predict(test.inputs).steps, test.inputs.parents["truth"].steps)
    )
    for score in ("step_energy", "step_variogram", "crps"):
        assert stats.ttest_rel(dependent[score][:, 0], independent[score][:, 0], alternative="less").pvalue < 0.01
    assert (dependent["coverage_80"].mean(), independent["coverage_80"].mean() < 0.5) == (
        pytest.approx(0.8, abs=0.06),
        True,
    )


def test_independent_steps_stay_independent():
    model = fit_example_model(
        Copula, simulate_hourly_examples(1000, 0), simulate_hourly_examples(300, 1), TASK, parent="truth"
    )
    assert (
        np.abs(
            compute_correlation(model.predict(simulate_hourly_examples(1, 2).inputs).steps.loadings[0]) - np.eye(STEPS)
        ).max()
        < 0.03
    )


def test_conditional_copula_distinguishes_dependent_from_independent_rows():
    def make_mixed_examples(hours, seed):
        independent = simulate_hourly_examples(hours, seed)
        dependent = simulate_hourly_examples(hours, seed, TRUE_LOADINGS)
        is_dependent = np.arange(hours) % 2 == 1
        independent.inputs.features[:, 1] = is_dependent
        shocks = dependent.target / dependent.inputs.parents["truth"].steps.scale
        independent.target[is_dependent] = (shocks * independent.inputs.parents["truth"].steps.scale)[is_dependent]
        return independent

    model = fit_example_model(
        Copula,
        make_mixed_examples(1500, 0),
        make_mixed_examples(300, 1),
        TASK,
        parent="truth",
        conditional=True,
        learning_rate=0.03,
    )
    independent, dependent = (
        compute_correlation(loadings)[0, 1]
        for loadings in model.predict(make_mixed_examples(2, 2).inputs).steps.loadings
    )
    assert (independent, dependent) == pytest.approx((0, compute_correlation(TRUE_LOADINGS)[0, 1]), abs=0.08)
