"""The standard Student-t distribution for any `df` above 1. An infinite `df` is the normal distribution."""

from functools import cache

import numpy as np
from numpy.polynomial import polynomial
from scipy.special import betaln, ndtr, stdtr, stdtrit

from purgeline.ml.arrays import Floats

# Above this `df`, the rounding error of the formulas exceeds the difference from the normal distribution.
_NORMAL_DF = 1e8
# One normal draw in 500 million exceeds this magnitude.
_MAX_NORMAL_SCORE = 6.0
_POLYNOMIAL_DEGREES = (8, 7)


def compute_student_log_density(df: Floats, values: Floats) -> Floats:
    df = np.minimum(df, _NORMAL_DF, dtype=np.float64)
    return np.asarray(-betaln(0.5, df / 2) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(np.square(values) / df))


def compute_student_crps(df: Floats, values: Floats) -> Floats:
    """Return the CRPS of Jordan, Krüger and Lerch (2019), using log beta functions to avoid overflow at large `df`."""
    df = np.minimum(df, _NORMAL_DF, dtype=np.float64)
    magnitude = np.abs(values)
    spread = np.sqrt(df) * np.exp(betaln(0.5, df - 0.5) - 2 * betaln(0.5, df / 2))
    tail = np.exp(compute_student_log_density(df, values)) * (df + np.square(values))
    return np.asarray(magnitude * (1 - 2 * stdtr(df, -magnitude)) + 2 * (tail - spread) / (df - 1))


def approximate_student_quantiles(df: Floats, scores: Floats) -> Floats:
    """Return the quantiles for `df` (...) at the normal `scores` (..., any number), in the dtype of `scores`.

    The result is within 0.2% of the exact quantile, which is too slow for sampling.
    """
    inverse_df = 1 / df.astype(np.float64)
    coefficients = (inverse_df * polynomial.polyval(inverse_df, _fit_quantile_polynomial().T)).astype(scores.dtype)[
        ..., None
    ]
    magnitude = np.minimum(np.abs(scores), _MAX_NORMAL_SCORE)
    values = coefficients[-1] * magnitude
    for coefficient in coefficients[-2:0:-1]:
        values += coefficient
        values *= magnitude
    values += coefficients[0]
    return np.asarray(np.exp(values, out=values) * scores)


@cache
def _fit_quantile_polynomial() -> Floats:
    """Fit df x log(quantile / normal score) as a polynomial in the score and 1 / df, at Chebyshev nodes."""
    nodes = (1 + np.cos(np.pi * (np.arange(24) + 0.5) / 24)) / 2
    magnitude, inverse_df = (axis.ravel() for axis in np.meshgrid(nodes, nodes))
    exact = np.log(stdtrit(1 / inverse_df, ndtr(-_MAX_NORMAL_SCORE * magnitude)) / (-_MAX_NORMAL_SCORE * magnitude))
    coefficients = np.linalg.lstsq(
        inverse_df[:, None] * polynomial.polyvander2d(magnitude, inverse_df, _POLYNOMIAL_DEGREES), exact
    )[0]
    return np.asarray(
        coefficients.reshape(_POLYNOMIAL_DEGREES[0] + 1, -1)
        / _MAX_NORMAL_SCORE ** np.arange(_POLYNOMIAL_DEGREES[0] + 1)[:, None]
    )
