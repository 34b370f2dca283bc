import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy import stats

from purgeline.ml.distributions.steps import STEP_LEVELS
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Forecast
from purgeline.ml.models.mrpt.registry import MRPT_MODELS
from purgeline.ml.models.paths.inputs import get_origin_scale
from purgeline.ml.models.sequences import BRANCHES, Branch
from purgeline.ml.training.checkpoints import CheckpointStore
from purgeline.ml.training.learner import Learner
from purgeline.warehouse.features.sequences import SEQUENCE_COLUMNS
from references.examples import fit_example_model
from references.hourly import DAY, TASK, compute_mean_nll, simulate_hourly_examples

SMALL_PARAMS = {"width": 32, "layers": 1, "heads": 2, "hidden": 64}
VARIANTS = [
    ("mrpt", SMALL_PARAMS),
    ("mrpt", SMALL_PARAMS | {"fusion": "cross", "regime": "codebook", "head": "quantile", "identity": True}),
    ("mrpt", SMALL_PARAMS | {"fusion": "cross", "regime": "none", "head": "gaussian", "minute_only": True}),
    ("path-mlp", {"summaries": False}),
    ("tcn", {}),
    ("itransformer", {}),
]
FIT = simulate_hourly_examples(1500, 0)
STOP = simulate_hourly_examples(150, 1)
TEST = simulate_hourly_examples(300, 2)
TRUE_STEPS = TEST.inputs.parents["truth"].steps


def create_untrained_model(model_name, examples=STOP, perturb_weights=False, **params):
    model = MRPT_MODELS[model_name](MRPT_MODELS[model_name].params_type(**params), TASK)
    model.state = model.fit_preprocessing(examples)
    torch.manual_seed(0)
    network = model.initialize_network(examples)
    if perturb_weights:
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    model.store_weights(network)
    return model


def transform_sequences(inputs, transform):
    return replace(
        inputs, sequences={name: replace(branch, values=transform(branch)) for name, branch in inputs.sequences.items()}
    )


def compute_excess_loss(model):
    """Return the model's excess negative log likelihood over the true model, as a fraction of an untrained one's."""
    initial = create_untrained_model("path-mlp").predict(TEST.inputs).steps
    initial, actual, true = (
        compute_mean_nll(steps, TEST.target) for steps in (initial, model.predict(TEST.inputs).steps, TRUE_STEPS)
    )
    return (actual - true) / (initial - true)


@pytest.fixture(scope="module")
def trained_mrpt():
    return fit_example_model(MRPT_MODELS["mrpt"], FIT, STOP, TASK, **SMALL_PARAMS, epochs=3, learning_rate=0.005)


def test_mrpt_approaches_the_likelihood_of_the_true_model(trained_mrpt):
    assert 0 < compute_excess_loss(trained_mrpt) < 0.1
    assert np.median(trained_mrpt.predict(TEST.inputs).steps.df) == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize("model_name", ["path-mlp", "tcn", "itransformer"])
def test_baseline_network_improves_on_base_but_less_than_mrpt(model_name, trained_mrpt):
    baseline = fit_example_model(
        MRPT_MODELS[model_name], FIT, STOP, TASK, epochs=2, learning_rate=0.005, width=16, summaries=False
    )
    assert compute_excess_loss(trained_mrpt) < compute_excess_loss(baseline) < 0.5


def test_model_card_reports_parameter_count_and_loaded_model_predicts_identically(trained_mrpt, tmp_path):
    trained_mrpt.save(tmp_path)
    card = (tmp_path / "model-card.md").read_text()
    loaded = MRPT_MODELS["mrpt"](trained_mrpt.params, TASK)
    loaded.load(tmp_path)
    trainable_prefixes = ("network.body.", "network.head.")
    parameter_count = sum(weight.size for name, weight in loaded.state.items() if name.startswith(trainable_prefixes))
    assert f"| **all** | {parameter_count:,} |" in card
    assert re.search(r"\| fit \| 1,500 \| 1 \| 1970-01-01T08:00 \|", card)
    np.testing.assert_equal(
        vars(loaded.predict(TEST.inputs[:9]).steps), vars(trained_mrpt.predict(TEST.inputs[:9]).steps)
    )


@pytest.mark.parametrize("model_name", ["mrpt", "path-mlp", "tcn", "itransformer"])
def test_untrained_model_equals_parent(model_name):
    steps = create_untrained_model(model_name, parent="truth").predict(TEST.inputs[:20]).steps
    expected = TRUE_STEPS[:20]
    for name in ("mu", "scale", "df"):
        np.testing.assert_allclose(getattr(steps, name), getattr(expected, name), rtol=1e-6)


