"""Per-row losses of path forecasts. They are expensive, so they are computed once and averaged for any subgroup."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from purgeline.ml.arrays import Bools, Floats, Ints
from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.derived import (
    PATH_QUANTITIES,
    compute_expected_quantities,
    compute_path_quantities,
    compute_realized_quantities,
    compute_sample_quantiles,
    compute_tail_probabilities,
)
from purgeline.ml.distributions.sampling import iterate_row_chunks, sample_paths
from purgeline.ml.distributions.steps import STEP_LEVELS, Steps
from purgeline.ml.scores import ensembles

# Arrays are float32, with NaN where unknown. `<metric>` is (rows, horizons), and `step_<metric>` (rows, 1) is a mean
# over the observed steps. `step_pit` is (rows, steps), and `step_count` (rows, 1) counts the observed steps.
PathLosses = dict[str, Floats]

_COVERAGE_PERCENTS = (50, 80, 95)
_ANTITHETIC_PAIRS = 128
_CHUNK_ROWS = 256
# QLIKE has a term that is the log of the outcome alone. Bounding it changes no difference between two models.
_MIN_VARIANCE_RATIO = 1e-3


def compute_path_losses(steps: Steps, truth: Floats, keys: Ints, scale: Floats, horizons: Sequence[int]) -> PathLosses:
    """Return the per-row losses of `steps` against `truth` (rows, steps), which is NaN where unobserved.

    `keys` and `scale` (rows,) are as for `derive_forecasts`.
    """
    row_slices = (slice(start, start + _CHUNK_ROWS) for start in range(0, max(len(truth), 1), _CHUNK_ROWS))
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        return _concatenate_losses(
            [_compute_chunk_losses(steps[rows], truth[rows], keys[rows], scale[rows], horizons) for rows in row_slices]
        )


def select_loss_rows(losses: PathLosses, rows: Ints | Bools | slice) -> PathLosses:
    return {name: values[rows] for name, values in losses.items()}


def _compute_chunk_losses(
    steps: Steps, truth: Floats, keys: Ints, scale: Floats, horizons: Sequence[int]
) -> PathLosses:
    observed_count = (~np.isnan(truth)).sum(axis=1, keepdims=True)
    sampled_chunks = [
        _sample_and_score(steps[rows], truth[rows], keys[rows], horizons)
        for rows in iterate_row_chunks(steps, 2 * _ANTITHETIC_PAIRS)
    ]
    samples, crps, energy, variogram = (np.concatenate(arrays) for arrays in zip(*sampled_chunks, strict=True))
    step_losses = {
        "crps": marginals.compute_marginal_crps(steps, truth),
        "crps_sampled": crps,
        "log_score": -marginals.compute_marginal_log_density(steps, truth),
        **dict(_compute_quantile_losses(marginals.compute_marginal_quantiles(steps, STEP_LEVELS), truth)),
    }
    per_step = {
        name: np.nansum(values, axis=1, keepdims=True) / observed_count for name, values in step_losses.items()
    } | {
        "energy": energy[:, None] / np.sqrt(observed_count),
        "variogram": variogram[:, None] / (observed_count * (observed_count - 1)),
        "pit": marginals.compute_marginal_cdf(steps, truth),
        "count": observed_count,
    }
    losses = dict(_compute_horizon_losses(steps, samples, truth, keys, scale, horizons))
    return losses | {f"step_{name}": values for name, values in per_step.items()}


def _sample_and_score(steps: Steps, truth: Floats, keys: Ints, horizons: Sequence[int]) -> tuple[Floats, ...]:
    """Return the sampled quantities (rows, PATH_QUANTITIES, horizons, samples), then the scores that need paths."""
    paths = sample_paths(steps, keys, _ANTITHETIC_PAIRS)
    joint_scores = (
        ensembles.compute_energy_score(paths, truth, _ANTITHETIC_PAIRS),
        ensembles.compute_variogram_score(paths[..., :_ANTITHETIC_PAIRS], truth),
    )
    return (
        compute_path_quantities(paths, horizons).swapaxes(0, 1),
        _compute_antithetic_crps(paths, truth),
        *joint_scores,
    )


def _compute_antithetic_crps(samples: Floats, truth: Floats) -> Floats:
    first, second = (ensembles.compute_ensemble_crps(half, truth) for half in np.split(samples, 2, axis=-1))
    return (first + second) / 2


def _compute_horizon_losses(
    steps: Steps, samples: Floats, truth: Floats, keys: Ints, scale: Floats, horizons: Sequence[int]
) -> Iterator[tuple[str, Floats]]:
    outcomes = compute_realized_quantities(truth, horizons)
    for name, quantity_samples in zip(PATH_QUANTITIES, samples.swapaxes(0, 1), strict=True):
        yield "crps" if name == "return" else f"crps_{name}", _compute_antithetic_crps(quantity_samples, outcomes[name])

    returns = np.sort(samples[:, 0])
    outcome = outcomes["return"]
    variance = outcomes["realized_variance"]
    nan_mask = 0 * outcome
    yield from _compute_quantile_losses(compute_sample_quantiles(returns, STEP_LEVELS), outcome)
    # A rank is uniform among independent samples, but not among antithetic pairs. The jitter makes it continuous.
    rank = (samples[:, 0, :, :_ANTITHETIC_PAIRS] < outcome[..., None]).sum(axis=-1)
    jitter = _draw_uniforms(keys)[:, None]
    yield "pit", (rank + jitter) / (_ANTITHETIC_PAIRS + 1) + nan_mask

    tail_probabilities, events = (
        compute_tail_probabilities(values, scale, horizons) for values in (returns, outcome[..., None])
    )
    yield "tail_brier", np.square(tail_probabilities - events).mean(axis=0) + nan_mask

    mean, mean_variance = compute_expected_quantities(steps, horizons)
    min_variance = _MIN_VARIANCE_RATIO * np.square(scale)[:, None] * np.array(horizons)
    yield "qlike", variance / mean_variance - np.log(np.maximum(variance, min_variance) / mean_variance) - 1
    hits = (1 + np.sign(mean) * np.sign(outcome)) / 2
    for name, is_selected in (("", outcome != 0), ("_of_rises", outcome > 0), ("_of_falls", outcome < 0)):
        yield f"accuracy{name}", np.where(is_selected, hits, np.nan)


def _draw_uniforms(keys: Ints) -> Floats:
    """Return one uniform draw per key in `keys`, from a stream that path sampling does not use."""
    return np.array([np.random.SFC64([key, 1]).random_raw() / 2**64 for key in keys.astype(np.uint64).tolist()])


def _compute_quantile_losses(quantiles: Floats, truth: Floats) -> Iterator[tuple[str, Floats]]:
    """Yield the losses of `quantiles` at STEP_LEVELS. The WIS (Bracher et al., 2021) is twice its mean pinball loss."""
    error = truth[..., None] - quantiles
    nan_mask = 0 * truth
    pinball = error * (np.array(STEP_LEVELS) - (error < 0))
    interval_indices = {
        percent: [STEP_LEVELS.index((100 + side * percent) / 200) for side in (-1, 1)] for percent in _COVERAGE_PERCENTS
    }
    yield "quantile_loss", pinball.mean(axis=-1)
    wis_indices = [STEP_LEVELS.index(0.5), *(index for bounds in interval_indices.values() for index in bounds)]
    yield "wis", 2 * pinball.take(wis_indices, axis=-1).mean(axis=-1)
    for percent, (low, high) in interval_indices.items():
        yield f"coverage_{percent}", ((error[..., low] >= 0) & (error[..., high] <= 0)) + nan_mask
        yield f"width_{percent}", quantiles[..., high] - quantiles[..., low] + nan_mask


def _concatenate_losses(parts: Sequence[Mapping[str, Floats]]) -> PathLosses:
    return {name: np.concatenate([part[name] for part in parts]).astype(np.float32) for name in parts[0]}
