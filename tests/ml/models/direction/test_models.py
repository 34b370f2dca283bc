from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from pydantic import ValidationError
from scipy import stats
from sklearn.linear_model import LogisticRegression

from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples, Inputs, Task
from purgeline.ml.models.direction.registry import DIRECTION_MODELS
from purgeline.ml.models.scaling import apply_scaler, fit_scaler

LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
NEURAL_PARAMS = {"epochs": 4, "width": 16, "direction": "sign", "learning_rate": 0.01}
PARAMS_BY_MODEL = {
    "logistic": {},
    "lightgbm-direction": {"n_estimators": 40},
    "mlp-cqr": NEURAL_PARAMS,
    "ft-transformer-cqr": NEURAL_PARAMS,
}


def make_examples(row_count, seed, drift=0.0, noise=1.0):
    """Return examples in which `trend` sets the direction and `width` the scale. Returns under 0.2 have no sign."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, 3)).astype(np.float32)
    shocks = features[:, :1] * [0.5, -0.5] + drift + noise * rng.normal(size=(row_count, 2))
    returns = np.exp(0.5 * features[:, 1:2]) * shocks
    features[::7, 2] = np.nan
    inputs = Inputs(("A",), np.zeros(row_count, np.int64), np.arange(row_count), ("trend", "width", "noise"), features)
    return Examples(inputs, returns, {"sign": np.where(np.abs(returns) > 0.2, np.sign(returns), np.nan)})


def use_sign_target(rows):
    return replace(rows, target=rows.labels["sign"])


def create_model(name, **params):
    model_type = DIRECTION_MODELS[name]
    return model_type(model_type.params_type(**params), Task("return", "return", (1, 2), LEVELS, device="cpu"))


def fit_model(name, fit, stop, **params):
    model = create_model(name, **params)
    model.fit(fit, stop)
    return model


@pytest.fixture(scope="module", params=PARAMS_BY_MODEL)
def trained_model(request):
    return request.param, fit_model(
        request.param, make_examples(4000, 0), make_examples(2000, 1), **PARAMS_BY_MODEL[request.param]
    )


def test_trained_model_accuracy_is_close_to_bayes_optimal(trained_model):
    rows = make_examples(5000, 2)
    up = rows.target > 0
    optimal_p_up = stats.norm.cdf(rows.inputs.features[:, :1] * [0.5, -0.5])
    accuracy = ((trained_model[1].predict(rows.inputs).p_up > 0.5) == up).mean(axis=0)
    assert accuracy == pytest.approx(((optimal_p_up > 0.5) == up).mean(axis=0), abs=0.02)


def test_loaded_model_predicts_identically_without_later_rows(trained_model, tmp_path):
    (name, model) = trained_model
    inputs = make_examples(700, 2).inputs
    model.save(tmp_path)
    loaded = create_model(name, **PARAMS_BY_MODEL[name])
    loaded.load(tmp_path)
    np.testing.assert_equal(vars(loaded.predict(inputs[:33])), vars(model.predict(inputs)[:33]))


def test_majority_counts_only_rows_that_have_a_sign():
    fit = use_sign_target(make_examples(300, 0, drift=0.5))
    stop = use_sign_target(make_examples(100, 1))
    targets = np.concatenate([fit.target, stop.target])
    expected = (targets > 0).sum(axis=0) / np.isfinite(targets).sum(axis=0)
    assert fit_model("majority", fit, stop).predict(stop.inputs[:1]).p_up[0] == pytest.approx(expected)


def test_reversal_opposes_trailing_return_even_with_low_training_hit_rate():
    returns = np.array([[1], [1], [-1], [-1], [0], [np.nan]], np.float32)
    inputs = Inputs(("A",), np.zeros(6, np.int64), np.arange(6), ("return_30m",), returns)
    rows = Examples(inputs, np.array([[-1, 1], [-1, 1], [1, -1], [-1, -1], [-1, 1], [-1, 1]], float))
    p_up = fit_model("reversal", rows, rows).predict(inputs).p_up
    assert p_up[:, 0] == pytest.approx([0.25, 0.25, 0.75, 0.75, 1 / 6, 1 / 6])
    assert list(p_up[:4, 1] > 0.5) == [False, False, True, True]


def test_reversal_rejects_multiple_features():
    with pytest.raises(ModelError, match="one feature"):
        fit_model("reversal", make_examples(50, 0), make_examples(50, 1), feature="microstructure")


def test_logistic_matches_sklearn_on_scaled_features():
    rows = use_sign_target(make_examples(2000, 0, drift=0.3))
    features = apply_scaler(rows.inputs.features, fit_scaler(rows.inputs.features))
    is_observed = np.isfinite(rows.target[:, 1])
    reference = LogisticRegression(C=1 / 100, tol=1e-8).fit(features[is_observed], rows.target[is_observed, 1])
    actual = fit_model("logistic", rows[:1500], rows[1500:]).predict(rows.inputs).p_up[:, 1]
    assert actual == pytest.approx(reference.predict_proba(features)[:, 1], abs=1e-3)


def test_lightgbm_matches_published_class_weighted_classifier_and_saves_as_text(tmp_path):
    fit = use_sign_target(make_examples(3000, 0, drift=0.4))
    stop = use_sign_target(make_examples(1000, 1))
    model = fit_model("lightgbm-direction", fit, stop)
    (x, y), (stop_x, stop_y) = (
        (part.inputs.features[is_observed], part.target[is_observed, 0] > 0)
        for part in (fit, stop)
        for is_observed in [np.isfinite(part.target[:, 0])]
    )
    published = {"learning_rate": 0.03, "num_leaves": 31, "max_depth": 6, "min_child_samples": 200, "subsample": 0.85}
    published |= {"colsample_bytree": 0.85, "reg_alpha": 0.5, "reg_lambda": 1.0, "early_stopping_rounds": 100}
    published |= {"objective": "binary", "subsample_freq": 1, "seed": 0, "scale_pos_weight": (~y).sum() / y.sum()}
    reference = lightgbm.train(
        published | {"verbosity": -1}, lightgbm.Dataset(x, y), 2000, [lightgbm.Dataset(stop_x, stop_y)]
    )
    model.save(tmp_path)
    saved = lightgbm.Booster(model_file=tmp_path / "h1.txt")
    assert saved.predict(stop_x) == pytest.approx(reference.predict(stop_x))
    assert saved.feature_name() == ["trend", "width", "noise"]
    assert max(model.importances, key=model.importances.get) == "trend"


@pytest.mark.parametrize("name", ["majority", "logistic", "lightgbm-direction"])
def test_single_class_labels_are_rejected(name):
    rows = make_examples(200, 0)
    with pytest.raises(ModelError, match="both classes"):
        fit_model(name, replace(rows, target=np.abs(rows.target)), replace(rows, target=np.abs(rows.target)))


def test_conformal_intervals_reach_nominal_coverage_when_fit_rows_have_lower_variance():
    model = fit_model("mlp-cqr", make_examples(2000, 0, noise=0.5), make_examples(6000, 1), **NEURAL_PARAMS)
    rows = make_examples(10_000, 2)
    forecast = model.predict(rows.inputs)
    low = forecast.quantiles[..., :2]
    high = forecast.quantiles[..., :2:-1]
    covered = (low <= rows.target[..., None]) & (rows.target[..., None] <= high)
    assert covered.mean(axis=(0, 1)) == pytest.approx([0.8, 0.5], abs=0.02)
    assert np.array_equal(forecast.quantiles[..., 2] > 0, forecast.p_up > 0.5)


def test_calibration_rows_change_margins_but_not_weights():
    fit = make_examples(1000, 0)
    stop = make_examples(400, 1)
    scaled_stop = replace(stop, target=np.where(np.arange(400)[:, None] > 200, 5 * stop.target, stop.target))
    original, perturbed = (fit_model("mlp-cqr", fit, rows, epochs=2) for rows in (stop, scaled_stop))
    assert [name for name in original.state if not np.array_equal(original.state[name], perturbed.state[name])] == [
        "margins"
    ]
    assert original.training_log == perturbed.training_log


def test_most_rows_limits_training_sample_size():
    fit = replace(
        rows := make_examples(1000, 0), target=np.where(np.arange(1000)[:, None] == 0, 1e6, 0 * rows.target + 1)
    )
    full_scale, sampled_scale = (
        fit_model("mlp-cqr", fit, rows, epochs=1, most_rows=max_rows).state["unit"][0] for max_rows in (None, 200)
    )
    assert full_scale * np.log(4) == pytest.approx(1 + (1e6 - 1) / 1000)
    assert round(sampled_scale * np.log(4)) in (1, round(1 + (1e6 - 1) / 200))


def test_width_not_divisible_by_heads_is_rejected():
    with pytest.raises(ValidationError, match="multiple of `heads`"):
        create_model("ft-transformer-cqr", width=10, heads=4)
