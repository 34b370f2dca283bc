"""Monte Carlo sampling of paths from a forecast distribution.

A row's normal draws depend only on its key, so its paths are the same in any batch. All models are scored on these
common random numbers, whose noise cancels between models as well as over rows.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.steps import Steps

# A chunk of paths has this many values, so that it fits in a core's cache.
_CHUNK_VALUE_COUNT = 2**17


def compute_row_keys(symbols: Sequence[str], symbol_indices: Ints, origins: Ints, seed: int) -> Ints:
    """Return an RNG key per row (rows,). It hashes the symbol's name, so adding a symbol changes no other key."""
    digests = b"".join(hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest() for name in symbols)
    return np.asarray(np.frombuffer(digests, "<i8")[symbol_indices] ^ origins)


def sample_paths(steps: Steps, keys: Ints, pair_count: int) -> Floats:
    """Return float32 paths (rows, steps, 2 x pair_count): independent paths, then their antithetic counterparts.

    A symmetric distribution therefore has no sampling drift. Copula draws are the loadings times a few common factors
    plus idiosyncratic noise, which needs no Cholesky factorisation.
    """
    step_count = steps.mu.shape[1]
    rank = 0 if steps.loadings is None else steps.loadings.shape[-1]
    # The factors are drawn last, so a model has the same idiosyncratic noise with and without a copula.
    draws = _draw_normals(keys, step_count + rank, pair_count)
    scores = draws[:, :step_count]
    if steps.loadings is not None:
        loadings = np.ascontiguousarray(steps.loadings, np.float32)
        scores *= np.sqrt(np.maximum(1 - np.square(loadings).sum(axis=-1, keepdims=True), 0))
        scores += loadings @ draws[:, step_count:]
    first_half = marginals.transform_normal_scores(steps, scores)
    if steps.knots is not None:
        return np.concatenate([first_half, marginals.transform_normal_scores(steps, -scores)], axis=-1)
    return np.concatenate([first_half, 2 * steps.mu.astype(np.float32)[..., None] - first_half], axis=-1)


def _draw_normals(keys: Ints, length: int, count: int) -> Floats:
    """Return normal draws (rows, length, count). Vectorised Box-Muller is several times faster than NumPy's sampler."""
    half_count = -(-count // 2)
    bits = np.array([np.random.SFC64(key).random_raw((length, half_count)) for key in keys.astype(np.uint64).tolist()])
    words = bits.astype("<u8", copy=False).view("<i4").reshape(len(keys), length, 2, half_count)
    radius_uniform, angle_uniform = np.ascontiguousarray(np.moveaxis(words, 2, 0), np.float32) * np.float32(2**-31)
    radius = np.sqrt(-2 * np.log(np.maximum(np.abs(radius_uniform), 2**-32)))
    angle = np.pi * angle_uniform
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)[..., :count]


def iterate_row_chunks(steps: Steps, values_per_step: int) -> Iterator[slice]:
    """Return cache-sized row slices of `steps`, given `values_per_step`. Zero rows give one empty slice."""
    row_count, step_count = steps.mu.shape
    chunk_rows = max(1, _CHUNK_VALUE_COUNT // (step_count * values_per_step))
    return (slice(start, start + chunk_rows) for start in range(0, max(row_count, 1), chunk_rows))
