"""Parsing of timestamps to UTC. An ambiguous value raises an error that names the setting which resolves it."""

import re

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.header_zones import HeaderZone, is_same_zone
from purgeline.warehouse.ingest.settings import Dataset, parse_timezone
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE, SECOND, format_timestamp, get_month_start

_PLAUSIBLE_RANGE = get_month_start(-70 * 12), get_month_start(230 * 12)
_SPREADSHEET_EPOCH = -25_569
_GROUPED_DIGITS = r"^\d{1,3}([,.\s]\d{3}){3,}$"
_DAY_AND_MONTH = r"(\d\d?)([-/.])(\d\d?)[-/.]"
# YEAR is replaced by the directive of a four-digit or a two-digit year, and ORDER by those of the day and the month.
_DATE_FORMATS = {
    r"\d{4}([-/.])\d\d?[-/.]\d\d?": "%Y{0}%m{0}%d",
    r"(?:19|20)\d\d[01]\d[0-3]\d(?=$|\D|\d{4}$|\d{6}$)": "%Y%m%d",
    r"\d\d?([-/.])\d\d?[-/.](\d{4}|\d\d)": "ORDER{0}YEAR",
    r"\d\d?([- /])[A-Za-z]{3,9}[- /](\d{4}|\d\d)": "%d{0}%B{0}YEAR",
    r"[A-Za-z]{3,9} \d\d?(,?) \d{4}": "%B %d{0} %Y",
}
_TIME_OF_DAY = re.compile(
    r"(?:(?P<gap>T|,? *)\d\d?(?P<mark>:?)\d\d(?P<seconds>:?\d\d)?(?P<fraction>\.\d+)?(?P<half> ?[AaPp][Mm])?)?"
    r"(?P<zone> ?(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)"
)


