"""Aggregate scores of path forecasts, computed from per-row losses.

A score with a horizon covers the path up to that horizon. A score without one is the mean over all observed steps or,
if the metric is not defined per step, over the horizons.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.scores.bootstrap import DayBootstrap, Score
from purgeline.ml.scores.path_losses import PathLosses
from purgeline.ml.scores.path_metrics import PATH_LOSS_METRICS
from purgeline.ml.scores.pit import compute_pit_scores

_SKILL_LOSS_KEYS = (*(metric.name for metric in PATH_LOSS_METRICS), "count")


def compute_path_scores(
    losses: PathLosses, baselines: Mapping[str, PathLosses], bootstrap: DayBootstrap, skip_diagnostics: bool = False
) -> list[Score]:
    """Return all defined scores of `losses`, and the skill over each of `baselines`.

    `skip_diagnostics` omits the PIT scores, which is meant for slices, because there are many.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = [*_compute_mean_scores(losses, baselines, bootstrap)]
        if not skip_diagnostics:
            scores += compute_pit_scores(losses["step_pit"], bootstrap, None)
            for horizon, pits in enumerate(losses["pit"].T):
                scores += compute_pit_scores(pits[:, None], bootstrap, horizon)
    return [score for score in scores if score.n and np.isfinite(score.value)]


def compute_path_row_loss(losses: PathLosses, metric: str = "crps", horizon: int | None = None) -> Floats:
    """Return the loss per row (rows,) for Diebold-Mariano: NaN where unknown, weighted so its mean is the score."""
    if horizon is not None:
        return losses[metric][:, horizon].astype(np.float64)
    name = f"step_{metric}" if f"step_{metric}" in losses else metric
    values = losses[name]
    weights = _get_row_weights(losses, name)
    is_observed = weights > 0
    weights *= (
        is_observed.any(axis=1).sum() / np.maximum(weights.sum(axis=0), 1) / max(1, int(is_observed.any(axis=0).sum()))
    )
    return np.where(is_observed.any(axis=1), np.nansum(values * weights, axis=1), np.nan)


def _compute_mean_scores(
    losses: PathLosses, baselines: Mapping[str, PathLosses], bootstrap: DayBootstrap
) -> Iterator[Score]:
    model_scores = _average_losses(losses, bootstrap)
    yield from model_scores.values()
    for (metric, horizon), rises in model_scores.items():
        if metric == "accuracy_of_rises" and (falls := model_scores.get(("accuracy_of_falls", horizon))):
            yield Score(
                "balanced_accuracy", horizon, (rises.draws + falls.draws) / 2, model_scores["accuracy", horizon].n
            )
    for name, baseline in baselines.items():
        skill_losses = {
            key: values for key, values in baseline.items() if key.removeprefix("step_") in _SKILL_LOSS_KEYS
        }
        for (metric, horizon), baseline_score in _average_losses(skill_losses, bootstrap).items():
            if model_score := model_scores.get((metric, horizon)):
                yield Score(
                    f"{metric}_skill", horizon, 1 - model_score.draws / baseline_score.draws, model_score.n, name
                )


def _average_losses(losses: PathLosses, bootstrap: DayBootstrap) -> dict[tuple[str, int | None], Score]:
    """Return the mean of each of `losses`, keyed by metric and horizon."""
    scores: list[Score] = []
    for name, values in losses.items():
        if name in ("pit", "step_pit", "step_count"):
            continue
        weights = _get_row_weights(losses, name)
        is_observed = weights > 0
        column_means = np.divide(*np.split(bootstrap.compute_column_sums(np.hstack([values * weights, weights])), 2))
        if not name.startswith("step_"):
            scores += (
                Score(name, horizon, draws, int(is_observed[:, horizon].sum()))
                for horizon, draws in enumerate(column_means)
            )
        if f"step_{name}" not in losses and is_observed.any():
            pooled = column_means[is_observed.any(axis=0)].mean(axis=0)
            scores.append(Score(name.removeprefix("step_"), None, pooled, int(is_observed.any(axis=1).sum())))
    return {(score.metric, score.horizon): score for score in scores}


def _get_row_weights(losses: PathLosses, name: str) -> Floats:
    """Return the weights of the loss `name`: the observed step count for a step loss, else 1, and 0 where NaN."""
    weight = losses["step_count"].astype(np.float64) if name.startswith("step_") else 1.0
    return np.where(np.isnan(losses[name]), 0.0, weight)
