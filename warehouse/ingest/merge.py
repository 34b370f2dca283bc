"""Merging source rows into one bar per symbol and slot: sorting, resampling and column delays."""

from collections.abc import Sequence

import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds, to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.ingest.vendors import OPTIONAL_BAR_COLUMNS
from purgeline.warehouse.prices.row_factors import ROW_FACTOR_COLUMNS


def sort_by_symbol_and_time(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` sorted by symbol and time. Most files already are, and the check is far cheaper than a sort."""
    symbol = rows["symbol"]
    timestamp = rows["ts"]
    if ((symbol > symbol.shift()) | ((symbol == symbol.shift()) & (timestamp >= timestamp.shift()))).all():
        return rows
    return rows.sort("symbol", "ts", maintain_order=True)


def add_bar_column(rows: pl.DataFrame, calendar: Calendar) -> pl.DataFrame:
    """Add the column `bar` to `rows`: the open timestamp of the `calendar` slot that contains each row."""
    return rows.with_columns(
        bar=to_time_column(calendar.get_open_times(calendar.get_slots(to_epoch_microseconds(rows["ts"]))))
    )


def resample_bars(rows: pl.DataFrame, kept_columns: Sequence[str]) -> pl.DataFrame:
    """Aggregate `rows`, sorted by symbol and time, to one row per `bar`.

    A sum is null if any term is null. Each of `kept_columns` takes its last non-null value. Factors multiply.
    """
    summed_columns = [name for name in ("volume", *OPTIONAL_BAR_COLUMNS) if name in rows.columns]
    return (
        rows.group_by("symbol", pl.col("bar").alias("opens"), maintain_order=True)
        .agg(
            pl.col("open").first(),
            pl.col("high").max(),
            pl.col("low").min(),
            pl.col("close").last(),
            # A cumulative sum adds in time order, so the result does not depend on thread scheduling.
            *(pl.when(~pl.col(name).has_nulls()).then(pl.col(name).cum_sum().last()) for name in summed_columns),
            *(pl.col(name).cum_prod().last() for name in ROW_FACTOR_COLUMNS if name in rows.columns),
            *(pl.col(name).drop_nulls().last() for name in kept_columns),
        )
        .rename({"opens": "ts"})
    )


def delay_column(bars: pl.DataFrame, column: str, lag: int, calendar: Calendar) -> pl.Series:
    """Return, for each of `bars`, `column` at the latest slot that closed at least `lag` microseconds before it did."""
    cutoff = calendar.get_close_times(calendar.get_slots(to_epoch_microseconds(bars["ts"]))) - lag
    slots = calendar.get_slots(cutoff)
    source_bars = bars.select(
        "symbol", ts=to_time_column(calendar.get_open_times(slots - (calendar.get_close_times(slots) > cutoff)))
    )
    return source_bars.join(bars.select("symbol", "ts", column), ["symbol", "ts"], "left", maintain_order="left")[
        column
    ]
