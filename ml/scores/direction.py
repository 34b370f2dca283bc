"""Directional scores (accuracy, MCC, AUC, Brier) of the signal of any kind of forecast."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from purgeline.ml.arrays import Bools, Floats
from purgeline.ml.scores.bootstrap import DayBootstrap, Score
from purgeline.ml.scores.chance import compute_chance_scores
from purgeline.ml.scores.losses import compute_brier, compute_signal
from purgeline.ml.scores.sample import Sample

_CONFIDENT_PROBABILITIES = (0.40, 0.60)
TOP_PERCENTS = (50, 20, 5)


def compute_direction_scores(sample: Sample) -> Iterator[Score]:
    """Yield the scores of each horizon of `sample`, then their means over the horizons."""
    if sample.direction is None:
        return
    signals = compute_signal(sample.forecast, sample.levels)
    estimates_by_metric: dict[tuple[str, str | None], list[_MetricEstimate]] = defaultdict(list)
    for horizon in range(sample.direction.shape[1]):
        for estimate in _estimate_metrics(sample, signals[:, horizon], sample.direction[:, horizon], horizon):
            if np.isfinite(estimate.draws[0]):
                estimates_by_metric[estimate.metric, estimate.baseline].append(estimate)
                yield from estimate.build_scores(horizon)
    for (metric, baseline), estimates in estimates_by_metric.items():
        draws = np.mean([estimate.draws for estimate in estimates], axis=0)
        yield from _MetricEstimate(
            metric, draws, np.any([estimate.rows for estimate in estimates], axis=0), baseline
        ).build_scores(None)


@dataclass(frozen=True)
class _MetricEstimate:
    """A metric's bootstrap draws, and a mask of the `rows` that it was computed on."""

    metric: str
    draws: Floats
    rows: Bools
    baseline: str | None = None

    def build_scores(self, horizon: int | None) -> Iterator[Score]:
        score = Score(self.metric, horizon, self.draws, int(self.rows.sum()), self.baseline)
        yield score
        if self.metric == "accuracy":
            yield from compute_chance_scores(score)


def _estimate_metrics(sample: Sample, signals: Floats, direction: Floats, horizon: int) -> Iterator[_MetricEstimate]:
    bootstrap = sample.bootstrap
    is_scored = ~np.isnan(direction)
    if sample.returns is not None:
        returns = sample.returns[:, horizon]
        is_nonzero = np.abs(returns) > 0
        yield _MetricEstimate(
            "accuracy_all_rows",
            bootstrap.compute_mean(np.where(is_nonzero, _compute_hits(signals, returns), np.nan)),
            is_nonzero,
        )
    if not is_scored.any():
        return
    hits = _compute_hits(signals, direction)
    up_count = bootstrap.compute_sum(1.0 * (direction > 0))
    down_count = bootstrap.compute_sum(1.0 * (direction < 0))
    true_up_count = bootstrap.compute_sum(hits * (direction > 0))
    true_down_count = bootstrap.compute_sum(hits * (direction < 0))
    accuracy = (true_up_count + true_down_count) / (up_count + down_count)
    yield _MetricEstimate("accuracy", accuracy, is_scored)
    for name, baseline in sample.baselines.items():
        if any(kind is not None for kind in vars(baseline).values()):
            gain = bootstrap.compute_sum(
                hits - _compute_hits(compute_signal(baseline, sample.levels)[:, horizon], direction)
            ) / (up_count + down_count)
            yield _MetricEstimate("accuracy_gain", gain, is_scored, name)
    yield _MetricEstimate("balanced_accuracy", (true_up_count / up_count + true_down_count / down_count) / 2, is_scored)
    yield _MetricEstimate("mcc", _compute_mcc(true_up_count, true_down_count, up_count, down_count), is_scored)
    yield _MetricEstimate("auc", _compute_auc(signals, direction, bootstrap, up_count, down_count), is_scored)

    confidence = np.abs(signals)
    thresholds = np.quantile(confidence[is_scored], [1 - percent / 100 for percent in TOP_PERCENTS], method="higher")
    subsets = {
        f"accuracy_top_{percent}": confidence >= threshold
        for percent, threshold in zip(TOP_PERCENTS, thresholds, strict=True)
    }
    if sample.forecast.p_up is not None:
        p_up = sample.forecast.p_up[:, horizon]
        subsets["accuracy_confident"] = is_confident = (p_up <= _CONFIDENT_PROBABILITIES[0]) | (
            p_up >= _CONFIDENT_PROBABILITIES[1]
        )
        yield _MetricEstimate(
            "confident_coverage",
            bootstrap.compute_sum(1.0 * (is_confident & is_scored)) / (up_count + down_count),
            is_scored,
        )
        brier = bootstrap.compute_sum(compute_brier(p_up, direction))
        yield _MetricEstimate("brier", brier / (up_count + down_count), is_scored)
        for name, baseline in sample.baselines.items():
            if baseline.p_up is not None:
                baseline_brier = bootstrap.compute_sum(compute_brier(baseline.p_up[:, horizon], direction))
                yield _MetricEstimate("brier_skill", 1 - brier / baseline_brier, is_scored, name)
    for metric, rows in subsets.items():
        yield _MetricEstimate(metric, bootstrap.compute_mean(np.where(rows, hits, np.nan)), rows & is_scored)


def _compute_hits(signals: Floats, outcomes: Floats) -> Floats:
    """Return 1 where a signal has the outcome's sign, 0 where it is opposite, and 0.5 where either is zero."""
    hits: Floats = (1 + np.sign(signals) * np.sign(outcomes)) / 2
    return hits


def _compute_mcc(true_up_count: Floats, true_down_count: Floats, up_count: Floats, down_count: Floats) -> Floats:
    """Return the Matthews correlation coefficient, or 0 if the forecast predicts only one class."""
    predicted_up_count = true_up_count + down_count - true_down_count
    predicted_down_count = true_down_count + up_count - true_up_count
    denominator = np.sqrt(predicted_up_count * predicted_down_count * up_count * down_count)
    return np.where(
        denominator > 0,
        (true_up_count * predicted_down_count - predicted_up_count * (up_count - true_up_count)) / denominator,
        0.0,
    )


def _compute_auc(
    signals: Floats, direction: Floats, bootstrap: DayBootstrap, up_count: Floats, down_count: Floats
) -> Floats:
    """Return the AUC, exact for the sample. Draws reweight the placements of DeLong et al. (1988), to rank once."""
    _, rank = np.unique(signals, return_inverse=True)
    ups_by_rank = np.bincount(rank, direction > 0)
    downs_by_rank = np.bincount(rank, direction < 0)
    downs_below = (np.cumsum(downs_by_rank) - downs_by_rank / 2) / downs_by_rank.sum()
    ups_above = 1 - (np.cumsum(ups_by_rank) - ups_by_rank / 2) / ups_by_rank.sum()
    from_ups = bootstrap.compute_sum(downs_below[rank] * (direction > 0)) / up_count
    from_downs = bootstrap.compute_sum(ups_above[rank] * (direction < 0)) / down_count
    draws: Floats = np.clip(from_ups + from_downs - from_downs[0], 0, 1)
    return draws
