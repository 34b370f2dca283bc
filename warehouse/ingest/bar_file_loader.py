"""Loading one file of bars: alignment to the calendar, validation, and collection of the rejected rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Flags, Ints, to_epoch_microseconds, to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.calendars.settings import WEEKDAYS_OPEN
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.grid import (
    GridAlignment,
    align_to_grid,
    infer_clock_grid,
    infer_file_interval,
    require_calendar_coverage,
)
from purgeline.warehouse.ingest.merge import sort_by_symbol_and_time
from purgeline.warehouse.ingest.reader import BarFileReader
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.prices.adjusted_close import add_vendor_factors
from purgeline.warehouse.quality import rows as quality
from purgeline.warehouse.quality.alignment import detect_continuous_misalignment, detect_exchange_misalignment
from purgeline.warehouse.store.layout import compute_symbol_indices
from purgeline.warehouse.timestamps import DAY, to_microseconds


class BarFileLoader:
    """Loads and validates one file. The attributes are final only once `read_batches` is exhausted.

    `interval` is the file's bar interval in microseconds, and `warning` reports possibly shifted timestamps.
    """

    def __init__(self, root: Path, file: str, dataset: Dataset) -> None:
        self.file = file
        self.dataset = dataset
        self.reader = BarFileReader(root, file, dataset)
        self.interval = 0
        self.is_clock_grid = False
        self.warning: str | None = None
        self.invalid_columns: dict[str, str] = {}
        self._rejects = [quality.REJECTS_SCHEMA.to_frame().drop("file")]

    @property
    def rejects(self) -> pl.DataFrame:
        return pl.concat(self._rejects).sort("row").select(pl.lit(self.file).alias("file"), pl.all())

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the accepted rows in batches, each sorted by symbol and time, with `ts` converted to the bar's open."""
        batches = self._read_accepted_rows()
        return add_vendor_factors(batches) if "adj_close" in self.reader.columns else batches

    def _read_accepted_rows(self) -> Iterator[pl.DataFrame]:
        has_values = False
        for rows in self.reader.read_batches():
            has_values |= bool(rows["ts"].count() or rows["close"].count())
            if self.dataset.symbols:
                rows = rows.filter(pl.col("symbol").is_in(self.dataset.symbols).fill_null(True))
            rows = sort_by_symbol_and_time(self._apply_rules(rows, quality.PARSE_RULES))
            if rows.height and (rows := self._align_and_validate(rows)).height:
                yield rows
        if self.reader.table.first_row and not has_values:
            raise DataError(f"{self.file} has text but no bars. Check `columns:`.")

    def _align_and_validate(self, rows: pl.DataFrame) -> pl.DataFrame:
        dataset = self.dataset
        symbol_ids = compute_symbol_indices(rows)
        timestamps = to_epoch_microseconds(rows["ts"])
        if not self.interval:
            self.interval = infer_file_interval(self.file, timestamps, symbol_ids, dataset)
            self.is_clock_grid = infer_clock_grid(self.file, timestamps, self.interval, dataset)
        calendar = dataset.get_calendar(self.interval, self.is_clock_grid)
        alignment = align_to_grid(timestamps, calendar, dataset.stamp)
        if not (is_in_range := self._compute_date_range_mask(alignment)).all():
            return self._align_and_validate(rows.filter(is_in_range)) if is_in_range.any() else rows.clear()
        require_calendar_coverage(self.file, alignment.opens, dataset)
        rows = rows.with_columns(ts=to_time_column(alignment.opens))
        if dataset.check_stamps and self.interval < DAY:
            self._check_alignment(alignment.opens, symbol_ids, rows["volume"], calendar)
        has_other_interval = np.zeros(rows.height, dtype=np.bool_)
        is_in_session = alignment.is_in_session
        if not dataset.file_interval:
            days = calendar.get_session_dates(alignment.slots[is_in_session])
            has_other_interval[is_in_session] = quality.flag_days_with_other_interval(
                alignment.opens[is_in_session], symbol_ids[is_in_session], days, self.interval
            )
        return self._apply_rules(
            rows.with_columns(inside=is_in_session, other=has_other_interval, on_grid=alignment.is_on_grid),
            quality.VALIDITY_RULES,
        )

    def _compute_date_range_mask(self, alignment: GridAlignment) -> Flags:
        """Return which rows lie between `since` and `until`, by their resampled bar's open, so no bar is split."""
        since = self.dataset.since
        until = self.dataset.until
        opens = alignment.opens
        is_in_range = np.ones(len(opens), dtype=np.bool_)
        if since or until:
            calendar = self.dataset.trading_calendar
            opens = np.where(alignment.is_in_session, calendar.get_open_times(calendar.get_slots(opens)), opens)
            is_in_range &= (opens >= to_microseconds(since) if since else True) & (
                opens < to_microseconds(until) if until else True
            )
        return is_in_range

    def _check_alignment(self, opens: Ints, symbol_ids: Ints, volumes: pl.Series, calendar: Calendar) -> None:
        dataset = self.dataset
        volume = np.nan_to_num(volumes.to_numpy(), posinf=0).clip(0)
        if dataset.has_exchange_calendar:
            misalignment = detect_exchange_misalignment(opens, symbol_ids, volume, calendar, dataset.get_calendar(DAY))
        else:
            misalignment = detect_continuous_misalignment(opens, volume, self.interval)
        if misalignment:
            self.warning = misalignment.format_message(self.file, self.interval, dataset.stamp)
            # The week of 24/5 starts at midnight by convention, so a market's own may differ by hours.
            is_conventional = dataset.calendar == WEEKDAYS_OPEN and abs(misalignment.shift) != self.interval
            if misalignment.is_certain and not is_conventional:
                raise DataError(self.warning)

    def _apply_rules(self, rows: pl.DataFrame, rules: dict[str, pl.Expr]) -> pl.DataFrame:
        """Record the `rows` that violate `rules`, and return the others without the boolean columns that rules read."""
        accepted_rows, rejects = quality.split_rejected_rows(rows, rules)
        self._rejects.append(rejects)
        self.invalid_columns = quality.find_invalid_columns(rows, rejects) | self.invalid_columns
        return accepted_rows.select(pl.exclude(pl.Boolean))
