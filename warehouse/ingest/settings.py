"""The settings of a dataset in `purgeline.yaml`."""

import math
import re
from datetime import timedelta
from functools import cache
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_validator

from purgeline.warehouse.calendars.calendar import Calendar, ContinuousCalendar
from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.schedule import load_schedule
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN, WEEKDAYS_OPEN, CustomCalendar, parse_calendar_setting
from purgeline.warehouse.ingest.vendors import ADJUSTMENT_COLUMNS, COLUMN_ALIASES
from purgeline.warehouse.settings import Duration, Instant, Names, Settings
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE, NEVER, WEEK, to_microseconds

ConflictPolicy = Literal["last-file", "first-file", "more-volume"]
_INTERNAL_COLUMNS = ("file", "row", "ragged", "inside", "other", "on_grid", "bar", "opens", "length", "unfinished")
_KLINE_INTERVAL_MINUTES = (1440, 720, 480, 360, 240, 120, 60, 30, 15, 5, 3, 1)
_DOWNLOADED_FUNDING_GLOB = "downloads/binance/um/fundingRate/*/*.zip"


class FileFormatSettings(Settings):
    """The format of the source files, where it cannot be inferred from their content."""

    symbol: str | None = None
    symbol_path: str | None = Field(None, description="A glob of the whole path, with {symbol} at the symbol")
    timezone: str | None = None
    stamp: Literal["open", "close"] = "open"
    columns: dict[str, str] = Field(default_factory=dict)
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal["point", "comma"] | None = None
    repeated_times: Literal["in-order", "reject"] | None = None
    max_expansion: float = Field(100, ge=1, description="How many times its own size an archive may unpack to")

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        try:
            ZoneInfo(parse_timezone(name or "UTC")[0])
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"{name!r} is not a time zone. Write it like UTC or America/New_York") from None
        return name

    @field_validator("symbol_path")
    @classmethod
    def _validate_symbol_path(cls, pattern: str | None) -> str | None:
        if pattern is not None and pattern.count("{symbol}") != 1:
            raise ValueError('must contain {symbol} once, as in "data/{symbol}/**"')
        return pattern

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        if unknown := [name for name in columns if name not in COLUMN_ALIASES]:
            raise ValueError(
                f"{unknown[0]!r} is not one of {', '.join(COLUMN_ALIASES)}. Put the file's name second, "
                "as in `close: Last`"
            )
        return columns


