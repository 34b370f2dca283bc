import numpy as np
import pytest
import scoringrules
from scipy.stats import norm
from sklearn.metrics import r2_score

from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.bootstrap import DayBootstrap, Score
from purgeline.ml.scores.quantiles import format_level_name
from purgeline.ml.scores.sample import Sample
from purgeline.ml.scores.scorers import compute_all_scores

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
ROWS = 6000
UNIT = np.array([1.0, 10.0])
rng = np.random.default_rng(0)
SCALE = rng.lognormal(0, 0.5, (ROWS, 1)) * UNIT
CENTRE = rng.normal(0, 0.5, (ROWS, 1)) * UNIT
NOISE = rng.standard_normal((ROWS, 2))


def make_gaussian_quantiles(centre, scale):
    return (centre + 0 * NOISE)[..., None] + (scale + 0 * NOISE)[..., None] * norm.ppf(LEVELS)


def compute_scores(forecast, truth):
    baselines = {"flat": Forecast(quantiles=make_gaussian_quantiles(0, np.nanstd(truth, axis=0)))}
    sample = Sample(forecast, baselines, truth, np.tile(UNIT, (ROWS, 1)), LEVELS, DayBootstrap(np.arange(ROWS) // 20))
    return {(score.metric, score.horizon): score for score in compute_all_scores(sample)}


def test_pinball_matches_scoringrules_and_pools_in_training_units():
    truth = SCALE * NOISE
    quantiles = make_gaussian_quantiles(0, SCALE)
    truth[:100, 1] = np.nan
    expected = np.nanmean(
        [scoringrules.quantile_score(truth, quantiles[..., index], level) for index, level in enumerate(LEVELS)],
        axis=(0, 1),
    )
    actual = compute_scores(Forecast(quantiles=quantiles), truth)
    assert [actual["pinball", horizon].value for horizon in (0, 1, None)] == pytest.approx(
        [*expected, np.mean(expected / UNIT)]
    )
    assert [actual["pinball", horizon].n for horizon in (0, 1, None)] == [ROWS, ROWS - 100, ROWS]
    assert actual["coverage_90", 0].value == np.mean(np.abs(NOISE[:, 0]) <= norm.ppf(0.95))


@pytest.mark.parametrize(("centre", "scale", "source"), [(0, SCALE, "scale_skill"), (CENTRE, UNIT, "centre_skill")])
def test_skill_is_attributed_to_location_or_scale(centre, scale, source):
    actual = compute_scores(Forecast(quantiles=make_gaussian_quantiles(centre, scale)), centre + scale * NOISE)
    assert actual["scale_skill", None].value + actual["centre_skill", None].value == pytest.approx(
        actual["pinball_skill", None].value
    )
    assert actual[source, None].value == pytest.approx(actual["pinball_skill", None].value, abs=0.01)
    assert actual[source, None].interval[0] > 0.05


def test_location_diagnostics_match_direct_computation():
    truth = CENTRE + UNIT * NOISE
    actual = compute_scores(Forecast(quantiles=make_gaussian_quantiles(CENTRE, UNIT), point=CENTRE + 0 * NOISE), truth)
    assert actual["centre_correlation", 1].value == pytest.approx(np.corrcoef(CENTRE[:, 1], truth[:, 1])[0, 1])
    assert actual["median_dispersion", 1].value == pytest.approx(CENTRE[:, 1].std() / 10)
    assert actual["centre_size", 0].value == pytest.approx(
        np.abs(CENTRE[:, 0]).mean() / (1.349 * truth[:, 0].std()), rel=1e-3
    )
    assert actual["r2", 1].value == pytest.approx(r2_score(truth[:, 1], CENTRE[:, 1]))


def test_intervals_have_nominal_coverage_with_intraday_correlation():
    days = np.repeat(np.arange(200), 10)
    covered_count = 0
    for _ in range(300):
        low, high = Score(
            "mean", None, DayBootstrap(days).compute_mean(rng.normal(size=200)[days] + rng.normal(size=2000)), 1
        ).interval
        covered_count += low < 0 < high
    assert 0.9 < covered_count / 300 < 0.98


def test_too_few_days_give_no_interval():
    assert Score("mean", None, DayBootstrap(np.arange(400) // 100).compute_mean(np.ones(400)), 400).interval == (
        None,
        None,
    )


def test_level_names_use_digits_after_decimal_point():
    assert [format_level_name(level) for level in (0.05, 0.5, 0.025, 0.95)] == ["q05", "q50", "q025", "q95"]
