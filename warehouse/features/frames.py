"""Evaluation of features that are defined on a data frame of bars, as plugin features are."""

from collections.abc import Callable

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, make_text_column, to_time_column
from purgeline.warehouse.features.rolling_windows import RollingWindows


def evaluate_frame_feature(
    function: Callable[[pl.DataFrame], object], lookback: int, windows: RollingWindows
) -> Floats:
    """Return the values of `function` at the origins of `windows`, or NaN where `lookback` spans an undeclared split.

    Raise `ValueError` unless `function` returns one value per row.
    """
    bar_series = windows.bar_series
    open_times = to_time_column(
        bar_series.calendar.get_open_times(np.arange(bar_series.slots.start, bar_series.slots.stop))
    )
    columns = {column: pl.Series(values, nan_to_null=True) for column, values in bar_series.columns.items()}
    bars = pl.DataFrame({"symbol": make_text_column(bar_series.symbol, len(bar_series)), "ts": open_times} | columns)
    result = function(bars)
    values = bars.select(result).to_series() if isinstance(result, pl.Expr) else pl.Series(result)  # type: ignore[arg-type]
    if len(values) != len(bar_series):
        raise ValueError(f"it returned {len(values)} values for {len(bar_series)} rows. Return one value per row.")
    return np.where(
        bar_series.has_suspected_split(windows.indices - lookback, windows.indices),
        np.nan,
        values.cast(pl.Float64).to_numpy()[windows.indices],
    )