class Dataset(FileFormatSettings):
    files: Names
    interval: Duration
    calendar: str | CustomCalendar = ALWAYS_OPEN
    grid: Literal["session", "clock"] = "session"
    symbols: Names = ()
    exclude: Names = ()
    since: Instant | None = None
    until: Instant | None = None
    file_interval: Duration | None = None
    check_stamps: bool = True
    max_rejected: float = Field(0.05, ge=0, le=1, description="The share of rows that may be bad")
    on_conflict: ConflictPolicy | None = Field(None, description="Which of two conflicting rows wins")
    allow_shrink: bool = Field(False, description="Whether the files may lose bars that were published")
    keep_columns: dict[str, Duration] = Field(default_factory=dict)
    funding: Names = ()
    actions: Names = ()
    adjusted: Literal["none", "splits", "all"] | None = None
    instruments: Names = ()
    source: Literal["binance"] | None = None
    market: Literal["spot", "um"] = "spot"
    archive_url: str = Field("https://data.binance.vision", pattern=r"^https?://")
    rest_url: str | None = Field(None, pattern=r"^(https?://|none$)", exclude_if=lambda url: url is None)
    simulated: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _fill_source_defaults(cls, raw_settings: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Set `files`, `funding` and `file_interval` to match the downloads of `source`, if there is one."""
        if not isinstance(raw_settings, dict) or not raw_settings.get("source"):
            return validate(raw_settings)
        if conflicting_keys := [key for key in ("files", "symbol", "stamp", "file_interval") if key in raw_settings]:
            raise ValueError(f"`source` goes with `symbols`, `market` and `since`. Remove `{conflicting_keys[0]}`")
        market = raw_settings.get("market", "spot")
        funding = {"funding": _DOWNLOADED_FUNDING_GLOB} if market == "um" else {}
        settings = {"files": f"downloads/binance/{market}/klines/*/*/*.zip"} | funding | raw_settings
        dataset = validate(settings)
        # A file of the latest klines can be too short to infer their interval from.
        kline_interval = _select_kline_interval(dataset)
        return dataset if kline_interval == dataset.interval else validate(settings | {"file_interval": kline_interval})

    @field_validator("interval", "file_interval")
    @classmethod
    def _validate_interval(cls, interval: timedelta | None) -> timedelta | None:
        length = MINUTE if interval is None else to_microseconds(interval)
        if length != WEEK and (length < MINUTE or DAY % length):
            raise ValueError("must divide a day, from 1m to 1d, or be 1w")
        return interval

    @field_validator("calendar", mode="before")
    @classmethod
    def _parse_calendar(cls, value: object) -> str | CustomCalendar:
        return parse_calendar_setting(value)

    @field_validator("keep_columns")
    @classmethod
    def _validate_keep_columns(cls, keep_columns: dict[str, timedelta]) -> dict[str, timedelta]:
        for name in keep_columns:
            if name.lower() in {*COLUMN_ALIASES, *ADJUSTMENT_COLUMNS, *_INTERNAL_COLUMNS} - {
                "funding_rate",
                "adj_close",
                "contract",
            }:
                raise ValueError(f"{name!r} is a reserved column name. Remove it")
            if not re.fullmatch(r"\w[^*^$]*", name):
                raise ValueError(f"{name!r} is not a valid column name. Use letters, digits and _")
        return keep_columns

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise ValueError("`since` must come before `until`")
        if self.file_interval and self.interval % self.file_interval:
            raise ValueError("`interval` must be a multiple of `file_interval`")
        if self.source and not (self.symbols and all(re.fullmatch(r"[^\Wa-z]+", name) for name in self.symbols)):
            raise ValueError("`source: binance` needs `symbols` as Binance spells them, like [BTCUSDT, ETHUSDT]")
        return self

    @property
    def trading_calendar(self) -> Calendar:
        """The dataset's calendar at its bar interval."""
        return self.get_calendar(to_microseconds(self.interval))

    def get_calendar(self, interval: int, is_clock_grid: bool | None = None) -> Calendar:
        """Return the dataset's calendar at `interval`, in microseconds. `is_clock_grid` overrides `grid`."""
        if is_clock_grid is None:
            is_clock_grid = self.grid == "clock"
        until = to_microseconds(self.until) if self.until else NEVER
        return _create_calendar(self.calendar, interval, is_clock_grid, until)

    @property
    def calendar_name(self) -> str:
        """The text that identifies `calendar` and `grid` in stored identities, lineage and reports."""
        return f"{self.calendar} (clock grid)" if self.grid == "clock" else str(self.calendar)

    @property
    def has_exchange_calendar(self) -> bool:
        """Whether the market ever closes."""
        if isinstance(self.calendar, CustomCalendar):
            return not self.calendar.is_always_open
        return self.calendar != ALWAYS_OPEN

    @property
    def has_dated_bars(self) -> bool:
        """Whether a bar is a whole session or week, so that a date without a time identifies it."""
        return self.calendar != ALWAYS_OPEN and to_microseconds(self.interval) >= DAY

    @property
    def has_utc_calendar(self) -> bool:
        """Whether the calendar is defined in UTC, which is then the default `timezone`."""
        if isinstance(self.calendar, CustomCalendar):
            return self.calendar.timezone == "UTC"
        return self.calendar in (ALWAYS_OPEN, WEEKDAYS_OPEN)

    @property
    def has_downloaded_funding(self) -> bool:
        return bool(self.source) and self.funding == (_DOWNLOADED_FUNDING_GLOB,)


def _select_kline_interval(dataset: Dataset) -> timedelta:
    """Return the longest of Binance's kline intervals that divides the bars of `dataset`."""
    lengths = [to_microseconds(dataset.interval)]
    if isinstance(dataset.calendar, CustomCalendar):
        # Klines count from midnight UTC, and must also end at each open and close of the last year.
        schedule = load_schedule(dataset.calendar)
        lengths += [*schedule.opens[-366:].tolist(), *schedule.closes[-366:].tolist()]
    minutes = next(minutes for minutes in _KLINE_INTERVAL_MINUTES if not math.gcd(*lengths) % (minutes * MINUTE))
    return timedelta(minutes=minutes)


def parse_timezone(timezone: str) -> tuple[str, int]:
    """Split `timezone` into an IANA name and an offset in microseconds.

    `America/New_York+7h` is seven hours ahead of New York, as the server time of many brokers is.
    """
    match = re.fullmatch(r"(.+)([+-]\d\d?)h", timezone)
    return (match[1], int(match[2]) * HOUR) if match else (timezone, 0)


@cache
def _create_calendar(calendar: str | CustomCalendar, interval: int, is_clock_grid: bool, until: int) -> Calendar:
    if calendar == ALWAYS_OPEN and interval <= DAY:
        return ContinuousCalendar(interval)
    return ExchangeCalendar(load_schedule(calendar), interval, is_clock_grid, until)
