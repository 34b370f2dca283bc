"""Downloads from Binance's public archive, which has monthly zip files, and daily ones for klines."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import requests
from rich.console import Console
from rich.progress import track

from purgeline.warehouse.downloads.fetch import DamagedFileError, fetch_file, is_local_copy_intact
from purgeline.warehouse.downloads.series import Series, TimeRange, intersect_ranges, subtract_ranges
from purgeline.warehouse.downloads.source_files import (
    SourceFile,
    SourceFileReader,
    concatenate_timestamps,
    has_new_timestamps,
)
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.files import matches_any_pattern
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.timestamps import DAY, get_month_index, get_month_start, to_datetime

type _Frequency = Literal["monthly", "daily"]

_DATE_FORMATS = {"monthly": "%Y-%m", "daily": "%Y-%m-%d"}
_MARKET_URL_PATHS = {"spot": "spot", "um": "futures/um"}
_MAX_CONNECTIONS = 8
_log = logging.getLogger("purgeline")


class ArchiveDownloader:
    """Downloads the archive files of one series as of timestamp `now`.

    `damaged_periods` and `excluded_periods` collect the time ranges of the files that were skipped.
    """

    def __init__(self, reader: SourceFileReader, dataset: Dataset, series: Series, now: int) -> None:
        self.reader = reader
        self.dataset = dataset
        self.series = series
        self.end = min(series.end, now - now % DAY)
        self.damaged_periods: list[TimeRange] = []
        self.excluded_periods: list[TimeRange] = []

    def download_files(self, recent_start: int) -> list[SourceFile]:
        """Return the usable files in order of precedence: daily files that fill a gap, then monthly files.

        Daily files are requested around the months in which the symbol was listed, and from `recent_start` on.
        """
        month_indices = range(get_month_index(self.series.start), get_month_index(self.end - 1) + 1)
        months = [(get_month_start(index), get_month_start(index + 1)) for index in month_indices]
        monthly = self._fetch_files("monthly", months)
        if not self.series.interval:
            return list(monthly.values())
        candidate_ranges = [(recent_start, self.end)]
        if listed_months := sorted([*monthly, *self.damaged_periods]):
            # The month on either side may have daily files only.
            candidate_ranges.append((listed_months[0][0] - 31 * DAY, min(listed_months[-1][1] + 31 * DAY, self.end)))
        gaps = intersect_ranges(self.series.find_gaps(concatenate_timestamps(monthly.values())), candidate_ranges)
        days = {
            day
            for start, end in subtract_ranges(gaps, self.excluded_periods)
            for day in range(start - start % DAY, end, DAY)
        }
        daily = self._fetch_files("daily", [(day, day + DAY) for day in sorted(days)])
        # Where a monthly file is cut short, its last bar may be partial, so the daily file supplies the whole day.
        filling_files = [
            file
            for day, file in daily.items()
            if has_new_timestamps(file, (monthly[month] for month in monthly if month[0] <= day[0] < month[1]))
        ]
        return [*filling_files, *monthly.values()]

    def _fetch_files(self, frequency: _Frequency, periods: Sequence[TimeRange]) -> dict[TimeRange, SourceFile]:
        """Download the file of each of `periods`, and return those that exist and are usable."""
        if not periods:
            return {}
        console = Console(stderr=True)
        description = f"{self.series.file_prefix}, {frequency} files"
        _log.log(logging.DEBUG if console.is_terminal else logging.INFO, "Checking %s: %d", description, len(periods))
        with requests.Session() as session:
            pool = ThreadPoolExecutor(_MAX_CONNECTIONS)
            try:
                results = pool.map(lambda period: self._fetch_period(session, frequency, period), periods)
                files = track(
                    results, description, len(periods), console=console, transient=True, disable=not console.is_terminal
                )
                return {period: file for period, file in zip(periods, files, strict=True) if file}
            except DataError as error:
                raise DataError(
                    f"{error} Run again to resume. To work offline, replace `source:` with "
                    f"`files: {self.series.local_directory}/*.zip`."
                ) from error
            finally:
                pool.shutdown(cancel_futures=True)

    def _fetch_period(self, session: requests.Session, frequency: _Frequency, period: TimeRange) -> SourceFile | None:
        series = self.series
        base_name = f"{series.file_prefix}-{to_datetime(period[0]):{_DATE_FORMATS[frequency]}}.zip"
        name = f"{series.local_directory}/{base_name}"
        if matches_any_pattern(name, self.dataset.exclude):
            self.excluded_periods.append(period)
            return None
        base_url = f"{self.dataset.archive_url.rstrip('/')}/data/{_MARKET_URL_PATHS[series.market]}"
        path = self.reader.root / name
        try:
            if not fetch_file(session, f"{base_url}/{frequency}/{series.archive_directory}/{base_name}", path):
                return None
        except DamagedFileError as error:
            if not is_local_copy_intact(path):
                self._skip_damaged_file(period, error)
                return None
            _log.warning("%s Using the copy downloaded earlier.", error)
        try:
            return self.reader.load_file(name)
        except DataError as error:
            self._skip_damaged_file(period, error)
            return None

    def _skip_damaged_file(self, period: TimeRange, error: DataError) -> None:
        _log.warning("Skipping a damaged archive file: %s", error)
        self.damaged_periods.append(period)
