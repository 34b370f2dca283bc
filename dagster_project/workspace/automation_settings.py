"""The `schedule:` and `alerts:` sections of `purgeline.yaml`."""

import re
from calendar import monthrange
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from purgeline.warehouse.settings import Duration, Names, Settings

DEFAULT_DEBOUNCE_PERIOD = timedelta(minutes=1)
_LEAP_YEAR = 2024
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
# For each cron field: its name, minimum, maximum and the names of its values.
_CRON_FIELDS = (
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day", 1, 31, ()),
    ("month", 1, 12, _MONTHS),
    ("weekday", 0, 7, _WEEKDAYS),
)
_CRON_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def _normalize_cron(text: str) -> str:
    """Validate and normalize the cron expression `text`, without Dagster, which every command would have to import."""
    fields = _CRON_ALIASES.get(text, text).lower().split()
    if len(fields) != len(_CRON_FIELDS):
        raise ValueError(
            f'{text!r} is not a cron expression. Write minute, hour, day, month and weekday, like "30 0 * * *"'
        )
    _, _, days, months, _ = (
        _expand_cron_field(text, field, *limits) for field, limits in zip(fields, _CRON_FIELDS, strict=True)
    )
    if min(days) > max(monthrange(_LEAP_YEAR, month)[1] for month in months):
        raise ValueError(f"{text!r} specifies a date that does not exist")
    return " ".join(fields)


def _expand_cron_field(
    text: str, field: str, name: str, minimum: int, maximum: int, value_names: Sequence[str]
) -> set[int]:
    """Return the values that `field` of the expression `text` selects. A descending range wraps around."""
    allowed = range(minimum, maximum + 1)
    numbers = dict(zip(value_names, allowed, strict=False))
    numbers |= {spelling: number for number in allowed for spelling in (f"{number}", f"{number:02}")}
    values: set[int] = set()
    for part in field.split(","):
        match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-9][0-9]?))?", part)
        if not match or any(bound not in numbers for bound in match.group(1, 2) if bound):
            raise ValueError(f"{text!r} has {part!r} for the {name}. Use *, or numbers from {minimum} to {maximum}")
        first_bound, last_bound, step = match.groups()
        first = numbers.get(first_bound, minimum)
        last = numbers.get(last_bound, first if first_bound and not step else maximum)
        span = range(first, last + 1) if first <= last else [*range(first, maximum + 1), *range(minimum, last + 1)]
        values.update(span[:: int(step or 1)])
    return values


Cron = Annotated[str, AfterValidator(_normalize_cron)]
_FalseAsNone = BeforeValidator(lambda value: None if value is False else value)
_TrueAsDefaultDebounce = BeforeValidator(lambda value: DEFAULT_DEBOUNCE_PERIOD if value is True else value)


class ScheduleSettings(Settings):
    nightly: Annotated[Cron | None, _FalseAsNone] = None
    refit: Annotated[Duration, Field(ge=timedelta(days=1))] | None = None
    gc: Annotated[Cron | None, _FalseAsNone] = "0 12 * * 0"
    new_files: Annotated[Duration | None, _FalseAsNone, _TrueAsDefaultDebounce] = Field(
        None, description="How long files must stay unchanged"
    )
    timezone: str = "UTC"
    max_rebuild: float = Field(0.5, ge=0, le=1, description="The largest fraction that a scheduled run rebuilds")
    timeout: Annotated[Duration, Field(gt=timedelta(0))] = timedelta(days=1)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"{name!r} is not a time zone. Write it like UTC or America/New_York") from None
        return name


class AlertSettings(Settings):
    """Webhook settings. `${NAME}` in the URL or a header is replaced by that environment variable."""

    webhook: str
    headers: dict[str, str] = Field(default_factory=dict)
    level: Literal["warning", "failure"] = "warning"
    mute: Names = Field((), description="Warnings to leave out, as `check` or `asset:check`")

    @field_validator("webhook")
    @classmethod
    def _validate_webhook_url(cls, url: str) -> str:
        if not url.startswith(("http://", "https://", "${")):
            raise ValueError("must start with https:// or http://, or be an environment variable such as ${WEBHOOK}")
        return url
