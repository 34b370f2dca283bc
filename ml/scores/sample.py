"""The evaluation sample: forecasts and outcomes of the rows that a score is computed on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import DayBootstrap, Score


@dataclass(frozen=True)
class Sample:
    """A model's `forecast` and those of the `baselines`, for the same rows.

    `truth` (rows, horizons) is NaN where unknown. `unit` (rows, horizons) is the target's standard deviation in the
    training rows of each row's fold. For a signed target, `returns` are the plain forward returns, and `direction` is
    1, -1, or NaN where the outcome is unknown or the study's filter excludes it.
    """

    forecast: Forecast
    baselines: Mapping[str, Forecast]
    truth: Floats
    unit: Floats
    levels: tuple[float, ...]
    bootstrap: DayBootstrap
    returns: Floats | None = None
    direction: Floats | None = None
    kind: str = "return"
    # Set for slices, because there are many: the scorers then omit their diagnostics.
    skip_diagnostics: bool = False
    # Each row's symbol code. None means that all rows are of one symbol.
    symbol: Ints | None = None

    def compute_symbol_means(self) -> Floats:
        """Return the mean known `truth` of each row's symbol, which broadcasts to (rows, horizons)."""
        is_observed = ~np.isnan(self.truth)
        outcomes = np.where(is_observed, self.truth, 0)
        if self.symbol is None or len(np.unique(self.symbol)) < 2:
            return np.asarray(outcomes.sum(axis=0) / is_observed.sum(axis=0))
        sums, counts = (
            np.column_stack([np.bincount(self.symbol, column) for column in values.T])
            for values in (outcomes, is_observed)
        )
        return np.asarray((sums / np.maximum(counts, 1))[self.symbol])

    def select_known(self, values: Floats) -> Self:
        """Return this sample with `truth` unknown wherever `values` (rows, horizons) is NaN."""
        return replace(self, truth=np.where(np.isnan(values), np.nan, self.truth))

    def compute_horizon_means(self, values: Floats) -> list[Floats]:
        """Return the bootstrap draws of each horizon's mean of `values` (rows, horizons), where `truth` is known."""
        return [self.bootstrap.compute_mean(column) for column in np.where(np.isnan(self.truth), np.nan, values).T]

    def compute_pooled_means(self, values: Floats, power: int = 0) -> list[Floats]:
        """Return each horizon's mean of `values`, then their average after dividing by `unit` to the `power`."""
        horizon_means = self.compute_horizon_means(values)
        normalized_means = self.compute_horizon_means(values / self.unit**power) if power else horizon_means
        return [
            *horizon_means,
            np.mean([draws for draws in normalized_means if np.isfinite(draws[0])] or normalized_means, axis=0),
        ]

    def build_scores(self, metric: str, draws: Sequence[Floats], baseline: str | None = None) -> Iterator[Score]:
        """Yield a `Score` named `metric` for each entry of `draws`, as returned by `compute_pooled_means`."""
        is_observed = ~np.isnan(self.truth)
        horizons = [*range(is_observed.shape[1]), None]
        for horizon, horizon_draws, row_count in zip(
            horizons, draws, [*is_observed.sum(axis=0), is_observed.any(axis=1).sum()], strict=True
        ):
            yield Score(metric, horizon, horizon_draws, int(row_count), baseline)


def compute_skill(model_losses: Sequence[Floats], baseline_losses: Sequence[Floats]) -> list[Floats]:
    """Return 1 - model loss / baseline loss for each pair of `model_losses` and `baseline_losses`."""
    return [
        1 - model_loss / baseline_loss for model_loss, baseline_loss in zip(model_losses, baseline_losses, strict=True)
    ]
