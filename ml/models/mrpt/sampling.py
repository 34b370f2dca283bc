"""Recency-weighted subsampling of the training rows of an expensive network."""

from dataclasses import replace

import numpy as np

from purgeline.ml.models.contract import Examples
from purgeline.ml.models.neural import compute_recency_weights

SAMPLE_WEIGHT_LABEL = "weight"
_GOLDEN_RATIO_CONJUGATE = (np.sqrt(5) - 1) / 2


def sample_by_recency(examples: Examples, max_rows: int | None, half_life: float | None) -> Examples:
    """Return at most `max_rows` rows of `examples`, with sample weights of mean 1 as their only label.

    The weighted sample represents all rows, weighted by recency with `half_life` in days. This is the priority sampling
    of Duffield et al. (2007): old rows are subsampled, because a down-weighted row still costs a full pass. Multiples
    of the golden ratio replace random numbers. They space the rows evenly, so that few paths overlap, and do not alias
    with the time of day.
    """
    weight = compute_recency_weights(examples.inputs, half_life)
    if max_rows and len(examples) > max_rows:
        priority = weight[:, 0] / (np.arange(1, len(examples) + 1) * _GOLDEN_RATIO_CONJUGATE % 1)
        order = np.argsort(-priority, kind="stable")
        indices = np.sort(order[:max_rows])
        examples = examples[indices]
        weight = np.maximum(weight[indices], priority[order[max_rows]])
    return replace(examples, labels={SAMPLE_WEIGHT_LABEL: weight / weight.mean()})
