"""The file names and time range of one Binance series: the klines or the funding rates of one symbol."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, Self

import numpy as np

from purgeline.warehouse.arrays import Ints
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.timestamps import HOUR, NEVER, format_duration, to_microseconds

type TimeRange = tuple[int, int]

_MARKET_START_DATES = {"spot": datetime(2017, 7, 1, tzinfo=UTC), "um": datetime(2019, 9, 1, tzinfo=UTC)}


@dataclass(frozen=True)
class Series:
    """The rows to download, with timestamps in [`start`, `end`). They are `min_step` to `max_step` microseconds apart.

    `interval` is Binance's name of the kline interval, and None for funding rates.
    """

    market: Literal["spot", "um"]
    symbol: str
    interval: str | None
    start: int
    end: int
    min_step: int
    max_step: int

    @classmethod
    def for_bars(cls, dataset: Dataset, symbol: str, now: int) -> Self:
        """Return the series of the klines of `symbol` that closed by timestamp `now`."""
        step = to_microseconds(dataset.file_interval or dataset.interval)
        since, until = (timestamp + -timestamp % step for timestamp in _get_time_range(dataset))
        return cls(dataset.market, symbol, format_duration(step), since, min(until, now - now % step), step, step)

    @classmethod
    def for_funding(cls, dataset: Dataset, symbol: str, now: int) -> Self:
        """Return the series of the funding rates of `symbol` that settled before timestamp `now`."""
        since, until = _get_time_range(dataset)
        return cls(dataset.market, symbol, None, since, min(until, now), HOUR, 8 * HOUR)

    @property
    def archive_directory(self) -> str:
        return f"klines/{self.symbol}/{self.interval}" if self.interval else f"fundingRate/{self.symbol}"

    @property
    def local_directory(self) -> str:
        return f"{get_market_directory(self.market)}/{self.archive_directory}"

    @property
    def file_prefix(self) -> str:
        return f"{self.symbol}-{self.interval or 'fundingRate'}"

    def find_gaps(self, timestamps: Ints) -> list[TimeRange]:
        """Return the half-open ranges in which rows are missing from `timestamps`, which are whole minutes."""
        present = np.sort(timestamps[(timestamps >= self.start) & (timestamps < self.end)])
        bounds = np.concatenate([[self.start - self.max_step], present, [self.end]])
        is_gap = np.diff(bounds) > self.max_step
        # The funding interval varies, so the next rate may be due as early as `min_step` after the last one.
        is_gap[-1] = self.end - bounds[-2] > self.min_step
        starts = np.concatenate([[self.start], present + self.min_step])
        return list(zip(starts[is_gap].tolist(), bounds[1:][is_gap].tolist(), strict=True))


def get_market_directory(market: str) -> str:
    """Return the download directory of `market`, relative to the workspace."""
    return f"downloads/binance/{market}"


def intersect_ranges(left: list[TimeRange], right: list[TimeRange]) -> list[TimeRange]:
    """Return the non-empty intersections of each range in `left` with each range in `right`."""
    intersections = ((max(first[0], second[0]), min(first[1], second[1])) for first in left for second in right)
    return [(start, end) for start, end in intersections if start < end]


def subtract_ranges(ranges: list[TimeRange], removed: list[TimeRange]) -> list[TimeRange]:
    """Return the parts of `ranges` that lie in none of `removed`."""
    for start, end in removed:
        ranges = intersect_ranges(ranges, [(-NEVER, start), (end, NEVER)])
    return ranges


def _get_time_range(dataset: Dataset) -> TimeRange:
    since = max(to_microseconds(time) for time in (dataset.since, _MARKET_START_DATES[dataset.market]) if time)
    return since, to_microseconds(dataset.until) if dataset.until else NEVER
