"""Per-horizon quantities derived from a path forecast. Paths are sampled in chunks and never stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.sampling import iterate_row_chunks, sample_paths
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.models.contract import Forecast

PATH_QUANTITIES = ("return", "realized_variance", "high_excursion", "low_excursion")
# A tail event is a return beyond this many standard deviations of a random walk at the origin's scale.
_TAIL_THRESHOLD = 2.0
_ANTITHETIC_PAIRS = 256


@dataclass(frozen=True)
class DerivedForecasts:
    """A forecast of each of `PATH_QUANTITIES`, with the mean as its point, and tail probabilities (rows, horizons)."""

    forecasts: dict[str, Forecast]
    p_fall: Floats
    p_rise: Floats


def derive_forecasts(
    steps: Steps, keys: Ints, scale: Floats, horizons: Sequence[int], levels: Sequence[float]
) -> DerivedForecasts:
    """Return the forecasts at `horizons` and `levels` that `steps` implies, sampling with each row's seed in `keys`.

    `scale` (rows,) is the origin's scale, not the model's, so that all models forecast the same tail events.
    """
    shape = len(keys), len(horizons)
    points = np.empty((len(PATH_QUANTITIES), *shape))
    quantiles = np.empty((len(PATH_QUANTITIES), *shape, len(levels)))
    p_up, p_fall, p_rise = np.empty((3, *shape))
    for rows in iterate_row_chunks(steps, _ANTITHETIC_PAIRS):
        samples = compute_path_quantities(sample_paths(steps[rows], keys[rows], _ANTITHETIC_PAIRS), horizons)
        points[:, rows] = samples.mean(axis=-1)
        quantiles[:, rows] = compute_sample_quantiles(np.sort(samples), levels)
        p_up[rows] = (1 + np.sign(samples[0]).mean(axis=-1)) / 2
        p_fall[rows], p_rise[rows] = compute_tail_probabilities(samples[0], scale[rows], horizons)
    points[:2] = compute_expected_quantities(steps, horizons)
    forecasts = {
        name: Forecast(point, quantity_quantiles, p_up if name == "return" else None)
        for name, point, quantity_quantiles in zip(PATH_QUANTITIES, points, quantiles, strict=True)
    }
    return DerivedForecasts(forecasts, p_fall, p_rise)


def compute_path_quantities(paths: Floats, horizons: Sequence[int]) -> Floats:
    """Reduce `paths` (rows, steps, samples) to (PATH_QUANTITIES, rows, horizons, samples).

    Excursions are measured on closing prices, including the origin's.
    """
    result = np.empty((len(PATH_QUANTITIES), len(paths), len(horizons), paths.shape[-1]), paths.dtype)
    running_values = np.zeros_like(result[:, :, 0])
    total, variance, high, low = running_values
    for step in range(max(horizons)):
        total += paths[:, step]
        variance += np.square(paths[:, step])
        np.maximum(high, total, out=high)
        np.minimum(low, total, out=low)
        if step + 1 in horizons:
            result[:, :, horizons.index(step + 1)] = running_values
    return result


def compute_realized_quantities(observed_steps: Floats, horizons: Sequence[int]) -> dict[str, Floats]:
    """Return each quantity's outcome (rows, horizons) for `observed_steps`. It is NaN from the first missing step."""
    return dict(
        zip(
            PATH_QUANTITIES,
            compute_path_quantities(observed_steps[..., None].astype(np.float64), horizons)[..., 0],
            strict=True,
        )
    )


def compute_expected_quantities(steps: Steps, horizons: Sequence[int]) -> list[Floats]:
    """Return the mean return and the mean realized variance (rows, horizons) of `steps`, without sampling."""
    return [
        np.cumsum(moment, axis=1)[:, np.array(horizons) - 1] for moment in marginals.compute_marginal_moments(steps)
    ]


def compute_tail_probabilities(returns: Floats, scale: Floats, horizons: Sequence[int]) -> Floats:
    """Return the fractions (2, rows, horizons) of `returns` (rows, horizons, samples) in the lower and upper tail."""
    bound = (_TAIL_THRESHOLD * scale[:, None] * np.sqrt(horizons))[..., None]
    return np.array([(returns < -bound).mean(axis=-1), (returns > bound).mean(axis=-1)])


def compute_sample_quantiles(sorted_samples: Floats, levels: Sequence[float]) -> Floats:
    """Return the quantiles at `levels` of `sorted_samples`, along the last axis.

    A new draw is below the kth of n samples with probability k / (n + 1), so these positions give unbiased coverage.
    """
    sample_count = sorted_samples.shape[-1]
    position = np.clip(np.array(levels) * (sample_count + 1) - 1, 0, sample_count - 1)
    lower_index = np.minimum(position.astype(np.int64), sample_count - 2)
    return np.asarray(
        sorted_samples[..., lower_index] * (lower_index + 1 - position)
        + sorted_samples[..., lower_index + 1] * (position - lower_index)
    )