def test_untrained_gaussian_and_quantile_heads_match_parent():
    normal, quantile_steps = (
        create_untrained_model("tcn", parent="truth", head=head).predict(TEST.inputs[:5]).steps
        for head in ("gaussian", "quantile")
    )
    distribution = stats.t(4, scale=TRUE_STEPS.scale[:5, :, None])
    assert np.isinf(normal.df).all()
    np.testing.assert_allclose(normal.scale, distribution.std()[..., 0], rtol=1e-6)
    np.testing.assert_allclose(quantile_steps.knots, distribution.ppf(STEP_LEVELS), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("head", ["student-t", "gaussian", "quantile"])
def test_training_loss_matches_forecast_loss_on_observed_steps(head):
    model = create_untrained_model("tcn", perturb_weights=True, parent="truth", head=head)
    examples = TEST[np.arange(30)]
    examples.target[::2, 20:] = np.nan
    rows = model.build_batch_source(
        examples.inputs, model.build_input_arrays(examples.inputs) | model.build_targets(examples), "cpu"
    )
    steps = model.predict(examples.inputs).steps
    unit = get_origin_scale(examples.inputs, DAY)[:, None]
    if head == "quantile":
        assert (np.diff(steps.knots) > 0).all()
        error = (examples.target[..., None] - steps.knots) / unit[..., None]
        expected = np.maximum(error * STEP_LEVELS, error * (np.array(STEP_LEVELS) - 1))
    else:
        expected = -stats.t.logpdf(examples.target, steps.df, steps.mu, steps.scale) - np.log(unit)
    assert model.load_trained_network().compute_loss(rows[torch.arange(30)]).item() == pytest.approx(
        np.nanmean(expected), rel=1e-5
    )


@pytest.mark.parametrize(("model_name", "params"), VARIANTS)
def test_masked_inputs_change_no_output(model_name, params):
    def predict_with_fill(fill_value):
        def transform(branch):
            values = branch.values.copy()
            values[np.arange(len(values)) % 23 < 11] = fill_value
            values[branch.end[3] - branch.length : branch.end[3]] = fill_value
            return values

        return vars(model.predict(transform_sequences(TEST.inputs[:20], transform)).steps)

    model = create_untrained_model(model_name, perturb_weights=True, **params)
    expected = predict_with_fill(np.nan)
    assert np.isfinite(expected["scale"]).all()
    assert not np.array_equal(expected["scale"], model.predict(TEST.inputs[:20]).steps.scale)
    np.testing.assert_equal(predict_with_fill([3e38, -np.inf, 7, 1, 2, 3, 0.6, 0.8]), expected)


@pytest.mark.parametrize(("model_name", "params"), VARIANTS)
def test_single_row_without_later_bars_predicts_identically_to_batch(model_name, params):
    model = create_untrained_model(model_name, perturb_weights=True, **params)
    batch_steps = model.predict(TEST.inputs[:100]).steps
    for row in (0, 41, 99):
        single_row = transform_sequences(TEST.inputs[row : row + 1], lambda branch: branch.values[: branch.end[0]])
        np.testing.assert_equal(vars(model.predict(single_row).steps), vars(batch_steps[row : row + 1]))
    assert model.predict(TEST.inputs[:0]).steps.scale.shape == (0, 60)


def test_forecast_scale_is_proportional_to_input_scale():
    inputs = TEST.inputs[:10]
    scaled_inputs = transform_sequences(inputs, lambda branch: branch.values * np.float32([8, 8, 1, 1, 8, 1, 1, 1]))
    model = create_untrained_model("mrpt", perturb_weights=True, **SMALL_PARAMS)
    # The log scale is itself an input statistic. An infinite spread in the scaler sets it to zero.
    model.state["scaler"][1, 0] = np.inf
    scaled_inputs = replace(scaled_inputs, features=inputs.features + np.log(8) * (np.arange(11) == 0))
    np.testing.assert_allclose(
        model.predict(scaled_inputs).steps.scale, 8 * model.predict(inputs).steps.scale, rtol=1e-4
    )


def test_symbol_embedding_separates_training_symbols_and_averages_for_unseen_ones():
    def make_two_symbol_examples(examples):
        symbol = np.random.default_rng(0).integers(2, size=len(examples))
        inputs = replace(examples.inputs, symbols=("calm", "wild"), symbol=symbol)
        return replace(examples, inputs=inputs, target=examples.target * np.where(symbol, 1.4, 0.7)[:, None])

    def compute_scale_ratio(*symbols):
        inputs = replace(TEST.inputs[:30], symbols=symbols)
        return np.median(model.predict(inputs).steps.scale / TRUE_STEPS.scale[:30])

    params = SMALL_PARAMS | {
        "parent": "truth",
        "identity": True,
        "summaries": False,
        "epochs": 3,
        "learning_rate": 0.01,
    }
    model = fit_example_model(
        MRPT_MODELS["mrpt"], make_two_symbol_examples(FIT[:400]), make_two_symbol_examples(STOP[:40]), TASK, **params
    )
    assert (compute_scale_ratio("calm"), compute_scale_ratio("wild", "calm")) == pytest.approx((0.7, 1.4), rel=0.1)
    assert compute_scale_ratio("new") == compute_scale_ratio("another") == pytest.approx(1, abs=0.15)


def test_resumed_training_gives_same_weights_as_uninterrupted(tmp_path, monkeypatch):
    def fit_with_checkpoints(checkpoint_directory):
        params = SMALL_PARAMS | {"width": 64, "identity": True, "dropout": 0.1, "epochs": 2, "batch_size": 24}
        model = MRPT_MODELS["mrpt"](MRPT_MODELS["mrpt"].params_type(**params, parent="truth"), TASK)
        model.checkpoint_directory = checkpoint_directory
        model.fit(examples, examples[:16])
        return model

    def fail_at_fifth_update(self, step, *rest):
        update_steps.append(step)
        if update_steps == [0, 1, 2, 3, 4]:
            raise MemoryError
        update(self, step, *rest)

    examples = replace(FIT[:72], target=2 * FIT.target[:72])
    update = Learner.update_weights
    update_steps = []
    uninterrupted = fit_with_checkpoints(None)
    monkeypatch.setattr(Learner, "update_weights", fail_at_fifth_update)
    monkeypatch.setattr(CheckpointStore, "is_due", lambda self, name: True)
    with pytest.raises(MemoryError):
        fit_with_checkpoints(tmp_path)
    np.testing.assert_equal(fit_with_checkpoints(tmp_path).state, uninterrupted.state)
    assert update_steps == [0, 1, 2, 3, 4, 4, 5]
    assert uninterrupted.state["network.head.linear.weight"].any()


def test_each_compiled_fit_produces_one_graph(monkeypatch):
    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True))
    monkeypatch.setattr("purgeline.ml.models.mrpt.stepwise.can_compile", lambda device: True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for model_name, params in (
            ("mrpt", SMALL_PARAMS | {"precision": "float32"}),
            ("path-mlp", {"summaries": False}),
        ):
            fit_example_model(MRPT_MODELS[model_name], FIT[:32], STOP[:8], TASK, **params, compile=True, epochs=2)
    assert len(graphs) == 2


def count_parameters(**params):
    sequences = {
        name: Branch(tuple(SEQUENCE_COLUMNS), np.zeros((length, 15)), np.array([length]), length, bucket)
        for name, (bucket, length) in BRANCHES.items()
    }
    with torch.device("meta"):
        model = MRPT_MODELS["mrpt"](MRPT_MODELS["mrpt"].params_type(**params), TASK)
        model.state = model.fit_preprocessing(replace(STOP[:1], inputs=replace(STOP.inputs[:1], sequences=sequences)))
        return sum(weight.numel() for weight in model.build_network().parameters())


def test_preset_parameter_counts_are_within_documented_ranges():
    assert (
        1e5
        < count_parameters(preset="tiny")
        < 5e5
        < count_parameters(preset="small")
        < count_parameters(preset="spec")
        < 15e6
    )
    assert 15e6 < count_parameters(preset="base") < 30e6


@pytest.mark.parametrize("fusion", ["shared", "cross"])
def test_one_branch_has_as_many_parameters_as_three(fusion):
    assert count_parameters(fusion=fusion, minute_only=True) == pytest.approx(
        count_parameters(fusion=fusion), rel=0.002
    )


def test_invalid_width_and_non_path_parent_raise_errors_with_remedy():
    with pytest.raises(ValidationError, match="multiple of `heads`"):
        create_untrained_model("mrpt", width=30)
    point_parent_inputs = replace(STOP.inputs, parents={"ridge": Forecast(point=STOP.target)})
    with pytest.raises(ModelError, match="Name a path model"):
        create_untrained_model("mrpt", replace(STOP, inputs=point_parent_inputs), parent="ridge")
