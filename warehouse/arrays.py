"""Conversions between Polars columns, where a missing value is null, and NumPy arrays, where it is NaN."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

TIME = pl.Datetime("us", "UTC")


def to_epoch_microseconds(column: pl.Series) -> Ints:
    """Return the datetime `column` as microseconds since the Unix epoch."""
    return column.to_physical().to_numpy()


def to_time_column(values: Ints) -> pl.Series:
    """Return `values`, in microseconds since the Unix epoch, as a UTC datetime column."""
    return pl.Series(values, dtype=pl.Int64).cast(TIME)


def to_value_column(values: Floats) -> pl.Series:
    """Return `values` as a column that is null wherever the value is not finite."""
    return pl.Series(np.where(np.isfinite(values), values, np.nan), nan_to_null=True)


def make_text_column(text: str, row_count: int) -> pl.Series:
    """Return a string column that repeats `text` `row_count` times."""
    return pl.Series([text], dtype=pl.String).new_from_index(0, row_count)


def is_in_time_range(column: str, start: int, end: int) -> pl.Expr:
    """Return the predicate `start <= column < end`, which a Parquet scan can use to skip row groups."""
    return pl.col(column).is_between(pl.lit(int(start), TIME), pl.lit(int(end), TIME), closed="left")
