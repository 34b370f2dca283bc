from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from helpers.builders import make_bar_series, make_bars
from purgeline.warehouse.features.rolling_windows import RollingWindows


def get_close(bar_series):
    return bar_series["close"]


@pytest.fixture(scope="module")
def bars():
    rng = np.random.default_rng(0)
    closes = [None if 400 < index < 440 or rng.random() < 0.1 else rng.lognormal() for index in range(900)]
    return make_bars([1.0, *closes, 1.0])


def make_rolling_windows(bars, alignment, warm_up=300):
    """Return rolling windows over `bars` for a block that starts at slot 300, with `warm_up` earlier slots."""
    full_series = make_bar_series(bars)
    columns = {name: values[300 - warm_up :] for name, values in full_series.columns.items()}
    bar_series = replace(
        full_series,
        slots=full_series.slots[300 - warm_up :],
        block_slots=full_series.block_slots[300:],
        columns=columns,
    )
    return RollingWindows(bar_series, np.arange(warm_up + alignment - 1, len(bar_series), alignment), alignment)


@pytest.mark.parametrize("alignment", [1, 4, 15])
@pytest.mark.parametrize("window", [1, 2, 5, 15, 16, 60, 97])
def test_rolling_mean_and_max_match_pandas_with_missing_bars(bars, alignment, window):
    windows = make_rolling_windows(bars, alignment)
    closes = pd.Series(windows.bar_series["close"])
    np.testing.assert_allclose(
        windows.compute_mean(get_close, window), closes.rolling(window, (window + 1) // 2).mean()[windows.indices]
    )
    np.testing.assert_array_equal(
        windows.compute_max(get_close, window), closes.rolling(window, 1).max()[windows.indices]
    )


@pytest.mark.parametrize("alignment", [1, 15])
@pytest.mark.parametrize("warm_up", [60, 61, 77])
def test_rolling_mean_is_bit_identical_for_any_warm_up_length(bars, alignment, warm_up):
    for window in (5, 60):
        short_warm_up_means, long_warm_up_means = (
            make_rolling_windows(bars, alignment, length).compute_mean(get_close, window) for length in (warm_up, 300)
        )
        np.testing.assert_array_equal(short_warm_up_means, long_warm_up_means)
