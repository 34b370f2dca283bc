from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss

from purgeline.ml.models.contract import History
from purgeline.ml.models.quantile.adaptive import AdaptiveHead
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.ml.models.quantile.head_params import HeadParams
from purgeline.ml.models.quantile.regime_table import RegimeTable
from references.examples import LEVELS, TASK, fit_example_model, make_heteroskedastic_examples, move_signal_to_tokens

FIT = make_heteroskedastic_examples(4000, 0)
STOP = make_heteroskedastic_examples(1000, 1)
TEST = make_heteroskedastic_examples(3000, 2)
FAMILIES = ["residual", "location-scale", "gaps", "mixture"]
FAST_PARAMS = {"epochs": 3, "width": 16, "learning_rate": 0.01}
TRUE_QUANTILES = np.exp(TEST.inputs.features[:, :1, None]) * np.outer([1, 2], norm.ppf(LEVELS))
MARGINAL = np.broadcast_to(np.quantile(FIT.target, LEVELS, axis=0).T, TRUE_QUANTILES.shape)


def compute_relative_skill(quantiles):
    def compute_loss(forecast):
        return sum(
            mean_pinball_loss(TEST.target, forecast[..., index], alpha=level) for index, level in enumerate(LEVELS)
        )

    return (compute_loss(MARGINAL) - compute_loss(quantiles)) / (compute_loss(MARGINAL) - compute_loss(TRUE_QUANTILES))


def create_untrained_model(task=TASK, **params):
    model = QuantileHeadModel(HeadParams(**params), task)
    model.state = model.fit_preprocessing(FIT)
    return model, model.build_network()


@pytest.mark.parametrize(("family", "base"), list(product(FAMILIES, ["marginal", "vol-table"])))
def test_untrained_head_equals_base_distribution(family, base):
    model, network = create_untrained_model(family=family, base=base)
    model.store_weights(network)
    inputs = make_heteroskedastic_examples(3000, 2, ("volatility_96",)).inputs
    table = fit_example_model(
        RegimeTable,
        make_heteroskedastic_examples(4000, 0, ("volatility_96",)),
        make_heteroskedastic_examples(0, 0, ("volatility_96",)),
    )
    expected = MARGINAL if base == "marginal" else table.predict(inputs).quantiles
    np.testing.assert_allclose(model.predict(TEST.inputs).quantiles, expected, atol=1e-8)


def test_untrained_volatility_scaled_head_equals_scaled_marginal_times_volatility():
    model, network = create_untrained_model(scaling="volatility")
    model.store_weights(network)
    scaled_quantiles = np.quantile(FIT.target / np.exp(FIT.inputs.features[:, :1]), LEVELS, axis=0).T
    expected = np.exp(TEST.inputs.features[:, :1, None]) * scaled_quantiles
    np.testing.assert_allclose(model.predict(TEST.inputs).quantiles, expected, atol=1e-7)


@pytest.mark.parametrize("levels", [LEVELS, (0.1, 0.9), (0.5,)])
@pytest.mark.parametrize("family", [*FAMILIES, "plain"])
def test_quantiles_do_not_cross_with_random_weights_and_extreme_inputs(family, levels):
    model, network = create_untrained_model(replace(TASK, levels=levels), family=family, base="vol-table", members=2)
    torch.manual_seed(0)
    for weight in network.parameters():
        torch.nn.init.normal_(weight)
    model.store_weights(network)
    features = TEST.inputs.features.copy()
    features[:3] = [[np.nan, np.nan], [1e30, -1e30], [0, np.nan]]
    quantiles = model.predict(replace(TEST.inputs, features=features)).quantiles
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles) >= 0).all()


@pytest.mark.parametrize(
    "params",
    [
        *({"family": family} for family in [*FAMILIES, "plain"]),
        {"base": "vol-table", "scaling": "volatility"},
        {"shrinkage": 0.01, "calibration": 1, "direction": 0.1, "distillation": 0.3},
    ],
)
def test_trained_head_reaches_most_of_optimal_skill(params):
    model = fit_example_model(QuantileHeadModel, FIT, STOP, **FAST_PARAMS, **params)
    assert 0.85 < compute_relative_skill(model.predict(TEST.inputs).quantiles) < 1.05


def test_attention_outperforms_recency_readout_when_signal_is_in_oldest_patch(tmp_path):
    fit, stop, test = (move_signal_to_tokens(rows, tmp_path / str(len(rows)), 0) for rows in (FIT, STOP, TEST))
    skills = {
        readout: compute_relative_skill(
            fit_example_model(
                QuantileHeadModel,
                fit,
                stop,
                **FAST_PARAMS | {"epochs": 5},
                features=False,
                tokens=True,
                readout=readout,
            )
            .predict(test.inputs)
            .quantiles
        )
        for readout in ("recency", "attention")
    }
    assert skills["attention"] > skills["recency"] + 0.2 > 0.2


