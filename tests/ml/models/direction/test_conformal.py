import numpy as np
import pytest
from scipy.stats import norm

from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Examples, Inputs
from purgeline.ml.models.direction.conformal import apply_margins, fit_margins, split_for_calibration


def make_two_symbol_examples(origin_count):
    origin = np.tile(np.arange(origin_count), 2)
    inputs = Inputs(("A", "B"), np.repeat([0, 1], origin_count), origin, (), np.empty((len(origin), 0)))
    return Examples(inputs, np.ones((len(origin), 1)))


def test_calibration_split_is_chronological_with_gap_of_one_horizon():
    validation, calibration = split_for_calibration(make_two_symbol_examples(10), horizon=3)
    assert (validation.inputs.origin.tolist(), calibration.inputs.origin.tolist()) == (
        [0, 1, 2, 3] * 2,
        [6, 7, 8, 9] * 2,
    )


def test_calibration_split_rejects_too_few_origins():
    with pytest.raises(ModelError, match="too few"):
        split_for_calibration(make_two_symbol_examples(3), horizon=3)


def test_margin_covers_eight_of_nine_outcomes_and_median_is_unchanged():
    levels = (0.1, 0.5, 0.9)
    target = np.array([[1.0, -2, 3, -4, 5, -6, 7, -8, 9, np.nan]]).T
    quantiles = np.tile([-1.0, 0.25, 1.0], (10, 1, 1))
    assert apply_margins(quantiles, fit_margins(quantiles, target, levels), levels)[0, 0].tolist() == [-8, 0.25, 8]


@pytest.mark.parametrize("levels", [(0.01, 0.05, 0.5), (0.1, 0.3, 0.9), (0.95,)])
def test_every_level_is_calibrated_without_a_symmetric_partner(levels):
    calibration, target = 1.5 * np.random.default_rng(0).standard_normal((2, 20_000, 1))
    quantiles = np.tile(norm.ppf(levels), (20_000, 1, 1))
    adjusted = apply_margins(quantiles, fit_margins(quantiles, calibration, levels), levels)
    assert (target[..., None] < adjusted).mean(axis=(0, 1)) == pytest.approx(levels, abs=0.01)
