"""The Numba kernel of the variogram score, in its own module because Numba is slow to import."""

import numpy as np
from numba import njit

from purgeline.ml.arrays import Floats


# Reassociation lets the sums be vectorised. The other fast-math flags would assume that no value is NaN.
@njit(cache=True, fastmath={"reassoc", "contract"})  # type: ignore[untyped-decorator]
def run_variogram_kernel(paths: Floats, truth: Floats) -> Floats:
    """Return the fair variogram score (rows,) of `paths` (rows, steps, samples) against `truth` (rows, steps)."""
    row_count, step_count, sample_count = paths.shape
    scores = np.zeros(row_count)
    for row in range(row_count):
        for first in range(step_count):
            for second in range(first):
                observed = np.sqrt(abs(truth[row, first] - truth[row, second]))
                if np.isnan(observed):
                    continue
                root_sum = gap_sum = paths.dtype.type(0)
                for sample in range(sample_count):
                    gap = abs(paths[row, first, sample] - paths[row, second, sample])
                    root_sum += np.sqrt(gap)
                    gap_sum += gap
                mean = root_sum / sample_count
                scores[row] += 2 * ((observed - mean) ** 2 - (gap_sum / sample_count - mean**2) / (sample_count - 1))
    return scores
