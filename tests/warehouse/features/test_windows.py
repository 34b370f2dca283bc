import numpy as np
import pytest

from helpers.builders import make_bar_series, make_bars
from purgeline.warehouse.features.windows import (
    WINDOW_POINTS,
    build_scale_windows,
    compute_window_statistics,
    get_window_lookback,
)


def build_window(closes, bar_index, scale, variates=()):
    bar_series = make_bar_series(make_bars(closes), before=get_window_lookback(scale))
    windows, window_indices = build_scale_windows(
        bar_series, np.array([get_window_lookback(scale) + bar_index]), scale, variates
    )
    return windows[window_indices[0]]


def test_hourly_bucket_enters_window_only_when_complete():
    closes = [4, 4, 4, 4, 5, 5, 5, 5, 1, 2, 3, 9]
    assert build_window(closes, 10, 4)[0, -1] == pytest.approx(1e4 * np.log(5 / 4))
    assert build_window(closes, 11, 4)[0, -2:] == pytest.approx(1e4 * np.log([5 / 4, 9 / 5]))


@pytest.mark.parametrize("scale", [1, 4, 16])
def test_window_and_statistics_are_independent_of_future_bars(scale):
    history = [1, 2, 3] * 12
    original, perturbed = (build_window([*history, future], 35, scale, ["volatility"]) for future in (4, 400))
    np.testing.assert_array_equal(original, perturbed)
    present_values = original[0][~np.isnan(original[0])]
    np.testing.assert_allclose(
        np.ravel(compute_window_statistics(perturbed[:1])), [present_values.mean(), present_values.std()], rtol=1e-5
    )


def test_missing_bar_gives_nan_points_in_window():
    window = build_window([1, 2, None, 8, 16], 4, 1)
    assert window.shape == (1, WINDOW_POINTS)
    np.testing.assert_allclose(window[0, -4:], 1e4 * np.log([2, np.nan, np.nan, 2]), rtol=1e-6)


def test_volatility_variate_equals_rms_of_last_16_returns():
    returns = np.random.default_rng(0).normal(0, 0.01, 64)
    window = build_window(list(np.exp(returns.cumsum())), 63, 4, ["volatility"])
    expected = [1e4 * np.sqrt(np.mean(returns[end - 16 : end] ** 2)) for end in (60, 64)]
    assert window[1, -2:] == pytest.approx(expected, rel=1e-5)
