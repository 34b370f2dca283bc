"""Significance tests of loss differences: Diebold-Mariano, multiple testing, and the model confidence set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.scores.bootstrap import BOOTSTRAP_DRAW_COUNT, DayBootstrap, Score

_MIN_DAY_COUNT = 20
# The degrees of freedom at the widest bandwidth. Fewer would tolerate longer persistence, at a steep cost in power.
_MIN_COSINE_COUNT = 8


@dataclass(frozen=True)
class DieboldMarianoResult:
    """`variance` is the long-run variance. The two-sided `p_value` is from Student's t with `degrees_of_freedom`."""

    variance: float
    statistic: float
    p_value: float
    degrees_of_freedom: int


def compute_diebold_mariano(differences: Floats, overlap: int) -> DieboldMarianoResult:
    """Test whether the loss `differences` have zero mean (Diebold and Mariano, 1995).

    The long-run variance is the equal-weighted cosine estimator: the mean square of the lowest-frequency cosine
    coefficients, whose count is the degrees of freedom. Its bandwidth, the length over that count, is the candidate
    with the largest variance. A plug-in rule would miss a small persistent component, which barely changes the first
    autocorrelations. `overlap` is the number of later observations whose labels overlap an observation's.
    """
    from scipy.fft import dct
    from scipy.special import stdtr

    if len(differences) < 2 or not np.ptp(differences):
        return DieboldMarianoResult(0.0, 0.0, 1.0, 0)
    coefficients = dct(differences.astype(np.float64), norm="ortho")
    variance, cosine_count = max(
        (float(np.square(coefficients[1 : count + 1]).mean()), count)
        for count in _list_cosine_counts(len(differences), overlap)
    )
    if not variance:
        return DieboldMarianoResult(0.0, 0.0, 1.0, cosine_count)
    statistic = float(coefficients[0] / np.sqrt(variance))
    return DieboldMarianoResult(variance, statistic, float(2 * stdtr(cosine_count, -abs(statistic))), cosine_count)


def _list_cosine_counts(length: int, overlap: int) -> list[int]:
    """Return the candidate cosine counts for a series of `length`, doubling. Each bandwidth exceeds twice `overlap`."""
    limit = max(1, min(length - 1, length // (2 * overlap + 1)))
    counts = [min(_MIN_COSINE_COUNT, limit)]
    while 2 * counts[-1] <= min(limit, 0.4 * length ** (2 / 3)):
        counts.append(2 * counts[-1])
    return counts


@dataclass(frozen=True)
class PairedComparison:
    """Two models compared on the rows where both losses are known. Positive values favour the first model."""

    losses: tuple[float, float]
    skill: Score
    test: DieboldMarianoResult
    p_bootstrap: float | None


def compare_paired_losses(
    model_losses: Floats, benchmark_losses: Floats, origins: Ints, bootstrap: DayBootstrap, overlap: int
) -> PairedComparison:
    """Compare per-row `model_losses` with `benchmark_losses`. All symbols of one origin count as one observation.

    `overlap` is the number of later origins that fall within a label's horizon.
    """
    is_observed = ~np.isnan(model_losses + benchmark_losses)
    model_losses = np.where(is_observed, model_losses, np.nan)
    benchmark_losses = np.where(is_observed, benchmark_losses, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        means = bootstrap.compute_mean(model_losses), bootstrap.compute_mean(benchmark_losses)
        skill = Score("skill", None, 1 - means[0] / means[1], int(is_observed.sum()))
    gains = means[1] - means[0]
    is_extreme = np.abs(gains[1:] - gains[0]) >= abs(gains[0])
    test = compute_diebold_mariano(
        _compute_group_means(origins[is_observed], (benchmark_losses - model_losses)[is_observed]), overlap
    )
    p_value = float((is_extreme.sum() + 1) / (len(is_extreme) + 1)) if len(is_extreme) else None
    return PairedComparison((float(means[0][0]), float(means[1][0])), skill, test, p_value)


def adjust_p_values(p_values: Sequence[float]) -> tuple[Floats, Floats]:
    """Return `p_values` adjusted by Holm (1979), and by Benjamini and Hochberg (1995)."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(p_values, method="holm")[1], multipletests(p_values, method="fdr_bh")[1]


def compute_mcs_p_values(losses: Floats, bootstrap: DayBootstrap, seed: int) -> Floats:
    """Return each model's p-value for the model confidence set, from `losses` (rows, models).

    A model leaves the set at significance levels above its p-value. The procedure is that of Hansen, Lunde and Nason
    (2011) with the maximum statistic, on daily sums. The result is NaN if there are fewer than 20 days.

    Variances are those of `compute_diebold_mariano` at its widest bandwidth, and each draw of the null distribution
    estimates its own. `arch.bootstrap.MCS` treats them as known, so it rejects too often at such a bandwidth.
    """
    from scipy.fft import dct

    is_observed = ~np.isnan(losses).any(axis=1)
    daily_losses = np.column_stack(
        [np.bincount(bootstrap.day_indices[is_observed], model_losses) for model_losses in losses[is_observed].T]
    )
    # The difference between two models with identical losses has zero variance, so they are tested as one.
    unique_losses, inverse_indices = np.unique(daily_losses, axis=1, return_inverse=True)
    if len(daily_losses) < _MIN_DAY_COUNT or unique_losses.shape[1] < 2:
        return np.full(losses.shape[1], np.nan if len(daily_losses) < _MIN_DAY_COUNT else 1.0)
    cosine_count = _list_cosine_counts(len(unique_losses), bootstrap.label_span_days - 1)[0]
    coefficients = dct(unique_losses, norm="ortho", axis=0)[: cosine_count + 1]
    # Under the null, the mean's coefficient and each cosine's are independent normal vectors with one covariance.
    mixing = np.random.default_rng(seed).standard_normal((BOOTSTRAP_DRAW_COUNT, cosine_count + 1, cosine_count))
    draws = np.concatenate([coefficients[None], mixing @ coefficients[1:]])
    remaining = list(range(unique_losses.shape[1]))
    p_values = np.ones(len(remaining))
    p_value = 0.0
    while len(remaining) > 1:
        excess = draws[..., remaining] - draws[..., remaining].mean(axis=-1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = np.nan_to_num(excess[:, 0] / np.linalg.norm(excess[:, 1:], axis=1))
        maxima = statistics.max(axis=1)
        p_value = max(p_value, float((maxima >= maxima[0]).mean()))
        p_values[remaining.pop(int(statistics[0].argmax()))] = p_value
    return p_values[inverse_indices.ravel()]


def _compute_group_means(groups: Ints, values: Floats) -> Floats:
    group_indices = np.unique(groups, return_inverse=True)[1]
    return np.bincount(group_indices, values) / np.bincount(group_indices)
