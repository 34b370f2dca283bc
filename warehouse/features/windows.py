"""The input windows of a backbone at each origin: the same history at three time scales."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries

WINDOW_SCALES = (1, 4, 16)
WINDOW_POINTS = 480
_VOLATILITY_BARS = 16


def get_window_lookback(scale: int) -> int:
    """Return the lookback at `scale`, in bars: the window, the incomplete bucket and the oldest point's volatility."""
    return (WINDOW_POINTS + 1) * scale + _VOLATILITY_BARS


def _compute_volatility(bar_series: BarSeries, end_indices: Ints) -> Floats:
    """Return the root mean square return of the bars up to each of `end_indices`.

    It avoids cumulative sums, so the result is bit-identical wherever the block starts.
    """
    returns = np.concatenate([np.full(_VOLATILITY_BARS - 1, np.nan), bar_series.returns])
    recent_returns = sliding_window_view(returns, _VOLATILITY_BARS)[end_indices]
    with np.errstate(invalid="ignore"):
        return np.asarray(
            np.sqrt(np.nansum(np.square(recent_returns), axis=1) / (~np.isnan(recent_returns)).sum(axis=1))
        )


# Optional variates besides the returns. Each function returns one value per bucket end.
VARIATES: dict[str, Callable[[BarSeries, Ints], Floats]] = {"volatility": _compute_volatility}


def build_scale_windows(
    bar_series: BarSeries, indices: Ints, scale: int, variates: Sequence[str] = ()
) -> tuple[Floats, Ints]:
    """Return the distinct windows at `scale`, and the index of the window that each of `indices` reads.

    The windows have shape (windows, 1 + len(`variates`), `WINDOW_POINTS`), in basis points. A point of the first
    variate is the log return between the closes of two completed buckets of `scale` bars, or NaN if either closing bar
    is missing.
    """
    end_indices = np.flatnonzero(
        bar_series.calendar.is_bucket_end(np.arange(bar_series.slots.start, bar_series.slots.stop), scale)
    )
    series = [
        bar_series.compute_log_returns(end_indices[:-1], end_indices[1:]),
        *(VARIATES[name](bar_series, end_indices[1:]) for name in variates),
    ]
    points = (1e4 * np.column_stack(series)).astype(np.float32)
    completed_buckets, window_indices = np.unique(
        np.searchsorted(end_indices, indices, side="right") - 1, return_inverse=True
    )
    return np.ascontiguousarray(
        sliding_window_view(points, WINDOW_POINTS, axis=0)[completed_buckets - WINDOW_POINTS]
    ), window_indices


def compute_window_statistics(windows: Floats) -> tuple[Floats, Floats]:
    """Return the mean and standard deviation of each row of `windows` (windows, points), ignoring NaN.

    Both are NaN for a window with no values.
    """
    present = ~np.isnan(windows)
    count = present.sum(axis=1, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(windows, axis=1) / count
        return mean, np.sqrt(np.nansum(np.square(windows - mean[:, None]), axis=1) / count)