class TimestampParser:
    """Parses the timestamps of one file, batch by batch. `has_naive_timestamps` is true if any had no known zone."""

    def __init__(
        self, file: str, dataset: Dataset, parses_dates: bool = False, header_zone: HeaderZone | None = None
    ) -> None:
        """With `parses_dates`, a naive midnight denotes a calendar date and is returned as midnight UTC.

        `header_zone` is the zone of naive timestamps according to the name of their column.
        """
        self.header_zone = header_zone
        self.file = file
        self.dataset = dataset
        self.parses_dates = parses_dates
        self.date_order: str | None = dataset.date_order
        self.has_naive_timestamps = False

    def parse_timestamps(self, rows: pl.DataFrame) -> pl.Series:
        """Return UTC timestamps for `rows`, which has `ts`, `row` and `symbol`. An unparsable cell becomes null."""
        cells = rows["ts"]
        if getattr(cells.dtype, "time_zone", None):
            return cells.dt.convert_time_zone("UTC").cast(TIME)
        if cells.dtype.is_temporal():
            parsed = pl.DataFrame({"local": cells.cast(pl.Datetime("us")).to_physical()}).with_columns(utc=None)
        elif cells.dtype.is_numeric() and not _is_compact_date(cells).any():
            parsed = _parse_numeric_timestamps(cells)
        else:
            parsed = self._parse_text(cells.cast(pl.Int64) if cells.dtype.is_numeric() else cells)
        parsed = parsed.select(
            pl.when(pl.all().cast(pl.Int64).is_between(*_PLAUSIBLE_RANGE)).then(pl.all().cast(pl.Int64))
        )
        if parsed["local"].count():
            return (
                parsed["utc"]
                .fill_null(self._convert_local_to_utc(rows.with_columns(parsed["local"])))
                .cast(TIME)
                .alias("ts")
            )
        return parsed["utc"].cast(TIME).alias("ts")

    def _parse_text(self, cells: pl.Series) -> pl.DataFrame:
        """Apply the formats inferred from a sample of the unparsed `cells`, until the sample yields no new format."""
        cells = cells.cast(pl.String).str.strip_chars().alias("cell")
        parsed = cells.to_frame().with_columns(utc=pl.lit(None, pl.Int64), local=pl.lit(None, pl.Int64))
        is_unparsed = pl.col("utc").is_null() & pl.col("local").is_null()
        tried_formats: set[tuple[str, int | None]] = set()
        while len(tried_formats) < 100:
            remaining = (parsed.filter(is_unparsed)["cell"] if tried_formats else cells).drop_nulls()
            sample = remaining.gather_every(len(remaining) // 20 + 1)
            if not (
                formats := {cell_format for cell in sample if (cell_format := self._infer_format(cell, remaining))}
                - tried_formats
            ):
                break
            tried_formats |= formats
            for time_format, offset in sorted(formats, key=str):
                time = (
                    pl.when(is_unparsed)
                    .then("cell")
                    .str.to_datetime(time_format, time_unit="us", strict=False, cache=False)
                )
                name = "local" if offset is None else "utc"
                parsed = parsed.with_columns(pl.col(name).fill_null(time.to_physical() - (offset or 0)))
        if len(remaining):
            text = pl.when(is_unparsed).then("cell")
            digits = pl.when(text.str.contains(_GROUPED_DIGITS)).then(text.str.replace_all(r"\D", ""))
            numbers = parsed.select(digits.otherwise(text.str.replace(",", "."))).to_series()
            floats = numbers.cast(pl.Float64, strict=False)
            for part in (numbers.cast(pl.Int64, strict=False), floats):
                epochs = _parse_numeric_timestamps(part.zip_with(~_is_compact_date(floats), part.clear(len(part))))
                parsed = parsed.with_columns(pl.col(name).fill_null(epochs[name]) for name in epochs.columns)
        return parsed.drop("cell")

    def _infer_format(self, cell: str, cells: pl.Series) -> tuple[str, int | None] | None:
        """Return the format of `cell` and its UTC offset, or None. The zone is matched as a literal, for speed."""
        for pattern, date_format in _DATE_FORMATS.items():
            if (date_match := re.match(pattern, cell)) and (
                time_match := _TIME_OF_DAY.fullmatch(cell, date_match.end())
            ):
                time_format = date_format.format(*date_match.groups()).replace(
                    "YEAR", "%Y" if date_match[0][-4:].isdigit() else "%y"
                )
                if "ORDER" in time_format:
                    self.date_order = self.date_order or self._infer_date_order(cell, cells)
                    time_format = time_format.replace(
                        "ORDER", f"%{self.date_order[0]}{date_match[1]}%{self.date_order[1]}"
                    )
                return time_format + _build_time_format(time_match), _parse_utc_offset(time_match)
        return None

    def _infer_date_order(self, cell: str, cells: pl.Series) -> str:
        parts = cells.str.extract_groups(f"^{_DAY_AND_MONTH}").struct.unnest()
        day_first, day_second = ((parts[group].cast(pl.Int64) > 12).any() for group in ("1", "3"))
        if day_first == day_second:
            raise DataError(
                f"{self.file} has dates like {cell!r}, where the day or the month may come first. "
                "Set `date_order: dmy` or `date_order: mdy`."
            )
        return "dmy" if day_first else "mdy"

    def _convert_local_to_utc(self, rows: pl.DataFrame) -> pl.Series:
        """Convert the `local` column of `rows` to UTC, resolving daylight saving ambiguity by `repeated_times`."""
        self.has_naive_timestamps = not (self.header_zone and self.header_zone.name)
        dataset = self.dataset
        if self.parses_dates and (rows["local"] % DAY == 0).all():
            return rows["local"]
        zone, shift = self._resolve_zone()
        if zone == "UTC":
            return rows["local"] - shift
        wall_time = (pl.col("local") - shift).cast(pl.Datetime("us")).dt
        rows = rows.with_columns(
            early=wall_time.replace_time_zone(zone, ambiguous="earliest", non_existent="null").to_physical(),
            late=wall_time.replace_time_zone(zone, ambiguous="latest", non_existent="null").to_physical(),
        )
        if (nonexistent := rows.filter(pl.col("early").is_null(), pl.col("local").is_not_null())).height:
            location = self._describe_first_row(nonexistent)
            raise DataError(f"{location} never occurred in {zone}. Check `timezone:`.")
        if (ambiguous := rows.filter(pl.col("early") != pl.col("late"))).is_empty():
            return rows["early"]
        if not dataset.repeated_times:
            raise DataError(
                f"{self._describe_first_row(ambiguous)} occurred twice in {zone}. "
                "Set `repeated_times: in-order` if the file has both in chronological order, "
                "or `repeated_times: reject`."
            )
        duplicate_keys = ("symbol", "local")
        is_ascending = pl.col("local").diff().over("symbol").sign().sum() >= 0
        is_earlier = (pl.col("row") == pl.col("row").min().over(duplicate_keys)) == is_ascending
        is_paired = (pl.len().over(duplicate_keys) == 2) & (dataset.repeated_times == "in-order")
        resolved = pl.when((pl.col("early") == pl.col("late")) | (is_paired & is_earlier)).then("early")
        return rows.select(resolved.when(is_paired).then("late")).to_series()

    def _resolve_zone(self) -> tuple[str, int]:
        """Return the IANA name of the zone of naive timestamps, and how many microseconds they are ahead of it."""
        dataset = self.dataset
        header_zone = self.header_zone
        configured_zone = parse_timezone(dataset.timezone) if dataset.timezone else None
        if header_zone and header_zone.name:
            named_zone = header_zone.name, header_zone.shift
            if configured_zone and dataset.check_stamps and not is_same_zone(configured_zone, named_zone):
                raise DataError(
                    f"The header of {self.file} says {header_zone.text}, which contradicts `timezone: "
                    f"{dataset.timezone}`. Remove `timezone:`. If the header is wrong, set `check_stamps: false`."
                )
            return configured_zone or named_zone
        if configured_zone:
            return configured_zone
        if dataset.has_utc_calendar and not header_zone:
            return "UTC", 0
        finding = f"are in {header_zone.text}, which has several meanings" if header_zone else "have no time zone"
        raise DataError(
            f"The timestamps in {self.file} {finding}. Set `timezone:` to the one that the vendor uses, "
            "such as America/New_York or UTC."
        )

    def _describe_first_row(self, rows: pl.DataFrame) -> str:
        return f"{self.file} row {rows[0, 'row']}: {format_timestamp(rows[0, 'local'])}"


def _build_time_format(time_match: re.Match[str]) -> str:
    if time_match["gap"] is None:
        return time_match["zone"]
    fields = ["%I" if time_match["half"] else "%H", "%M", *(["%S"] if time_match["seconds"] else [])]
    fraction = time_match["fraction"] or ""
    am_pm = re.sub(r"\w+", "%p", time_match["half"] or "")
    fraction_format = "%.f" if fraction.strip(".0") else fraction
    return f"{time_match['gap']}{time_match['mark'].join(fields)}{fraction_format}{am_pm}{time_match['zone']}"


def _parse_utc_offset(time_match: re.Match[str]) -> int | None:
    if not time_match["sign"]:
        return 0 if time_match["zone"].strip() else None
    return (int(time_match["hours"]) * HOUR + int(time_match["minutes"] or 0) * MINUTE) * int(f"{time_match['sign']}1")


def _is_compact_date(numbers: pl.Series) -> pl.Series:
    """Return whether each of `numbers` is a date like 20240131, with or without hours, minutes and seconds.

    Read as an epoch value, none of these lies between 1977 and 2200.
    """
    spans = [pl.first().is_between(19_000_000 * scale, 21_000_000 * scale) for scale in (1, 10**4, 10**6)]
    return numbers.cast(pl.Float64).to_frame().select(pl.any_horizontal(spans).fill_null(False)).to_series()


def _parse_numeric_timestamps(numbers: pl.Series) -> pl.DataFrame:
    """Parse `numbers` in the unit that their magnitude implies: spreadsheet days, or epoch seconds to nanoseconds."""
    number = pl.first() if numbers.dtype.is_float() else pl.first().cast(pl.Int64, strict=False)
    utc = pl.when(number >= 10**17).then(number // 1000).when(number >= 10**14).then(number)
    utc = utc.when(number >= 10**11).then(number * 1000).when(number >= 10**8).then(number * SECOND)
    seconds = pl.when(number.is_between(20_000, 80_000)).then((number + _SPREADSHEET_EPOCH) * (DAY // SECOND))
    return numbers.to_frame().select(
        utc=utc.round().cast(pl.Int64, strict=False), local=seconds.round().cast(pl.Int64) * SECOND
    )
