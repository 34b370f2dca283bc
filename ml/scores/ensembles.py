"""Ensemble scores of independent samples, which lie along the last axis.

All estimators are fair (Ferro, 2014): their expectation does not depend on the sample count, so a small ensemble does
not favour a narrow forecast.
"""

import numpy as np

from purgeline.ml.arrays import Floats


def compute_ensemble_crps(samples: Floats, truth: Floats) -> Floats:
    """Return the CRPS of `samples` (..., samples) against `truth` (...)."""
    sample_count = samples.shape[-1]
    errors = np.sort(samples - truth[..., None].astype(samples.dtype))
    # Half the mean distance between two samples is a weighted sum of the order statistics.
    weights = ((2 * np.arange(sample_count) - sample_count + 1) / (sample_count * (sample_count - 1))).astype(
        samples.dtype
    )
    spread = np.einsum("...s,s->...", errors, weights)
    return np.asarray(np.abs(errors, out=errors).mean(axis=-1) - spread)


def compute_energy_score(paths: Floats, truth: Floats, independent_count: int | None = None) -> Floats:
    """Return the energy score (Gneiting and Raftery, 2007) of `paths` (rows, steps, samples) on the observed steps.

    `truth` is (rows, steps). If only the first `independent_count` samples are independent, the others contribute only
    to the distance from `truth`.
    """
    sample_count = independent_count or paths.shape[-1]
    is_observed = ~np.isnan(truth)[..., None]
    errors = np.where(is_observed, paths - truth[..., None].astype(paths.dtype), 0)
    mean_error_norm = np.sqrt(np.einsum("rts,rts->rs", errors, errors)).mean(axis=-1)
    # Distances are computed from inner products, which suffer catastrophic cancellation unless centred first.
    errors = errors[..., :sample_count] - errors[..., :sample_count].mean(axis=-1, keepdims=True)
    squared_distances = errors.transpose(0, 2, 1) @ (-2 * errors)
    squared_norms = squared_distances.diagonal(axis1=1, axis2=2) / -2
    squared_distances += squared_norms[:, :, None]
    squared_distances += squared_norms[:, None, :]
    distances = np.sqrt(np.abs(squared_distances, out=squared_distances), out=squared_distances)
    return np.asarray(mean_error_norm - distances.sum(axis=(1, 2)) / (2 * sample_count * (sample_count - 1)))


def compute_variogram_score(paths: Floats, truth: Floats) -> Floats:
    """Return the variogram score of order 1/2 (Scheuerer and Hamill, 2015), over ordered pairs of observed steps."""
    from purgeline.ml.scores.variogram import run_variogram_kernel

    return np.asarray(run_variogram_kernel(np.ascontiguousarray(paths), np.ascontiguousarray(truth, np.float64)))
