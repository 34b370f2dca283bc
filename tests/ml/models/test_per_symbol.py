"""No baseline may lose to each symbol's own constants."""

from dataclasses import replace

import numpy as np
import pytest

from purgeline.ml.models.contract import Examples, Forecast, Inputs
from purgeline.ml.models.direction.rules import Majority
from purgeline.ml.models.quantile.marginal import Marginal
from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.ml.scores.controls import compute_control_scores
from purgeline.ml.scores.points import compute_point_scores
from purgeline.ml.scores.sample import Sample
from references.examples import LEVELS, TASK, fit_example_model

SYMBOLS = ("CALM", "VOLATILE", "SHORT", "UNSEEN")
MEANS = np.array([0.5, -2, 0, 0])
SCALES = np.array([1.0, 5, 20, 20])


def make_examples(row_counts, seed):
    rng = np.random.default_rng(seed)
    symbol = np.repeat(np.arange(4), row_counts)
    regime = rng.normal(size=(len(symbol), 1))
    noise = rng.normal(size=(len(symbol), 2))
    inputs = Inputs(SYMBOLS, symbol, np.arange(len(symbol)), ("volatility_96",), regime.astype(np.float32))
    return Examples(inputs, MEANS[symbol, None] + SCALES[symbol, None] * noise)


FIT = make_examples([3000, 3000, 40, 0], 0)
STOP = make_examples([500, 500, 9, 0], 1)
TEST = make_examples([3000, 3000, 0, 0], 2)
ONE_ROW_PER_SYMBOL = make_examples([1] * 4, 3).inputs


@pytest.mark.parametrize(
    ("model_class", "field", "estimate"),
    [
        (Marginal, "quantiles", lambda target: np.quantile(target, LEVELS, axis=0).T),
        (Majority, "p_up", lambda target: (target > 0).mean(axis=0)),
    ],
)
def test_constants_are_per_symbol_and_pooled_for_a_symbol_with_too_few_rows(model_class, field, estimate):
    target = np.concatenate([FIT.target, STOP.target])
    symbol = np.concatenate([FIT.inputs.symbol, STOP.inputs.symbol])
    expected = [estimate(target[symbol == 0]), estimate(target[symbol == 1]), estimate(target), estimate(target)]
    forecast = fit_example_model(model_class, FIT, STOP).predict(ONE_ROW_PER_SYMBOL)
    np.testing.assert_allclose(getattr(forecast, field), expected)


@pytest.mark.parametrize("model_class", [Marginal, Majority])
def test_a_stored_fit_without_symbol_arrays_gives_the_pooled_forecast(model_class, tmp_path):
    fit, stop = (
        replace(rows, inputs=replace(rows.inputs, symbols=("ALL",), symbol=0 * rows.inputs.symbol))
        for rows in (FIT, STOP)
    )
    pooled = fit_example_model(model_class, fit, stop)
    pooled.save(tmp_path)
    loaded = model_class(pooled.params, TASK)
    loaded.load(tmp_path)
    np.testing.assert_equal(vars(loaded.predict(STOP.inputs)), vars(pooled.predict(stop.inputs)))


def test_symbol_means_have_zero_r2_and_no_skill_in_a_control():
    symbol = TEST.inputs.symbol
    point = np.array([TEST.target[symbol == code].mean(axis=0) for code in (0, 1)])[symbol]
    bootstrap = DayBootstrap(TEST.inputs.origin // 100)
    sample = Sample(Forecast(point=point), {}, TEST.target, np.ones_like(point), LEVELS, bootstrap, symbol=symbol)
    r2_values = [score.value for score in compute_point_scores(sample) if score.metric == "r2"]
    assert r2_values == pytest.approx([0, 0, 0], abs=1e-12)
    control_values = [score.value for score in compute_control_scores(sample, FIT)]
    assert control_values == pytest.approx([0] * 6, abs=0.005)
