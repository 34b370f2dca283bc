"""The base class of all settings, shared field types, and validation with readable error messages."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from difflib import get_close_matches
from typing import Annotated, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.timestamps import format_duration, parse_duration

_MAX_LISTED_ERRORS = 20


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


def _coerce_duration(value: object) -> timedelta:
    return value if isinstance(value, timedelta) else parse_duration(str(value))


def _require_date(value: object) -> object:
    if not isinstance(value, date | str) or (isinstance(value, str) and "-" not in value):
        raise ValueError(f"{value!r} is not a date. Write it like 2024-01-31")
    return value


def _to_utc(value: datetime) -> datetime:
    return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def wrap_scalar(value: object) -> object:
    """Wrap a scalar `value` in a tuple, so that a list setting also accepts a single item."""
    return value if isinstance(value, list | tuple) else (value,)


Duration = Annotated[timedelta, BeforeValidator(_coerce_duration), PlainSerializer(format_duration, when_used="json")]
Instant = Annotated[datetime, BeforeValidator(_require_date), AfterValidator(_to_utc)]
Names = Annotated[tuple[str, ...], BeforeValidator(wrap_scalar)]


def look_up_name[Value](name: str, choices: Mapping[str, Value], location: str) -> Value:
    """Return `choices[name]`, or raise a DataError that starts with `location` and suggests the closest name."""
    if name not in choices:
        raise DataError(f"{location}: {name!r} is unknown. {suggest_name(name, choices)}")
    return choices[name]


def validate_settings[Model: BaseModel](model_class: type[Model], content: object, location: str = "") -> Model:
    """Validate `content` as `model_class`, or raise a DataError with one line per error, prefixed by `location`.

    The line for an unknown key suggests the closest valid key.
    """
    try:
        return model_class.model_validate(content)
    except ValidationError as error:
        lines = []
        for detail in error.errors()[:_MAX_LISTED_ERRORS]:
            path = ".".join(map(str, filter(None, [location, *detail["loc"]])))
            message = detail["msg"].removeprefix("Value error, ")
            if not message.endswith((".", "?")):
                message += "."
            if detail["type"] == "extra_forbidden":
                valid_keys = _get_keys_at_path(model_class, detail["loc"][:-1])
                message = f"unknown key. {suggest_name(str(detail['loc'][-1]), valid_keys)}"
            elif detail["type"] == "missing":
                message = "is missing."
            elif detail["type"] in ("model_type", "dict_type"):
                message = "must be a mapping of `key: value`."
            lines.append(f"{path}: {message}" if path else message)
        if error.error_count() > _MAX_LISTED_ERRORS:
            lines.append(f"There are {error.error_count() - _MAX_LISTED_ERRORS:,} more errors.")
        raise DataError("\n".join(lines)) from error


def suggest_name(name: str, choices: Collection[str]) -> str:
    """Return a sentence that suggests the nearest of `choices` to `name`, or lists them if none is near."""
    if closest_matches := get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {closest_matches[0]!r}?"
    return f"Choose from: {', '.join(list(choices)[:40])}." if choices else "None is defined."


def _get_keys_at_path(model_class: type[BaseModel], path: Sequence[int | str]) -> Collection[str]:
    """Return the field names of the settings class at `path`. List indices and mapping keys in `path` are skipped."""
    for part in path:
        if part in model_class.model_fields:
            model_class = next(_iter_model_classes(model_class.model_fields[str(part)].annotation), model_class)
    return model_class.model_fields.keys()


def _iter_model_classes(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_model_classes(argument)
