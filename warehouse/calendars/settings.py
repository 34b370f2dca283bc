"""The `calendar` setting: an exchange code, or a custom calendar."""

import re
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, field_validator, model_validator

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import Settings, validate_settings
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE

ALWAYS_OPEN = "24/7"
WEEKDAYS_OPEN = "24/5"
_DAY_NAMES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def _normalize_time_of_day(value: object) -> str:
    # YAML reads an unquoted 17:00 as the integer 1020, which cannot be told from a 930 that means 09:30.
    match = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", value) if isinstance(value, str) else None
    if not match:
        raise ValueError('must be a time from 00:00 to 23:59 in quotes, like "17:00"')
    return f"{match[1]:0>2}:{match[2]}"


def _require_calendar_code(code: str) -> str:
    if code != ALWAYS_OPEN:
        import exchange_calendars

        if code not in exchange_calendars.get_calendar_names():
            raise ValueError(f"{code!r} is neither 24/7 nor an exchange_calendars code such as XNYS")
    return code


_TimeOfDay = Annotated[str, BeforeValidator(_normalize_time_of_day)]


class CustomCalendar(Settings):
    """Sessions that open at `open` in `timezone` on `days`, and last until `close`, or for a day if it is None.

    `holidays` is the code of an exchange on whose non-trading dates there is no session.
    """

    timezone: str
    open: _TimeOfDay
    close: _TimeOfDay | None = None
    days: str = "mon-sun"
    holidays: Annotated[str, AfterValidator(_require_calendar_code)] | None = None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"{name!r} is not a time zone. Write it like UTC or America/New_York") from None
        return name

    @field_validator("days", mode="before")
    @classmethod
    def _normalize_days(cls, days: object) -> str:
        text = ",".join(map(str, days)) if isinstance(days, list | tuple) else str(days)
        text = text.lower().replace(" ", "")
        _parse_weekdays(text)
        return text

    @model_validator(mode="after")
    def _validate_holidays(self) -> Self:
        if self.holidays == ALWAYS_OPEN:
            raise ValueError("`holidays` must be an exchange code such as XNYS")
        return self

    @property
    def weekdays(self) -> list[int]:
        """The days on which a session opens, where Monday is 0."""
        return _parse_weekdays(self.days)

    @property
    def open_offset(self) -> int:
        """The microseconds from local midnight to the open."""
        return _parse_time_of_day(self.open)

    @property
    def session_length(self) -> int:
        """The microseconds of local time from the open to the close."""
        return (_parse_time_of_day(self.close or self.open) - self.open_offset) % DAY or DAY

    @property
    def is_always_open(self) -> bool:
        return self.session_length == DAY and len(self.weekdays) == 7 and not self.holidays

    def __str__(self) -> str:
        """Return the calendar as a YAML mapping. Stored identities contain this text, so its format is fixed."""
        values = self.model_dump(exclude_defaults=True)
        fields = (
            f'{key}: "{value}"' if re.search("[:,]", value) else f"{key}: {value}" for key, value in values.items()
        )
        return f"{{{', '.join(fields)}}}"


def parse_calendar_setting(value: object) -> str | CustomCalendar:
    """Return `value` as a calendar code or a `CustomCalendar`. Raise ValueError if it is neither."""
    if isinstance(value, str):
        return _require_calendar_code(value)
    try:
        return validate_settings(CustomCalendar, value)
    except DataError as error:
        raise ValueError(str(error).replace("\n", " ")) from None


def _parse_time_of_day(text: str) -> int:
    return int(text[:2]) * HOUR + int(text[3:]) * MINUTE


def _parse_weekdays(text: str) -> list[int]:
    weekdays: set[int] = set()
    for part in text.split(","):
        names = part.split("-")
        if len(names) > 2 or not set(names) <= set(_DAY_NAMES):
            raise ValueError(f"{text!r} is not a set of days. Write it like sun-thu or [mon, wed, fri]")
        first = _DAY_NAMES.index(names[0])
        day_count = (_DAY_NAMES.index(names[-1]) - first) % 7 + 1
        weekdays.update((first + offset) % 7 for offset in range(day_count))
    return sorted(weekdays)
