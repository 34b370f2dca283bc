import numpy as np
import pytest

from purgeline.ml.arrays import MICROSECONDS_PER_DAY
from purgeline.ml.models.mrpt.sampling import sample_by_recency
from references.examples import make_heteroskedastic_examples

EXAMPLES = make_heteroskedastic_examples(96 * 200, 0)


@pytest.mark.parametrize("max_rows", [None, 9000, 2000])
def test_the_weighted_sample_has_the_mean_age_that_the_half_life_implies(max_rows):
    def compute_age_days(examples):
        return (EXAMPLES.inputs.origin[-1] - examples.inputs.origin) / MICROSECONDS_PER_DAY

    sample = sample_by_recency(EXAMPLES, max_rows, 20)
    assert len(sample) == (max_rows or len(EXAMPLES))
    expected = np.average(compute_age_days(EXAMPLES), weights=0.5 ** (compute_age_days(EXAMPLES) / 20))
    assert np.mean(compute_age_days(sample) * sample.labels["weight"][:, 0]) == pytest.approx(expected, rel=0.02)


def test_unweighted_sample_is_uniform_over_time_of_day():
    sample = sample_by_recency(EXAMPLES, len(EXAMPLES) // 4, None)
    counts = np.bincount(sample.inputs.origin % MICROSECONDS_PER_DAY * 96 // MICROSECONDS_PER_DAY)
    assert counts.std() < np.sqrt(200 * 0.25 * 0.75), "The counts must vary less than those of a random sample."
    np.testing.assert_allclose(sample.labels["weight"], 1)
