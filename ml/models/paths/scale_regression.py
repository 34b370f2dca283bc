"""Student-t scale regression: the log scale is linear in its terms, with coefficients that vary by step."""

from collections.abc import Sequence

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.distributions import student

# The bound on the log scale's change from its initial estimate. Many zero returns would otherwise drive the scale to
# zero.
_MAX_LOG_SCALE_CHANGE = 3.0
_DF_RANGE = (2.05, 200.0)
_INITIAL_DF = 5.0
_SCORING_ITERATIONS = 8
_MAX_TAIL_SAMPLES = 100_000


def fit_scale(returns: Floats, terms: Sequence[Floats]) -> dict[str, Floats]:
    """Fit `coefficients` (1 + terms, steps) and `df` to `returns` (rows, steps), in units of an initial scale.

    `terms` broadcast to `returns`. Each coefficient is a quadratic in the log of the step, found by Fisher scoring.
    """
    is_observed = ~np.isnan(returns)
    step_count = returns.shape[1]
    squares = np.square(np.nan_to_num(returns), dtype=np.float32)
    basis = np.polynomial.legendre.legvander(2 * np.log1p(np.arange(step_count)) / np.log(max(step_count, 2)) - 1, 2)
    design = np.stack([(term * is_observed).T for term in (1.0, *terms)], axis=1, dtype=np.float32)
    gram = np.einsum("skl,sa,sb->kalb", design @ design.swapaxes(1, 2), basis, basis).reshape(3 * design.shape[1], -1)
    # A ridge prior with the weight of one path keeps the matrix invertible when a term is constant.
    inverse = np.linalg.inv(gram + step_count * np.eye(len(gram)))
    coefficients = np.zeros((design.shape[1], step_count))

    def compute_standardized_squares() -> Floats:
        fitted = (coefficients.T[:, None].astype(np.float32) @ design)[:, 0]
        return np.asarray(squares.T * np.exp(-2 * np.clip(fitted, -_MAX_LOG_SCALE_CHANGE, _MAX_LOG_SCALE_CHANGE)))

    df = _INITIAL_DF
    for _ in range(2):
        for _ in range(_SCORING_ITERATIONS):
            current = compute_standardized_squares()
            gradient = (design @ ((df + 1) * current / (df + current) - 1)[..., None])[..., 0].T @ basis
            coefficients += (df + 3) / (2 * df) * (inverse @ gradient.ravel()).reshape(-1, 3) @ basis.T
        shift, df = _fit_tails(np.sqrt(compute_standardized_squares()[is_observed.T]))
        coefficients[0] += shift
    return {"coefficients": coefficients, "df": np.array([df])}


def compute_scale_multiplier(coefficients: Floats, terms: Sequence[Floats]) -> Floats:
    """Return the multiplier of the initial scale for `coefficients` and `terms`. It broadcasts to (rows, steps)."""
    total = sum(
        (term * coefficient for term, coefficient in zip(terms, coefficients[1:], strict=True)), coefficients[:1]
    )
    return np.asarray(np.exp(np.clip(total, -_MAX_LOG_SCALE_CHANGE, _MAX_LOG_SCALE_CHANGE)))


def _fit_tails(returns: Floats) -> tuple[float, float]:
    """Return the maximum likelihood log scale and degrees of freedom of `returns`."""
    from scipy.optimize import minimize

    sample = returns[:: -(-len(returns) // _MAX_TAIL_SAMPLES)].astype(np.float64)

    def compute_loss(parameters: Floats) -> float:
        return float(
            parameters[0]
            - student.compute_student_log_density(1 / parameters[1], sample * np.exp(-parameters[0])).mean()
        )

    shift, inverse_df = minimize(compute_loss, [0, 1 / _INITIAL_DF], bounds=[(-1, 1), 1 / np.array(_DF_RANGE[::-1])]).x
    return float(shift), float(1 / inverse_df)
