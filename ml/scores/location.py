"""Diagnostics that separate a quantile forecast's location skill from its scale skill."""

from collections.abc import Iterator

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import compute_mean_pinball, interpolate_median
from purgeline.ml.scores.sample import Sample, compute_skill

_COST_BAND_BPS = 5


def compute_location_scores(sample: Sample, quantiles: Floats, pooled_pinball: list[Floats]) -> Iterator[Score]:
    """Yield the location diagnostics of `quantiles`, whose pooled pinball loss is `pooled_pinball`.

    `scale_skill` is the skill that remains when the median is shifted to the baseline's, and `centre_skill` is the
    remainder. `centre_size` is the mean distance between the two medians, divided by the baseline's interquartile
    range.
    """
    levels = sample.levels
    forecast_median = interpolate_median(quantiles, sample.levels)
    scaled_median = forecast_median / sample.unit
    scaled_truth = sample.truth / sample.unit
    variance = _compute_covariance(sample, scaled_median, scaled_median)
    is_varying = np.ptp(forecast_median, axis=0) > 0
    yield from sample.build_scores(
        "median_dispersion", _append_horizon_mean(list(np.sqrt(np.abs(variance)) * is_varying[:, None]))
    )
    if is_varying.all():
        correlation = _compute_covariance(sample, scaled_median, scaled_truth) / np.sqrt(
            variance * _compute_covariance(sample, scaled_truth, scaled_truth)
        )
        yield from sample.build_scores("centre_correlation", _append_horizon_mean(list(correlation)))
    if sample.kind == "return":
        yield from sample.build_scores(
            f"median_clears_{_COST_BAND_BPS}bps",
            sample.compute_pooled_means(1.0 * (np.abs(forecast_median) > _COST_BAND_BPS / 1e4)),
        )
    for name, baseline in list(sample.baselines.items())[:1]:
        if (baseline_quantiles := baseline.quantiles) is not None:
            shift = forecast_median - interpolate_median(baseline_quantiles, levels)
            recentred = sample.compute_pooled_means(
                compute_mean_pinball(quantiles - shift[..., None], sample.truth, levels), power=1
            )
            baseline_loss = sample.compute_pooled_means(
                compute_mean_pinball(baseline_quantiles, sample.truth, levels), power=1
            )
            scale_skill = compute_skill(recentred, baseline_loss)
            yield from sample.build_scores("scale_skill", scale_skill, name)
            yield from sample.build_scores(
                "centre_skill", list(np.subtract(compute_skill(pooled_pinball, baseline_loss), scale_skill)), name
            )
            quartiles = [
                interpolate_median(baseline_quantiles, tuple(level + 0.5 - quartile for level in levels))
                for quartile in (0.25, 0.75)
            ]
            yield from sample.build_scores(
                "centre_size", sample.compute_pooled_means(np.abs(shift) / (quartiles[1] - quartiles[0])), name
            )


def _compute_covariance(sample: Sample, first: Floats, second: Floats) -> Floats:
    """Return the bootstrap covariance (horizons, draws) of `first` and `second`."""
    covariance: Floats = np.array(sample.compute_horizon_means(first * second)) - np.multiply(
        sample.compute_horizon_means(first), sample.compute_horizon_means(second)
    )
    return covariance


def _append_horizon_mean(horizon_draws: list[Floats]) -> list[Floats]:
    return [*horizon_draws, np.mean(horizon_draws, axis=0)]