def test_half_life_improves_skill_after_regime_shift():
    regime_shift_examples = replace(FIT, target=FIT.target * np.where(np.arange(4000) < 2000, 3, 1)[:, None])
    unweighted_skill, weighted_skill = (
        compute_relative_skill(
            fit_example_model(QuantileHeadModel, regime_shift_examples, STOP, **FAST_PARAMS, **params)
            .predict(TEST.inputs)
            .quantiles
        )
        for params in ({}, {"half_life": 4})
    )
    assert weighted_skill > max(unweighted_skill + 0.2, 0.8)


def test_loaded_head_predicts_identically_on_subset_of_rows(tmp_path):
    model = fit_example_model(QuantileHeadModel, FIT, STOP, epochs=1, members=2)
    model.save(tmp_path)
    loaded = QuantileHeadModel(model.params, TASK)
    loaded.load(tmp_path)
    np.testing.assert_array_equal(loaded.predict(TEST.inputs[:5]).quantiles, model.predict(TEST.inputs).quantiles[:5])


@pytest.fixture(scope="module")
def adaptive_head():
    return fit_example_model(AdaptiveHead, FIT, STOP, **FAST_PARAMS, conformal_prior=10)


def add_history(target, lookback=1000):
    rows = np.arange(len(TEST))
    first = np.maximum(rows - lookback, 0)
    stop = np.maximum(rows[:, None] + 1 - np.array(TASK.horizons), first[:, None])
    return replace(TEST.inputs, history=History(TEST.inputs, target, first, stop))


def test_conformal_rescaling_restores_coverage_after_volatility_increase(adaptive_head):
    scaled_target = 1.5 * TEST.target
    uncalibrated, calibrated = (
        adaptive_head.predict(inputs).quantiles for inputs in (TEST.inputs, add_history(scaled_target))
    )

    def compute_coverage(quantiles, low):
        return ((quantiles[..., low] <= scaled_target) & (scaled_target <= quantiles[..., -1 - low]))[1000:].mean()

    assert compute_coverage(uncalibrated, 0) < 0.8
    assert [compute_coverage(calibrated, 0), compute_coverage(calibrated, 1)] == pytest.approx([0.9, 0.5], abs=0.02)
    np.testing.assert_allclose(calibrated[0], uncalibrated[0], atol=1e-15)


@pytest.mark.parametrize("levels", [(0.1, 0.9), (0.01, 0.05, 0.5), (0.01, 0.05), (0.05, 0.5, 0.7), (0.95,)])
def test_every_level_is_calibrated_after_volatility_increase(levels):
    model = fit_example_model(AdaptiveHead, FIT, STOP, replace(TASK, levels=levels), **FAST_PARAMS, conformal_prior=10)
    scaled_target = 1.5 * TEST.target
    is_below = (scaled_target[..., None] < model.predict(add_history(scaled_target)).quantiles)[1000:]
    for level, breach_rate in zip(levels, is_below.mean(axis=(0, 1)), strict=True):
        assert breach_rate == pytest.approx(level, abs=3 * np.sqrt(level * (1 - level) / 4000))


def test_both_bounds_follow_volatility_without_a_median_level():
    model = fit_example_model(QuantileHeadModel, FIT, STOP, replace(TASK, levels=(0.1, 0.9)), **FAST_PARAMS)
    is_below = TEST.target[..., None] < model.predict(TEST.inputs).quantiles
    is_volatile = TEST.inputs.features[:, 0] > -6
    for rows in (is_volatile, ~is_volatile):
        assert is_below[rows].mean(axis=(0, 1)) == pytest.approx([0.1, 0.9], abs=0.03)


def test_conformal_rescaling_ignores_outcomes_not_yet_known(adaptive_head):
    changed = TEST.target.copy()
    changed[500:] = 1
    before, after = (adaptive_head.predict(add_history(target)).quantiles for target in (TEST.target, changed))
    differs = (before != after).any(axis=-1)
    assert not differs[:501, 0].any()
    assert not differs[:504, 1].any()
    assert differs[520:].all()


def test_the_final_epochs_learn_from_the_stop_rows():
    scaled_stop = replace(
        make_heteroskedastic_examples(4000, 3), target=1.4 * make_heteroskedastic_examples(4000, 3).target
    )
    widths = [
        np.ptp(
            fit_example_model(AdaptiveHead, FIT, scaled_stop, **FAST_PARAMS, final_epochs=epochs)
            .predict(TEST.inputs)
            .quantiles,
            axis=-1,
        )
        for epochs in (0, 2)
    ]
    assert 1.08 < np.median(widths[1] / widths[0]) < 1.4


def test_a_network_trains_inside_a_slurm_job_with_several_tasks(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_JOB_NAME", "study")
    model = fit_example_model(
        QuantileHeadModel, make_heteroskedastic_examples(500, 0), make_heteroskedastic_examples(200, 1), epochs=1
    )
    assert [entry["step"] for entry in model.training_log] == [0, 1]
