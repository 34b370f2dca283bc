"""The `Feature` definition, and construction of the feature table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Floats, make_text_column, to_time_column, to_value_column
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.rolling_windows import RollingWindows


@dataclass(frozen=True)
class Feature:
    """A model input. `compute` returns one value per origin, from at most `lookback` bars ending at that origin.

    `reads` lists its dependencies besides its symbol's bars: the names of as-of tables, `market` for the cross-symbol
    columns, and `levels` if it reads price levels and not only ratios. `is_time_only` marks a function of the timestamp
    alone, and `is_return` marks the plain log return over the lookback, in bps.
    """

    name: str
    definition: str
    unit: str
    lookback: int
    compute: Callable[[RollingWindows], Floats]
    reads: tuple[str, ...] = ()
    is_time_only: bool = False
    is_return: bool = False
    # Raised when the same bars give other values. `name` is the feature's permanent id.
    behavior_version: int = 1


FeatureSet = Callable[[Calendar], list[Feature]]


def compute_feature_values(windows: RollingWindows, features: Iterable[Feature]) -> dict[str, Floats]:
    """Return each of `features` at the origins of `windows` as a float32 array, keyed by name."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return {feature.name: feature.compute(windows).astype(np.float32) for feature in features}


def build_feature_table(bar_series: BarSeries, features: Iterable[Feature], stride: int) -> pl.DataFrame:
    """Return one row per origin of `bar_series` at `stride`. An undefined value, such as a ratio to zero, is null."""
    origin_indices = bar_series.get_origin_indices(stride)
    values = compute_feature_values(
        RollingWindows(bar_series, origin_indices, _compute_alignment(bar_series, stride)), features
    )
    key_columns = [
        make_text_column(bar_series.symbol, len(origin_indices)).alias("symbol"),
        to_time_column(bar_series.get_close_times(origin_indices)).alias("origin"),
    ]
    return pl.DataFrame([*key_columns, *(_to_nullable_column(name, column) for name, column in values.items())])


def _to_nullable_column(name: str, values: Floats) -> pl.Series:
    return pl.Series(name, values) if np.isfinite(values).all() else to_value_column(values).alias(name)


def _compute_alignment(bar_series: BarSeries, stride: int) -> int:
    """Return the greatest common divisor of `stride` and the origins' offsets from the block start.

    It is derived from the calendar and not from the bars present, so a new bar leaves earlier rows bit-identical.
    """
    offsets = bar_series.calendar.select_stride_slots(bar_series.block_slots, stride) - bar_series.block_slots.start + 1
    return int(np.gcd.reduce(offsets, initial=stride))
