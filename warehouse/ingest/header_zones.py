"""Time zones that a column header names, as in `Gmt time`, `timestamp_utc` or `Date (America/New_York)`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from zoneinfo import available_timezones

import numpy as np

from purgeline.warehouse.calendars.local_time import to_local_times
from purgeline.warehouse.ingest.vendors import normalize_column_name
from purgeline.warehouse.timestamps import HOUR, MINUTE

# None marks an abbreviation of several zones, or one that vendors use both with and without daylight saving time.
_ABBREVIATIONS_BY_ZONE = {
    "UTC": "utc gmt",
    "America/New_York": "et eastern ny edt",
    "America/Chicago": "ct cdt",
    "America/Los_Angeles": "pt pacific pdt",
    "Europe/Berlin": "cet cest",
    "Europe/Athens": "eet eest",
    "Europe/Moscow": "msk",
    "Asia/Tokyo": "jst",
    "Asia/Seoul": "kst",
    "Asia/Hong_Kong": "hkt",
    "Asia/Singapore": "sgt",
    None: "est cst mst pst ist bst aest aedt central",
}
_ZONE_BY_ABBREVIATION = {name: zone for zone, names in _ABBREVIATIONS_BY_ZONE.items() for name in names.split()}
_OFFSET = re.compile(r"(?i)(?:UTC|GMT) ?([+-])(\d\d?)(?::?(\d\d))?")
_IANA_NAME = re.compile(r"[A-Z][A-Za-z]+(?:/[A-Za-z_]+)+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TIME_COLUMNS = ("ts", "date", "time")


@dataclass(frozen=True)
class HeaderZone:
    """The `text` in a header that names a zone. `name` is its IANA name, or None if `text` is ambiguous.

    `shift` is how many microseconds the timestamps are ahead of that zone.
    """

    text: str
    name: str | None
    shift: int = 0


def find_header_zone(header: str) -> HeaderZone | None:
    """Return the time zone that the column name `header` contains, or None."""
    if (match := _IANA_NAME.search(header)) and match[0] in _list_zone_names():
        return HeaderZone(match[0], match[0])
    if match := _OFFSET.search(header):
        shift = int(match[2]) * HOUR + int(match[3] or 0) * MINUTE
        return HeaderZone(match[0], "UTC", shift if match[1] == "+" else -shift)
    for word in _WORD.findall(header):
        if word.lower() in _ZONE_BY_ABBREVIATION:
            return HeaderZone(word, _ZONE_BY_ABBREVIATION[word.lower()])
    return None


def add_zoned_aliases(aliases_by_column: Mapping[str, Sequence[str]], header: Sequence[str]) -> dict[str, list[str]]:
    """Return `aliases_by_column`, extended by each name in `header` that is a time column's alias plus a zone."""
    extended = {column: list(aliases) for column, aliases in aliases_by_column.items()}
    known_names = {alias for aliases in extended.values() for alias in aliases}
    for name in header:
        if (zone := find_header_zone(name)) and normalize_column_name(name) not in known_names:
            for column in _TIME_COLUMNS:
                if normalize_column_name(name.replace(zone.text, "", 1)) in aliases_by_column[column]:
                    extended[column].append(normalize_column_name(name))
    return extended


def is_same_zone(left: tuple[str, int], right: tuple[str, int]) -> bool:
    """Return whether two zones, each an IANA name and a shift, have the same UTC offsets in winter and summer."""
    timestamps = np.array(["2024-01-15", "2024-07-15"], dtype="datetime64[us]").astype(np.int64)
    left_times, right_times = (to_local_times(timestamps, name) + shift for name, shift in (left, right))
    return np.array_equal(left_times, right_times)


@cache
def _list_zone_names() -> set[str]:
    return available_timezones()
