"""Control experiments: refits on altered rows, with a known expected result or one that locates the source of skill."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.models.contract import Examples, Forecast, Inputs
from purgeline.ml.models.per_symbol import estimate_per_symbol
from purgeline.ml.models.quantile.marginal import compute_empirical_quantiles
from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from purgeline.ml.scores.bootstrap import Score
from purgeline.ml.scores.losses import compute_mean_pinball, get_forecast_location
from purgeline.ml.scores.sample import Sample, compute_skill

_SEGMENT_COUNT = 400
_CLASS_LABEL_KINDS = ("sign", "triple_barrier")


@dataclass(frozen=True)
class ControlData:
    """The fit, stop and validation `splits`, with the kind of the target and of each named label."""

    splits: Sequence[Examples]
    target_kind: str
    label_kinds: Mapping[str, str]

    def resample_training_outcomes(self, select_rows: Callable[[int], Ints]) -> "ControlData":
        """Replace each split's outcomes with the fit rows that `select_rows` returns, so no split has drift."""
        resampled = (self.splits[0][select_rows(len(split))] for split in self.splits)
        return replace(
            self,
            splits=[replace(source, inputs=split.inputs) for split, source in zip(self.splits, resampled, strict=True)],
        )

    def replace_target(self, values: Sequence[Floats]) -> "ControlData":
        """Use `values`, one array per split, as the target and as each signed label, converted to that label's kind."""
        median = np.nanmedian(values[0], axis=0)
        deviation = np.nanstd(values[0], axis=0)
        fit = self.splits[0]

        def convert_to_kind(split_values: Floats, kind: str, reference: Floats) -> Floats:
            standardized: Floats = (split_values - median) / deviation
            rescaled: Floats = np.nanmean(reference, axis=0) + standardized * np.nanstd(reference, axis=0)
            return np.sign(standardized) if kind in _CLASS_LABEL_KINDS else rescaled

        splits = []
        for split, split_values in zip(self.splits, values, strict=True):
            signed_labels = {
                name: convert_to_kind(split_values, kind, fit.labels[name])
                for name, kind in self.label_kinds.items()
                if kind in (*_CLASS_LABEL_KINDS, "return")
            }
            altered = replace(
                split,
                target=convert_to_kind(split_values, self.target_kind, fit.target),
                labels={**split.labels, **signed_labels},
            )
            splits.append(altered[np.flatnonzero(~np.isnan(split_values).all(axis=1))])
        return replace(self, splits=splits)


def shift_outcomes_in_time(data: ControlData, rng: np.random.Generator) -> ControlData:
    """Shift each segment of outcomes by its own offset. One common offset would preserve the intraday seasonality."""
    row_count = len(data.splits[0])

    def select_rows(count: int) -> Ints:
        return (
            np.arange(count) + rng.integers(row_count, size=_SEGMENT_COUNT)[np.arange(count) * _SEGMENT_COUNT // count]
        ) % row_count

    return data.resample_training_outcomes(select_rows)


def draw_independent_outcomes(data: ControlData, rng: np.random.Generator) -> ControlData:
    """Replace every outcome with an independent draw from the fit rows."""
    return data.resample_training_outcomes(lambda count: rng.integers(len(data.splits[0]), size=count))


def plant_decodable_target(data: ControlData, rng: np.random.Generator) -> ControlData:
    """Replace the target with a random projection of the tokens, or else the features, plus noise of equal variance."""

    def get_raw_inputs(inputs: Inputs) -> Floats:
        return inputs.features if inputs.tokens is None else inputs.tokens.load_readout().reshape(len(inputs), -1)

    scaler = fit_scaler(get_raw_inputs(data.splits[0].inputs))
    weights = rng.standard_normal(scaler.shape[1])
    signals = [apply_scaler(get_raw_inputs(split.inputs), scaler) @ weights for split in data.splits]
    noise = [rng.standard_normal(split.target.shape) for split in data.splits]
    return draw_independent_outcomes(data, rng).replace_target(
        [signal[:, None] / signals[0].std() + split_noise for signal, split_noise in zip(signals, noise, strict=True)]
    )


def shuffle_tokens(data: ControlData, rng: np.random.Generator) -> ControlData:
    """Permute the tokens among rows. Window statistics are not permuted, because the backbone does not compute them."""

    def shuffle_inputs(inputs: Inputs) -> Inputs:
        assert inputs.tokens is not None
        return replace(
            inputs, tokens=replace(inputs.tokens[rng.permutation(len(inputs))], statistics=inputs.tokens.statistics)
        )

    return replace(data, splits=[replace(split, inputs=shuffle_inputs(split.inputs)) for split in data.splits])


def clear_outcome_history(inputs: Inputs) -> Inputs:
    """Return `inputs` with no matured outcomes, because the real ones are uninformative about an altered target."""
    assert inputs.history
    empty_stop = np.broadcast_to(inputs.history.first[:, None], inputs.history.stop.shape)
    return replace(inputs, history=replace(inputs.history, stop=empty_stop))


def compute_control_scores(sample: Sample, training: Examples) -> Iterator[Score]:
    """Yield R², and the skill over the best constant forecast for `training` under the forecast's own loss."""
    forecast = sample.forecast
    truth = sample.truth

    def compute_pinball(quantiles: Floats) -> list[Floats]:
        return sample.compute_pooled_means(compute_mean_pinball(quantiles, truth, sample.levels), power=1)

    def compute_squared_error(point: Floats) -> list[Floats]:
        return sample.compute_pooled_means(np.square(truth - point), power=2)

    error = compute_squared_error(_get_point_forecast(forecast, sample.levels))
    if forecast.quantiles is None:
        model_loss = error
        means = _list_constants(lambda outcomes: np.nanmean(outcomes, axis=0), training, sample)
        constant_losses = map(compute_squared_error, means)
    else:
        model_loss = compute_pinball(forecast.quantiles)
        estimate = partial(compute_empirical_quantiles, levels=sample.levels)
        constant_losses = map(compute_pinball, _list_constants(estimate, training, sample))
    constant_loss = min(constant_losses, key=lambda losses: losses[-1][0])
    yield from sample.build_scores("skill", compute_skill(model_loss, constant_loss))
    yield from sample.build_scores("r2", compute_skill(error, compute_squared_error(sample.compute_symbol_means())))


def _list_constants(estimate: Callable[[Floats], Floats], training: Examples, sample: Sample) -> list[Floats]:
    """Return the pooled and the per-symbol `estimate` of the `training` target, as forecasts for `sample`.

    Where a control has mixed the symbols' outcomes, per-symbol constants only add noise, which would count as skill.
    """
    constants = [estimate(training.target)]
    if sample.symbol is not None:
        inputs = training.inputs
        by_symbol = estimate_per_symbol(estimate, inputs.symbol, training.target, len(inputs.symbols))
        constants.append(by_symbol[sample.symbol])
    return constants


def _get_point_forecast(forecast: Forecast, levels: tuple[float, ...]) -> Floats:
    if (location := get_forecast_location(forecast, levels)) is not None:
        return location
    assert forecast.p_up is not None
    return 2 * forecast.p_up - 1
