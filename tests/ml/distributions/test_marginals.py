import numpy as np
import pytest
import scoringrules
from scipy import integrate, special, stats

from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.steps import STEP_LEVELS, Steps

VALUES = np.array([[-9.0, -2.0, -0.3, 0.0, 0.4, 1.7, 30.0]])


def make_steps(mu=0.0, scale=1.0, df=np.inf, knots=None, shape=VALUES.shape):
    knots = None if knots is None else np.broadcast_to(knots, (*shape, len(STEP_LEVELS)))
    return Steps(*(np.full(shape, value) for value in (mu, scale, df)), knots)


@pytest.mark.parametrize(
    ("df", "outcome", "expected"), [(3, 0, 0.275664), (1e6, 0, 0.233695), (np.inf, 0, 0.233695), (1000, 50, 49.435316)]
)
def test_student_crps_is_accurate_at_extreme_arguments(df, outcome, expected):
    assert marginals.compute_marginal_crps(
        make_steps(df=df, shape=(1, 1)), np.array([[outcome]])
    ).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("df", [1.5, 2.05, 5, 60])
def test_student_distribution_matches_scoringrules_and_scipy(df):
    steps = make_steps(0.2, 1.5, df)
    reference = stats.t(df, 0.2, 1.5)
    assert marginals.compute_marginal_crps(steps, VALUES) == pytest.approx(
        scoringrules.crps_t(VALUES, df, 0.2, 1.5, backend="numpy")
    )
    assert marginals.compute_marginal_cdf(steps, VALUES) == pytest.approx(reference.cdf(VALUES))
    assert marginals.compute_marginal_log_density(steps, VALUES) == pytest.approx(reference.logpdf(VALUES))


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_approximate_quantile_is_within_documented_tolerance(precision):
    df = np.array([[1.01, 1.5, 2.05, 3, 4.7, 10, 100, 1e5, np.inf]])
    scores = np.linspace(-6, -0.01, 300)
    approximate = marginals.transform_normal_scores(
        Steps(0 * df[:, :1], np.ones_like(df), df), scores.astype(precision)
    )
    assert approximate == pytest.approx(special.stdtrit(df[..., None], special.ndtr(scores)), rel=2e-3)


def test_normal_knots_equal_normal_distribution():
    knot_steps = make_steps(knots=0.2 + 1.5 * special.ndtri(STEP_LEVELS))
    normal_steps = make_steps(0.2, 1.5)
    for function in (
        marginals.compute_marginal_crps,
        marginals.compute_marginal_cdf,
        marginals.compute_marginal_log_density,
        marginals.compute_normal_scores,
    ):
        assert function(knot_steps, VALUES) == pytest.approx(function(normal_steps, VALUES), rel=1e-5)
    assert np.array(marginals.compute_marginal_moments(knot_steps)) == pytest.approx(
        np.array(marginals.compute_marginal_moments(normal_steps))
    )


def test_skewed_knots_crps_matches_integrated_pinball_loss():
    knots = stats.gumbel_r.ppf(STEP_LEVELS)
    steps = make_steps(knots=knots)
    scores = np.linspace(-8, 8, 40_001)
    assert marginals.compute_marginal_quantiles(steps, STEP_LEVELS)[0, 0] == pytest.approx(knots)
    assert marginals.compute_marginal_cdf(steps[:1], np.full(VALUES.shape, knots[3])) == pytest.approx(STEP_LEVELS[3])
    errors = VALUES[0, :, None] - marginals.transform_normal_scores(steps, scores)[0]
    pinball = errors * (special.ndtr(scores) - (errors < 0))
    assert marginals.compute_marginal_crps(steps, VALUES)[0] == pytest.approx(
        2 * integrate.trapezoid(pinball, special.ndtr(scores)), 1e-5
    )


def test_equal_knots_crps_equals_absolute_error():
    assert marginals.compute_marginal_crps(make_steps(knots=np.full(15, 0.4)), VALUES) == pytest.approx(
        np.abs(VALUES - 0.4), abs=1e-9
    )


@pytest.mark.parametrize("steps", [make_steps(df=4), make_steps(knots=special.ndtri(STEP_LEVELS))])
def test_nan_outcome_propagates(steps):
    for function in (
        marginals.compute_marginal_crps,
        marginals.compute_marginal_cdf,
        marginals.compute_marginal_log_density,
        marginals.compute_normal_scores,
    ):
        assert np.isnan(function(steps, np.nan * VALUES)).all()
