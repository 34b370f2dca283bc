"""The percentiles of each feature in a fit's training rows, the reference for traced values and for drift."""

import numpy as np
import polars as pl

from purgeline.ml.models.contract import Inputs

_MAX_SAMPLE_ROWS = 20_000


def compute_feature_percentiles(inputs: Inputs) -> pl.DataFrame:
    """Return one column per feature, where row p is the p-th percentile (0 to 100) of evenly spaced `inputs`."""
    sample = np.sort(inputs.features[:: -(-len(inputs) // _MAX_SAMPLE_ROWS)], axis=0)
    ranks = np.outer(np.linspace(0, 1, 101), (~np.isnan(sample)).sum(axis=0) - 1).round().astype(np.int64)
    return pl.DataFrame(dict(zip(inputs.names, np.take_along_axis(sample, ranks, axis=0).T, strict=True)))
