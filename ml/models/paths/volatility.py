"""Zero-drift Student-t path baselines: random walk, intraday seasonality and HAR volatility."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from purgeline.ml.arrays import MICROSECONDS_PER_DAY, Floats, Ints
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.models.contract import ArrayModel, Examples, Forecast, Inputs, Needs, Params
from purgeline.ml.models.paths.inputs import (
    CALENDAR_FEATURE_SET,
    PATH_LABEL_KINDS,
    SCALE_FEATURE,
    build_step_calendar,
    get_origin_scale,
)
from purgeline.ml.models.paths.scale_regression import compute_scale_multiplier, fit_scale
from purgeline.ml.models.paths.seasonality import compute_season_indices, estimate_seasonal_profile

# This many rows suffice for a few dozen coefficients.
_MAX_FIT_ROWS = 40_000
# Bounds in units of the origin's scale, so that one crash cannot distort the seasonal profile and a quiet minute cannot
# get a scale of zero.
_MAX_ABS_RETURN = 8.0
_MIN_SEASONAL_FACTOR = 0.05


class RandomWalk(ArrayModel):
    """No drift, and a scale proportional to the trailing root mean square return. The base of the other baselines."""

    type_id = "purgeline.ml.models.paths.volatility.RandomWalk"
    features: ClassVar[tuple[str, ...]] = ()
    sequences: ClassVar[tuple[str, ...]] = ()

    @property
    def is_seasonal(self) -> bool:
        return False

    def needs(self) -> Needs:
        features = (SCALE_FEATURE, CALENDAR_FEATURE_SET, *self.features)
        return Needs(learns=False, features=features, kinds=PATH_LABEL_KINDS, sequences=self.sequences)

    def fit_preprocessing(self, subsets: Sequence[Examples]) -> dict[str, Floats]:
        """Return the state that `compute_terms` needs, fitted on `subsets`."""
        return {}

    def compute_terms(self, inputs: Inputs, step_count: int) -> list[Floats]:
        """Return the regressors of the log scale, each (rows, 1) or (rows, `step_count`).

        Each is the log ratio of a volatility estimate to the origin's scale, or NaN.
        """
        return []

    def fit(self, fit: Examples, stop: Examples) -> None:
        sampling_rate = _MAX_FIT_ROWS / (len(fit) + len(stop))
        step_count = fit.target.shape[1]
        rng = np.random.default_rng(self.task.seed)
        subsets = [
            subset[np.flatnonzero(rng.random(len(subset)) < sampling_rate)] for subset in (fit, stop) if len(subset)
        ]
        self.state = self.fit_preprocessing(subsets)
        returns = np.concatenate([subset.target / self.compute_origin_scale(subset.inputs) for subset in subsets])
        terms = [
            np.concatenate(term_parts)
            for term_parts in zip(*(self.compute_terms(subset.inputs, step_count) for subset in subsets), strict=True)
        ]
        season = np.concatenate([self._get_season_indices(subset.inputs, step_count) for subset in subsets])
        if self.is_seasonal:
            self.state |= self._fit_seasonality(
                returns, terms, season, np.concatenate([subset.inputs.origin for subset in subsets])
            )
        seasonal_factor, terms = self._deseasonalize(terms, season)
        self.state |= fit_scale(returns / seasonal_factor, terms)

    def predict(self, inputs: Inputs) -> Forecast:
        step_count = self.state["coefficients"].shape[1]
        seasonal_factor, terms = self._deseasonalize(
            self.compute_terms(inputs, step_count), self._get_season_indices(inputs, step_count)
        )
        scale = (
            self.compute_origin_scale(inputs)
            * seasonal_factor
            * compute_scale_multiplier(self.state["coefficients"], terms)
        )
        return Forecast(steps=Steps(np.zeros_like(scale), scale, np.full_like(scale, self.state["df"][0])))

    def compute_origin_scale(self, inputs: Inputs) -> Floats:
        return get_origin_scale(inputs, self.task.bars_per_day)[:, None]

    def _get_season_indices(self, inputs: Inputs, step_count: int) -> Ints:
        return compute_season_indices(
            build_step_calendar(inputs, step_count, self.task.bars_per_day), self.task.bars_per_day
        )

    def _fit_seasonality(self, returns: Floats, terms: list[Floats], season: Ints, origin: Ints) -> dict[str, Floats]:
        """Return the mean absolute return by time of day, and each term's mean by the origin's time of day."""
        day = origin[:, None] // MICROSECONDS_PER_DAY
        bars_per_day = self.task.bars_per_day
        sizes = estimate_seasonal_profile(np.minimum(np.abs(returns), _MAX_ABS_RETURN), season, day, bars_per_day)
        return {"sizes": np.maximum(sizes, _MIN_SEASONAL_FACTOR)} | {
            f"usual_{index}": np.column_stack(
                [estimate_seasonal_profile(column, season[:, 0], day[:, 0], bars_per_day) for column in term.T]
            )
            for index, term in enumerate(terms)
        }

    def _deseasonalize(self, terms: list[Floats], season: Ints) -> tuple[Floats, list[Floats]]:
        """Return the seasonal factor, and `terms` minus their seasonal means. A NaN term becomes 0."""
        if not self.is_seasonal:
            return np.ones(season.shape), [np.nan_to_num(term) for term in terms]
        adjusted_terms = (term - self.state[f"usual_{index}"][season[:, 0]] for index, term in enumerate(terms))
        return self.state["sizes"][season], [np.nan_to_num(term) for term in adjusted_terms]


class Seasonal(RandomWalk):
    """The random walk, scaled by the mean absolute return at each step's time of day."""

    type_id = "purgeline.ml.models.paths.volatility.Seasonal"

    @property
    def is_seasonal(self) -> bool:
        return True


class Har(RandomWalk):
    """Corsi's (2009) heterogeneous autoregression, in logs, on realized volatility and range."""

    type_id = "purgeline.ml.models.paths.volatility.Har"
    features = (
        *(f"rms_ratio_{bars}" for bars in (5, 30, 120, 1950, 7800)),
        "range_over_scale_5",
        "range_over_scale_30",
    )

    def compute_terms(self, inputs: Inputs, step_count: int) -> list[Floats]:
        return [inputs.feature(name)[:, None] for name in self.features]


class SeasonalHar(Seasonal, Har):
    """HAR on seasonally adjusted realized volatilities, times each step's seasonal factor."""

    type_id = "purgeline.ml.models.paths.volatility.SeasonalHar"


class VolatilityFilterParams(Params):
    seasonal: bool = Field(False, description="Adjust for intraday seasonality, as `seasonal-har` does")


class VolatilityFilter(RandomWalk):
    """A model that runs a recursion over past returns."""

    params_type: ClassVar[type[Params]] = VolatilityFilterParams
    params: VolatilityFilterParams

    @property
    def is_seasonal(self) -> bool:
        return self.params.seasonal
