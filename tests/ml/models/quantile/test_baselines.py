from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn import linear_model
from sklearn.metrics import r2_score

from purgeline.ml.errors import ModelError
from purgeline.ml.models.quantile.boosted import BoostedQuantiles
from purgeline.ml.models.quantile.marginal import Marginal
from purgeline.ml.models.quantile.probes import MlpProbe, RidgeProbe
from purgeline.ml.models.quantile.regime_table import RegimeTable
from purgeline.ml.models.quantile.zero_shot import ZeroShot
from purgeline.ml.models.scaling import apply_scaler, fit_scaler
from references.examples import (
    LEVELS,
    TASK,
    fit_example_model,
    make_heteroskedastic_examples,
    move_signal_to_tokens,
    write_token_store,
)

FIT = make_heteroskedastic_examples(3000, 0)
STOP = make_heteroskedastic_examples(1000, 1)


def make_regime_examples(values, outcomes):
    rows = make_heteroskedastic_examples(len(values), 0, ("volatility_96",))
    inputs = replace(rows.inputs, features=np.array(values, np.float32)[:, None])
    return replace(rows, inputs=inputs, target=np.tile(np.array(outcomes, float)[:, None], 2))


def test_marginal_uses_all_observed_fit_and_stop_outcomes():
    model = fit_example_model(
        Marginal, make_regime_examples([0] * 51, [*range(50), np.nan]), make_regime_examples([0] * 51, range(50, 101))
    )
    np.testing.assert_allclose(model.predict(FIT.inputs[:1]).quantiles[0, 0], [5, 25, 50, 75, 95])


def test_regime_table_shrinks_buckets_and_uses_marginal_for_missing_regime():
    fit = make_regime_examples([1, 2, 3], [1, 2, 3])
    stop = make_regime_examples([7, 8, 9], [11, 12, 13])
    model = fit_example_model(RegimeTable, fit, stop, buckets=2, shrinkage=3)
    medians = model.predict(make_regime_examples([-50, 4.9, 5, np.nan], [0] * 4).inputs).quantiles[:, 0, 2]
    np.testing.assert_allclose(medians, [(2 + 7) / 2, (2 + 7) / 2, (12 + 7) / 2, 7])


def test_regime_table_rejects_multiple_features():
    with pytest.raises(ModelError, match="a set of 2"):
        fit_example_model(RegimeTable, FIT, STOP, feature="scale")


def test_boosted_quantiles_recover_known_scale_after_save_and_load(tmp_path):
    model = fit_example_model(BoostedQuantiles, FIT, STOP, min_child_samples=200, n_estimators=60)
    model.save(tmp_path)
    loaded = BoostedQuantiles(model.params, TASK)
    loaded.load(tmp_path)
    upper = loaded.predict(STOP.inputs).quantiles[:, 1, -1]
    np.testing.assert_array_equal(upper, model.predict(STOP.inputs).quantiles[:, 1, -1])
    assert np.median(upper / (2 * norm.ppf(0.95) * np.exp(STOP.inputs.features[:, 0]))) == pytest.approx(1, abs=0.15)


def test_zero_shot_extends_a_normal_forecast_to_other_levels_and_horizons(tmp_path):
    source_levels = np.array([0.1, 0.3, 0.5, 0.9])
    rows = FIT[:2]
    forecast = np.outer([10, 30, 50], norm.ppf(source_levels))
    tokens = write_token_store(tmp_path, np.zeros((3, 2, 2)), np.array([[0, 1, 2]] * 2), forecast, source_levels)
    tokens.statistics[1] = np.nan
    rows = replace(rows, inputs=replace(rows.inputs, tokens=tokens))
    quantiles = fit_example_model(ZeroShot, rows, rows, replace(TASK, horizons=(4, 64))).predict(rows.inputs).quantiles
    np.testing.assert_allclose(quantiles[0], np.outer([30e-4, 2 * 50e-4], norm.ppf(LEVELS)), atol=1e-8)
    np.testing.assert_allclose(quantiles[1, :, 2], np.median(rows.target, axis=0))


def test_zero_shot_rejects_backbone_without_forecast(tmp_path):
    rows = move_signal_to_tokens(STOP, tmp_path)
    with pytest.raises(ModelError, match="no forecast"):
        fit_example_model(ZeroShot, rows, rows)


def use_realized_volatility_target(rows):
    return replace(rows, target=rows.labels["log_realized_volatility"].copy())


def test_ridge_matches_sklearn_on_observed_rows_of_each_horizon():
    fit = use_realized_volatility_target(FIT)
    fit.target[fit.inputs.features[:, 1] > 0, 1] = np.nan
    point = (
        fit_example_model(RidgeProbe, fit, use_realized_volatility_target(STOP), penalties=[0.5])
        .predict(STOP.inputs)
        .point
    )
    scaler = fit_scaler(fit.inputs.features)
    for horizon, outcomes in enumerate(fit.target.T):
        is_observed = ~np.isnan(outcomes)
        reference = linear_model.Ridge(0.5 * is_observed.sum()).fit(
            apply_scaler(fit.inputs.features, scaler)[is_observed], outcomes[is_observed]
        )
        np.testing.assert_allclose(
            point[:, horizon], reference.predict(apply_scaler(STOP.inputs.features, scaler)), rtol=1e-5
        )


def test_ridge_selects_penalty_on_stop_rows():
    negated_stop = replace(STOP, target=-12 - use_realized_volatility_target(STOP).target)
    consistent_forecast, negated_forecast = (
        fit_example_model(RidgeProbe, use_realized_volatility_target(FIT), stop).predict(STOP.inputs).point
        for stop in (use_realized_volatility_target(STOP), negated_stop)
    )
    assert consistent_forecast.std(axis=0).min() > 0.55 > 0.01 > negated_forecast.std(axis=0).max()


def test_the_mlp_finds_an_interaction_that_ridge_cannot():
    def use_interaction_target(rows):
        return replace(rows, target=np.tile((rows.inputs.features[:, :1] + 6) * rows.inputs.features[:, 1:], 2))

    fit = use_interaction_target(FIT)
    stop = use_interaction_target(STOP)
    assert r2_score(stop.target, fit_example_model(RidgeProbe, fit, stop).predict(stop.inputs).point) < 0.05
    assert r2_score(stop.target, fit_example_model(MlpProbe, fit, stop, epochs=4).predict(stop.inputs).point) > 0.9


@pytest.mark.parametrize(("model_type", "params"), [(RidgeProbe, {}), (MlpProbe, {"epochs": 4})])
def test_probe_decodes_target_from_pooled_tokens(model_type, params, tmp_path):
    fit, stop = (
        move_signal_to_tokens(use_realized_volatility_target(rows), tmp_path / str(len(rows))) for rows in (FIT, STOP)
    )
    model = fit_example_model(model_type, fit, stop, features=False, tokens=True, **params)
    assert r2_score(stop.target, model.predict(stop.inputs).point) > 0.3
