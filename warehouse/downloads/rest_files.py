"""Rows from the REST API, saved as CSV files that are never modified and are named after their time range."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from purgeline.warehouse.downloads.rest_client import RestClient
from purgeline.warehouse.downloads.series import Series, TimeRange, intersect_ranges
from purgeline.warehouse.downloads.source_files import SourceFile, SourceFileReader
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.timestamps import DAY, get_month_index, to_datetime, to_microseconds

_TIME_FORMAT = "%Y%m%dT%H%M"
_NAME_PATTERN = re.compile(r"-rest-(\d{8}T\d{4})-(\d{8}T\d{4})\.csv$")
_FUNDING_HEADER = "calc_time,last_funding_rate"


def download_rest_files(root: Path, client: RestClient, series: Series, time_range: TimeRange) -> None:
    """Save the rows of `series` in `time_range` under `root`.

    A file spans at most a day of klines or a month of funding, so that one archive file supersedes all of it.
    """
    header = [] if series.interval else [_FUNDING_HEADER]
    rows = client.iter_rows(series, time_range)
    for _, group in groupby(
        rows, lambda row: row.timestamp // DAY if series.interval else get_month_index(row.timestamp)
    ):
        file_rows = list(group)
        first, last = (f"{to_datetime(row.timestamp):{_TIME_FORMAT}}" for row in (file_rows[0], file_rows[-1]))
        path = root / series.local_directory / f"{series.file_prefix}-rest-{first}-{last}.csv"
        write_file(path, "\n".join([*header, *(row.line for row in file_rows), ""]))


def load_rest_files(reader: SourceFileReader, series: Series, gaps: list[TimeRange]) -> Iterator[SourceFile]:
    """Yield the saved files of `series` that overlap `gaps`. An unreadable one is skipped, and so refetched."""
    for path in sorted((reader.root / series.local_directory).glob(f"{series.file_prefix}-rest-*.csv")):
        if not (match := _NAME_PATTERN.search(path.name)):
            continue
        first, last = (
            to_microseconds(datetime.strptime(text, _TIME_FORMAT).replace(tzinfo=UTC)) for text in match.groups()
        )
        if intersect_ranges([(first, last + 1)], gaps):
            try:
                yield reader.load_file(f"{series.local_directory}/{path.name}")
            except DataError:
                continue
