import shutil
from dataclasses import replace
from datetime import date
from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter

from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.distributions import marginals
from purgeline.ml.distributions.steps import Steps
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Task
from purgeline.ml.models.paths.inputs import build_step_calendar, get_origin_scale
from purgeline.ml.models.paths.registry import PATH_MODELS
from purgeline.ml.models.paths.seasonality import compute_season_indices, estimate_seasonal_profile
from purgeline.ml.models.sequences import Branch
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.features.feature import compute_feature_values
from purgeline.warehouse.features.paths.sets import build_origin_features
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import MINUTE

CALENDAR = ContinuousCalendar(5 * MINUTE)
DAY = 288
STEPS = 20
BARS = 70_000
WARM_UP = 7810
TASK = Task("step_return", "step_return", tuple(range(1, STEPS + 1)), (0.5,), DAY, device="cpu")
TRAINABLE_MODELS = [name for name in PATH_MODELS if name != "path-zero-shot"]


def build_splits(returns):
    """Return the fit, stop and validation examples of a series of `returns`."""
    close = 100 * np.exp(np.cumsum(returns))
    origin_slots = np.arange(WARM_UP, len(returns) - STEPS, 16)
    open_price = close * np.exp(-returns)
    prices = {
        "open": open_price,
        "high": np.maximum(open_price, close),
        "low": np.minimum(open_price, close),
        "close": close,
    }
    series = BarSeries("A", CALENDAR, range(len(close)), range(WARM_UP, len(close)), prices | {"volume": 1 + 0 * close})
    features = compute_feature_values(RollingWindows(series, origin_slots), build_origin_features(CALENDAR))
    sequences = {
        name: Branch(
            ("return",),
            returns.reshape(-1, size).sum(axis=1)[:, None].astype("f4"),
            (origin_slots + 1) // size,
            390,
            size,
        )
        for name, size in (("fine", 1), ("medium", 5))
    }
    keys = (("A",), 0 * origin_slots, series.get_close_times(origin_slots))
    values = np.column_stack(list(features.values()))
    target = returns[origin_slots[:, None] + np.arange(1, STEPS + 1)]
    target[::3, 12:] = np.nan
    examples = Examples(Inputs(*keys, tuple(features), values, sequences=sequences), target)
    return [
        examples[rows]
        for rows in np.split(np.arange(len(origin_slots)), [len(origin_slots) * 6 // 10, len(origin_slots) * 8 // 10])
    ]


@cache
def simulate_splits(unit=1e-3):
    """Return examples of Student-t(6) returns with intraday seasonality and stochastic volatility."""
    rng = np.random.default_rng(0)
    log_volatility = lfilter([0.05], [1, -0.995], rng.normal(size=BARS))
    seasonality = 0.4 * np.cos(6 * np.pi * np.arange(BARS) / DAY)
    return build_splits(unit * np.exp(log_volatility + seasonality) * rng.standard_t(6, BARS))


def fit_model(name, splits, **params):
    model_type = PATH_MODELS[name]
    model = model_type(model_type.params_type(**params), TASK)
    model.fit(*splits[:2])
    return model


@cache
def get_fitted_model(name, **params):
    return fit_model(name, simulate_splits(), **params)


def compute_mean_crps(model, split=None):
    split = split or simulate_splits()[2]
    return np.nanmean(marginals.compute_marginal_crps(model.predict(split.inputs).steps, split.target))


def make_calendar_inputs(since_open, to_close, weekday=4, log_scale=0.0):
    names = "bars_since_open", "bars_to_close", "session_weekday", "log_scale"
    return Inputs(
        ("A",), np.zeros(1, int), np.zeros(1, int), names, np.array([[since_open, to_close, weekday, log_scale]])
    )


def test_step_calendar_handles_half_day_close_and_midnight():
    half_day = build_step_calendar(make_calendar_inputs(208, 2), 3, 390)
    assert (half_day.since_open.tolist(), half_day.to_close.tolist()) == ([[208, 209, 0]], [[1, 0, 389]])
    assert compute_season_indices(half_day, 390).tolist() == [[388, 389, 0]]
    assert build_step_calendar(make_calendar_inputs(1439, 1, weekday=6), 2, 1440).weekday.tolist() == [[6, 0]]


@pytest.mark.parametrize(("log_scale", "expected"), [(np.log(3e-4), 3e-4), (np.nan, 1e-3), (-np.inf, 5e-7)])
def test_origin_scale_is_positive_for_any_log_scale(log_scale, expected):
    assert get_origin_scale(make_calendar_inputs(1, 1, log_scale=log_scale), 400) == pytest.approx(expected)


def test_seasonal_profile_preserves_recurring_spike_and_smooths_noise():
    rng = np.random.default_rng(0)
    bars = np.arange(390)
    days = np.arange(40)[:, None]
    noise = rng.normal(size=(40, 390))
    assert estimate_seasonal_profile(noise, bars, days, 390).std() < noise.mean(axis=0).std() / 2.5
    assert estimate_seasonal_profile(noise / 10 + (bars == 30), bars, days, 390)[29:32] == pytest.approx(
        [0, 1, 0], abs=0.15
    )


def test_random_walk_recovers_constant_distribution():
    splits = build_splits(2e-4 * np.random.default_rng(1).standard_t(5, 40_000))
    steps = fit_model("random-walk", splits).predict(splits[2].inputs).steps
    assert steps.scale.mean() == pytest.approx(2e-4, rel=0.04)
    assert steps.df == pytest.approx(5, abs=0.6)


@pytest.mark.parametrize("name", TRAINABLE_MODELS[1:])
def test_every_baseline_beats_the_random_walk_and_is_calibrated(name):
    validation = simulate_splits()[2]
    pits = marginals.compute_marginal_cdf(get_fitted_model(name).predict(validation.inputs).steps, validation.target)[
        ~np.isnan(validation.target)
    ]
    assert compute_mean_crps(get_fitted_model(name)) < compute_mean_crps(get_fitted_model("random-walk"))
    assert (np.abs(pits - 0.5) < 0.4).mean() == pytest.approx(0.8, abs=0.025)


def test_seasonality_with_volatility_terms_outperforms_either_alone():
    assert compute_mean_crps(get_fitted_model("seasonal-har")) < min(
        compute_mean_crps(get_fitted_model("har")), compute_mean_crps(get_fitted_model("seasonal"))
    )
    assert compute_mean_crps(get_fitted_model("garch", seasonal=True)) < compute_mean_crps(get_fitted_model("garch"))


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_loaded_model_predicts_single_row_identically_to_batch(name, tmp_path):
    model = get_fitted_model(name)
    inputs = simulate_splits()[2].inputs
    model.save(tmp_path)
    loaded = type(model)(model.params, TASK)
    loaded.load(tmp_path)
    for rows in (slice(77, 78), slice(0, 0)):
        np.testing.assert_equal(vars(loaded.predict(inputs[rows]).steps), vars(model.predict(inputs).steps[rows]))


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_row_without_history_gets_finite_forecast(name):
    inputs = simulate_splits()[2].inputs[:2]
    missing_sequences = {
        key: replace(branch, values=np.nan * branch.values) for key, branch in inputs.sequences.items()
    }
    features = np.where(np.arange(19) < 16, np.nan, inputs.features)
    steps = get_fitted_model(name).predict(replace(inputs, features=features, sequences=missing_sequences)).steps
    assert np.isfinite(steps.mu + np.log(steps.scale) + steps.df).all()


@pytest.mark.parametrize("name", ["garch", "egarch"])
def test_garch_is_scale_invariant(name):
    rescaled_model = fit_model(name, simulate_splits(1e-5))
    assert rescaled_model.state["process"] == pytest.approx(get_fitted_model(name).state["process"], abs=1e-3)
    assert compute_mean_crps(rescaled_model, simulate_splits(1e-5)[2]) == pytest.approx(
        compute_mean_crps(get_fitted_model(name)) / 100, rel=1e-3
    )


@pytest.mark.parametrize(("name", "horizon"), [("garch", 4), ("egarch", 1)])
def test_garch_recursions_match_arch_forecasts(name, horizon):
    from arch import arch_model

    model = get_fitted_model(name)
    inputs = simulate_splits()[2].inputs
    inputs = inputs[np.flatnonzero(inputs.feature("bars_since_open") % 5 == 0)[:1]]
    window = inputs.sequences["medium"].windows("return")[0].astype(float)
    unit = np.sqrt(np.mean(window**2))
    reference = arch_model(window / unit, mean="Zero", **model.arch_options).fix(model.state["process"])
    expected = unit * np.sqrt(reference.forecast(horizon=horizon).variance.to_numpy()[-1] / 5)
    actual = np.exp(model.compute_terms(inputs, STEPS)[0][0]) * get_origin_scale(inputs, DAY)
    assert actual[: 5 * horizon] == pytest.approx(expected.repeat(5), rel=1e-4)


def test_illiquid_market_is_fitted_and_garch_rejects_constant_prices():
    rng = np.random.default_rng(2)
    illiquid_splits = build_splits(1e-3 * rng.normal(size=15_000) * (rng.random(15_000) < 0.1))
    for name in ("seasonal-har", "garch", "path-ridge"):
        assert compute_mean_crps(fit_model(name, illiquid_splits), illiquid_splits[2]) < 1.1 * np.nanmean(
            np.abs(illiquid_splits[2].target)
        )
    with pytest.raises(ModelError, match="have 0"):
        fit_model("garch", build_splits(np.zeros(9000)))


@pytest.mark.parametrize("name", ["path-ridge", "path-elastic-net", "path-lightgbm"])
def test_correction_recovers_drift_and_scale_missing_from_parent(name):
    rng = np.random.default_rng(3)

    def inject_signal(split):
        features = rng.normal(size=(len(split), 2))
        ones = np.ones(split.target.shape)
        drift = 0.3 * features[:, :1] * ones
        size = np.exp(0.3 * features[:, 1:]) * ones
        parents = {"plain": Forecast(steps=Steps(0 * ones, ones, 5 * ones))}
        inputs = replace(split.inputs, names=("drift", "size"), features=features, parents=parents)
        return Examples(inputs, drift + size * rng.standard_t(8, ones.shape), {"drift": drift, "size": size})

    splits = list(map(inject_signal, simulate_splits()))
    model = fit_model(name, splits, parent="plain")
    steps = model.predict(splits[2].inputs).steps
    assert np.abs(steps.mu - splits[2].labels["drift"]).mean() < 0.08
    assert np.abs(np.log(steps.scale / splits[2].labels["size"])).mean() < 0.08
    assert model.importances["size"] > 5 * model.importances["drift"]
    with pytest.raises(ModelError, match="forecasts no path"):
        model.predict(replace(splits[2].inputs, parents={"plain": Forecast()}))


def test_zero_shot_matches_backbone_forecast_and_rejects_changed_weights(tiny_bolt, tmp_path):
    shutil.copytree(tiny_bolt, tmp_path / "bolt")
    model = fit_model("path-zero-shot", simulate_splits(), backbone=str(tmp_path / "bolt"))
    inputs = simulate_splits()[2].inputs[:3]
    steps = model.predict(inputs).steps
    scale = get_origin_scale(inputs, DAY)[:, None]
    expected = model._backbone.forecast_windows(
        (inputs.sequences["fine"].windows("return", 384) / scale).astype("f4"), STEPS
    )
    assert marginals.compute_marginal_quantiles(steps, (0.1, 0.5, 0.9)) == pytest.approx(
        np.sort(expected) * scale[..., None], abs=1e-7
    )

    flat = {"fine": replace(inputs.sequences["fine"], values=0 * inputs.sequences["fine"].values)}
    assert model.predict(replace(inputs, sequences=flat)).steps.scale == pytest.approx(scale + 0 * steps.mu)

    model.save(tmp_path)
    loaded = type(model)(model.params, TASK)
    loaded.hub = BackboneHub(tmp_path)
    loaded.load(tmp_path)
    assert loaded.pretrained_until == date(2024, 11, 26)
    with (tmp_path / "bolt" / "config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(ModelError, match="have changed since the fit"):
        loaded.load(tmp_path)
