"""Downloads of bars and funding from Binance: the archive, then the REST API for the rows that the archive lacks."""

import logging
from collections.abc import Sequence
from pathlib import Path

import requests

from purgeline.warehouse.downloads.archive import ArchiveDownloader
from purgeline.warehouse.downloads.rest_client import RestClient, RestRequestError, RestUnavailableError
from purgeline.warehouse.downloads.rest_files import download_rest_files, load_rest_files
from purgeline.warehouse.downloads.series import (
    Series,
    TimeRange,
    get_market_directory,
    intersect_ranges,
    subtract_ranges,
)
from purgeline.warehouse.downloads.source_files import SourceFile, SourceFileReader, concatenate_timestamps
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.files import matches_any_pattern
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.store.atomic import acquire_file_lock
from purgeline.warehouse.timestamps import NEVER, format_timestamp, get_month_index, get_month_start

_DEFAULT_REST_URLS = {"spot": "https://data-api.binance.vision", "um": "https://fapi.binance.com"}
# A monthly file can be weeks late, so the current month and this many before it count as recent.
_RECENT_MONTH_COUNT = 2
_log = logging.getLogger("purgeline")


def download_bars(root: Path, dataset: Dataset, now: int) -> list[str]:
    """Update the bar files of `dataset` under `root` as of timestamp `now`, and return their relative paths."""
    return _download_all(root, dataset, [Series.for_bars(dataset, symbol, now) for symbol in dataset.symbols], now)


def download_funding(root: Path, dataset: Dataset, now: int) -> list[str]:
    """Update the funding files of `dataset` under `root` as of timestamp `now`, and return their relative paths."""
    return _download_all(root, dataset, [Series.for_funding(dataset, symbol, now) for symbol in dataset.symbols], now)


def resolve_rest_url(dataset: Dataset) -> str | None:
    """Return the REST base URL of `dataset`, or None. Binance's hosts are the default only with Binance's archive."""
    if dataset.rest_url:
        return None if dataset.rest_url == "none" else dataset.rest_url
    uses_mirror = dataset.archive_url.rstrip("/") != Dataset.model_fields["archive_url"].default
    return None if uses_mirror else _DEFAULT_REST_URLS[dataset.market]


def _download_all(root: Path, dataset: Dataset, all_series: Sequence[Series], now: int) -> list[str]:
    market_directory = root / get_market_directory(dataset.market)
    rest_url = resolve_rest_url(dataset)
    if not rest_url and not dataset.rest_url:
        _log.info("`archive_url` is a mirror and `rest_url` is not set, so the data ends where the archive does.")
    with acquire_file_lock(market_directory / ".lock"), requests.Session() as session:
        client = RestClient(session, rest_url, dataset.market, market_directory) if rest_url else None
        downloader = _SeriesDownloader(root, dataset, client, now)
        return sorted(name for series in all_series for name in downloader.download_series(series))


class _SeriesDownloader:
    """Combines the archive and the REST API. `client` becomes None once the API is unavailable."""

    def __init__(self, root: Path, dataset: Dataset, client: RestClient | None, now: int) -> None:
        self.reader = SourceFileReader(root, dataset.max_expansion)
        self.dataset = dataset
        self.client = client
        self.now = now
        self.recent_start = get_month_start(get_month_index(now) - _RECENT_MONTH_COUNT)

    def download_series(self, series: Series) -> list[str]:
        """Update the files of `series`, and return the relative paths of those to read."""
        archive = ArchiveDownloader(self.reader, self.dataset, series, self.now)
        files = archive.download_files(self.recent_start)

        def find_gaps(source_files: Sequence[SourceFile]) -> list[TimeRange]:
            return subtract_ranges(series.find_gaps(concatenate_timestamps(source_files)), archive.excluded_periods)

        archive_gaps = find_gaps(files)
        # The API keeps returning flat klines for a delisted contract.
        is_delisted = bool(files) and concatenate_timestamps(files).max() < self.recent_start
        rest_periods = [*archive.damaged_periods, *([] if is_delisted else [(self.recent_start, NEVER)])]
        gaps = find_gaps([*files, *load_rest_files(self.reader, series, archive_gaps)])
        # `rest_periods` may overlap, so intersecting with each would request some rows twice.
        permanent_gaps = subtract_ranges(gaps, rest_periods)
        self._download_from_rest(series, subtract_ranges(gaps, permanent_gaps))
        files += load_rest_files(self.reader, series, archive_gaps)

        for start, end in sorted(set(intersect_ranges(find_gaps(files), archive.damaged_periods))):
            _log.warning(
                "%s has no rows from %s to %s, because no other source replaces the damaged file.",
                *(series.file_prefix, format_timestamp(start), format_timestamp(end)),
            )
        names = self.reader.resolve_overlaps(
            file for file in files if not matches_any_pattern(file.name, self.dataset.exclude)
        )
        if series.interval and not names and not (archive.excluded_periods and len(self.dataset.symbols) > 1):
            raise DataError(
                f"The archive has no {series.interval} bars of {series.symbol} on the {series.market} market in these "
                "dates that are usable. Check `symbols:`, `market:`, `since:`, `until:` and `exclude:`."
            )
        return names

    def _download_from_rest(self, series: Series, gaps: Sequence[TimeRange]) -> None:
        if not self.client:
            return
        try:
            for gap in gaps:
                download_rest_files(self.reader.root, self.client, series, gap)
        except RestRequestError as error:
            _log.warning("%s The rows of %s end where the archive does.", error, series.file_prefix)
        except RestUnavailableError as error:
            self.client = None
            _log.warning(
                "%s Continuing without the latest %s. Set `rest_url: none` to use the archive alone.",
                error,
                "bars" if series.interval else "funding rates",
            )
