"""The definition of a metric: how it is computed, ranked, tested, traced and formatted."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import LossInputs, RowLoss
from purgeline.ml.scores.sample import Sample, compute_skill

# `small_decimal` switches to significant digits near zero, for values in units of log returns.
NumberFormat = Literal["decimal", "small_decimal", "percent", "signed_percent", "p_value"]
Scorer = Callable[[Sample], Iterable[Score]]


@dataclass(frozen=True)
class PathLoss:
    """The `key` of a path model's stored per-row values. If they are hits, `miss_name` names the loss 1 - hit."""

    key: str
    miss_name: str | None = None


@dataclass(frozen=True)
class Metric:
    """One value of the `metric` column of the metrics table.

    `compute` yields its scores. Metrics that share intermediate results have the same `compute`, which runs once per
    sample. It is None if only path models have the metric, because their scores are aggregated from stored losses.

    Significance tests and traces use `row_loss`, or `path_loss` for a path model. `higher_is_better` is None for a
    diagnostic, which cannot rank models. A metric that `is_relative` has a score for each baseline. Plots draw a line
    at `no_skill_value`.
    """

    name: str
    compute: Scorer | None
    row_loss: RowLoss | None
    higher_is_better: bool | None
    format: NumberFormat = "decimal"
    path_loss: PathLoss | None = None
    is_relative: bool = False
    no_skill_value: float | None = None

    @property
    def is_directional(self) -> bool:
        """Whether it scores the sign of the signal, so that models of different targets are comparable."""
        return self.row_loss is not None and self.row_loss.is_directional


@dataclass(frozen=True)
class MetricFamily:
    """Metrics whose names have a parameter, such as `coverage_90`, and which share one `compute`.

    `pattern` matches the names, with the parameter as its only group. `build(name, parameter)` returns a member.
    `example` is a member's name, which error messages suggest.
    """

    pattern: str
    build: Callable[[str, str], Metric]
    example: str

    def find_member(self, name: str) -> Metric | None:
        match = re.fullmatch(self.pattern, name)
        return self.build(name, match[1]) if match else None


def make_mean_metric(name: str, row_loss: RowLoss, number_format: NumberFormat = "small_decimal") -> Metric:
    """Return the metric `name` that is the mean of `row_loss`, so lower is better."""
    return Metric(name, partial(_compute_mean_scores, name, row_loss), row_loss, False, number_format)


def make_skill_metric(metric: Metric, compute: Scorer | None = None) -> Metric:
    """Return `<name>_skill`, which is 1 - `metric` / a baseline's `metric`.

    Without `compute`, it is computed from the means of `metric.row_loss`.
    """
    name = f"{metric.name}_skill"
    if compute is None and metric.row_loss:
        compute = partial(_compute_skill_scores, name, metric.row_loss)
    return Metric(name, compute, metric.row_loss, True, "signed_percent", metric.path_loss, True, 0)


def _compute_mean_scores(name: str, row_loss: RowLoss, sample: Sample) -> Iterator[Score]:
    if (losses := row_loss.compute(LossInputs.from_sample(sample))) is not None:
        yield from sample.select_known(losses).build_scores(
            name, sample.compute_pooled_means(losses, row_loss.unit_power)
        )


def _compute_skill_scores(name: str, row_loss: RowLoss, sample: Sample) -> Iterator[Score]:
    inputs = LossInputs.from_sample(sample)
    if (losses := row_loss.compute(inputs)) is None:
        return
    for baseline_name, baseline in sample.baselines.items():
        if (baseline_losses := row_loss.compute(replace(inputs, forecast=baseline))) is not None:
            paired = sample.select_known(losses + baseline_losses)
            means = (paired.compute_pooled_means(values, row_loss.unit_power) for values in (losses, baseline_losses))
            yield from paired.build_scores(name, compute_skill(*means), baseline_name)
