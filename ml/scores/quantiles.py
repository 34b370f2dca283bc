"""Scores of quantile forecasts."""

from collections.abc import Iterator

import numpy as np

from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.location import compute_location_scores
from purgeline.ml.scores.losses import compute_mean_pinball
from purgeline.ml.scores.sample import Sample, compute_skill


def compute_quantile_scores(sample: Sample) -> Iterator[Score]:
    """Yield the pinball loss, its skill over each baseline, interval coverages, and each level's breach rate."""
    if (quantiles := sample.forecast.quantiles) is None:
        return
    levels = sample.levels
    truth = sample.truth
    loss = sample.compute_pooled_means(compute_mean_pinball(quantiles, truth, levels), power=1)
    yield from sample.build_scores("pinball", loss)
    for name, baseline in sample.baselines.items():
        if baseline.quantiles is not None:
            baseline_loss = sample.compute_pooled_means(
                compute_mean_pinball(baseline.quantiles, truth, levels), power=1
            )
            yield from sample.build_scores("pinball_skill", compute_skill(loss, baseline_loss), name)
    if not sample.skip_diagnostics:
        yield from compute_location_scores(sample, quantiles, loss)
    for low, level in enumerate(levels):
        if not sample.skip_diagnostics:
            yield from sample.build_scores(
                f"below_{format_level_name(level)}", sample.compute_pooled_means((truth < quantiles[..., low]) * 1.0)
            )
        for high in np.flatnonzero(np.isclose(levels, 1 - level) & (level < 0.5)):
            is_covered = (quantiles[..., low] <= truth) & (truth <= quantiles[..., high])
            yield from sample.build_scores(
                f"coverage_{round(100 - 200 * level, 6):g}", sample.compute_pooled_means(is_covered * 1.0)
            )


def format_level_name(level: float) -> str:
    """Return the column name of `level`: q05 for 0.05, q50 for 0.5 and q025 for 0.025."""
    return "q" + f"{level:.6f}".removeprefix("0.").rstrip("0").ljust(2, "0")
