"""Inference of `calendar`, `timezone`, `stamp` and `grid` from a sample of bars. Ambiguity raises a DataError."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from purgeline.warehouse.calendars.exchange import ExchangeCalendar
from purgeline.warehouse.calendars.local_time import compute_weekdays, to_local_times
from purgeline.warehouse.calendars.schedule import (
    clip_to_exchange_bounds,
    get_exchange_class,
    list_exchange_classes,
    list_session_lengths,
)
from purgeline.warehouse.calendars.settings import ALWAYS_OPEN, WEEKDAYS_OPEN, CustomCalendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.calendar_fit import BarSample, CalendarFit, Interpretation, measure_fit
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.quality.alignment import detect_exchange_misalignment
from purgeline.warehouse.timestamps import DAY, HOUR, MINUTE, WEEK, to_datetime

_NEW_YORK = "America/New_York"
_US_REGULAR_HOURS = "XNYS"
_US_EXTENDED_HOURS = CustomCalendar(timezone=_NEW_YORK, open="04:00", close="20:00", days="mon-fri", holidays="XNYS")
_FX = CustomCalendar(timezone=_NEW_YORK, open="17:00", days="sun-thu")
# These are tried first, and each stands for the other calendars that have the same sessions in the sample.
_COMMON_CALENDARS = (WEEKDAYS_OPEN, _US_REGULAR_HOURS, _FX, "CMES")
# The zones in which a market that never closes may start its day.
_DAY_START_ZONES = ("UTC", _NEW_YORK, "Europe/London")
_CALENDAR_REMEDY = (
    "Set `calendar:` to an exchange code such as XLON, to 24/5 or 24/7, or to a custom calendar like "
    '`{timezone: Europe/Paris, open: "08:00", close: "22:00", days: mon-fri}`.'
)


@dataclass(frozen=True)
class CalendarInference:
    """Infers the settings of `sample` that `provided` does not set explicitly."""

    sample: BarSample
    provided: Dataset

    def infer_interpretation(self) -> Interpretation:
        """Return the interpretation that the sample shows. Raise DataError if it shows several or none."""
        if self._is_provided("calendar"):
            return self._interpret_on_calendar(self.provided.calendar)
        if self._is_always_open():
            return self._interpret_as_always_open()
        fit = self._find_common_fit() or self._choose_fit(self._find_exact_fits(self._list_exchanges()))
        if fit := fit or self._find_us_fit():
            return fit.interpretation
        if self._has_closures():
            file = self.sample.file
            raise DataError(f"The market in {file} closes, but its bars fit no known calendar. {_CALENDAR_REMEDY}")
        return self._interpret_as_always_open()

    def _is_provided(self, key: str) -> bool:
        return key in self.provided.model_fields_set

    def _is_always_open(self) -> bool:
        """Return whether the bars include Saturdays, or cover every hour of a span that has none."""
        sample = self.sample
        timestamps = sample.get_timestamps(self.provided.timezone)
        weekdays = compute_weekdays(timestamps // DAY)
        if sample.interval == WEEK:
            # Weeks that no closure separates open at the previous close.
            gap = np.median(np.abs(sample.open[1:] - sample.close[:-1]))
            is_week_boundary = np.isin(weekdays, [0, 6] if self.provided.stamp == "close" else [0])
            return bool(is_week_boundary.all() and gap <= 0.03 * np.median(sample.high - sample.low))
        if sample.interval == DAY:
            return len(np.unique(weekdays)) == 7 and bool(np.bincount(weekdays).min() > 0.03 * len(weekdays))
        # Friday evening in America is early Saturday in UTC.
        if np.mean((weekdays == 5) & (timestamps % DAY >= 6 * HOUR)) > 0.03:
            return not self._has_closures() or len(np.unique(weekdays)) == 7
        return len(np.unique(timestamps % DAY // HOUR)) == 24 and not self._has_closures()

    def _has_closures(self) -> bool:
        """Return whether the bars skip Saturday noon or, on three days or more, three hours of every day."""
        sample = self.sample
        times = sample.times
        if sample.interval == WEEK:
            return True
        last_saturday_noons = (times[1:] - 2 * DAY - 12 * HOUR) // WEEK * WEEK + 2 * DAY + 12 * HOUR
        skips_saturday = (times[:-1] + sample.interval < last_saturday_noons) & (np.diff(times) > DAY)
        times_of_day = np.unique(times % DAY)
        longest_pause = np.diff(times_of_day, append=times_of_day[0] + DAY).max()
        skips_nights = len(np.unique(times // DAY)) >= 3 and longest_pause >= 3 * HOUR + sample.interval
        return bool(skips_saturday.any() or (skips_nights and sample.interval < DAY))

    def _interpret_as_always_open(self) -> Interpretation:
        """Return 24/7, or a custom calendar if long bars consistently start at another time than midnight UTC."""
        sample = self.sample
        timezone = self.provided.timezone or ("UTC" if sample.is_naive else None)
        timestamps = sample.get_timestamps(timezone)
        stamp = self.provided.stamp
        step = min(sample.interval, DAY)
        if step > HOUR and np.mean(timestamps % step == 0) < 0.9:
            for zone in _DAY_START_ZONES:
                offsets, counts = np.unique(to_local_times(timestamps, zone) % step, return_counts=True)
                if counts.max() >= 0.98 * len(timestamps) and not (offset := offsets[counts.argmax()]) % MINUTE:
                    calendar = CustomCalendar(timezone=zone, open=f"{to_datetime(offset):%H:%M}")
                    return Interpretation(calendar, timezone, stamp)
        return Interpretation(ALWAYS_OPEN, timezone, stamp)

    def _interpret_on_calendar(self, calendar: str | CustomCalendar) -> Interpretation:
        sample = self.sample
        timezone = self.provided.timezone or ("UTC" if sample.is_naive and self.provided.has_utc_calendar else None)
        if calendar != ALWAYS_OPEN and self._is_covered(calendar):
            if fit := self._choose_fit(self._find_exact_fits([calendar])) or self._find_partial_fit(calendar):
                return fit.interpretation
            if sample.is_naive and not sample.has_dates and not timezone:
                raise self._make_timezone_error(f"fit {calendar} in none of the usual zones")
        return Interpretation(calendar, timezone, self.provided.stamp, self.provided.grid)

    def _iter_interpretations(self, calendar: str | CustomCalendar) -> Iterator[Interpretation]:
        """Yield the candidate interpretations on `calendar`, the defaults first."""
        sample = self.sample
        zones: Sequence[str | None] = [self.provided.timezone]
        if sample.is_naive and not sample.has_dates and not self.provided.timezone:
            local_zone = _get_zone(calendar)
            zones = list(dict.fromkeys([local_zone, "UTC", _NEW_YORK if "America" in local_zone else "UTC"]))
        stamps: Sequence[Literal["open", "close"]] = ["open", "close"]
        grids: Sequence[Literal["session", "clock"]] = ["session", "clock"]
        if self._is_provided("stamp"):
            stamps = [self.provided.stamp]
        if self._is_provided("grid") or sample.interval >= DAY or sample.interval == MINUTE:
            grids = [self.provided.grid]
        for zone, grid, stamp in product(zones, grids, stamps):
            yield Interpretation(calendar, zone, stamp, grid)

    def _find_exact_fits(self, calendars: Iterable[str | CustomCalendar]) -> list[CalendarFit]:
        fits = (
            measure_fit(self.sample, interpretation)
            for calendar in calendars
            for interpretation in self._iter_interpretations(calendar)
        )
        return [fit for fit in fits if fit.is_exact]

    def _find_common_fit(self) -> CalendarFit | None:
        """Return the best exact fit of `_COMMON_CALENDARS`, or of an exchange that explains most of its empty slots."""
        if not (fits := self._find_exact_fits(filter(self._is_covered, _COMMON_CALENDARS))):
            return None
        best = min(fits, key=lambda fit: fit.mismatch_count)
        # Christmas, New Year and Good Friday are 1.2% of the weekdays. One missing day is some exchange's holiday.
        if best.missing_count > max(1, 0.012 * len(self.sample.times)):
            exchange_fits = self._find_exact_fits(self._list_exchanges())
            if better_fits := [fit for fit in exchange_fits if 2 * fit.missing_count < best.missing_count]:
                return self._choose_fit(better_fits)
        return self._choose_fit([fit for fit in fits if fit.interpretation.calendar == best.interpretation.calendar])

    def _choose_fit(self, fits: Sequence[CalendarFit]) -> CalendarFit | None:
        """Return the first of `fits` with the fewest mismatches. Raise DataError if another differs from it."""
        if not fits:
            return None
        sample = self.sample
        best = min(fits, key=lambda fit: fit.mismatch_count)
        tied_fits = [fit for fit in fits if fit.mismatch_count == best.mismatch_count]
        if len(calendars := list(dict.fromkeys(str(fit.interpretation.calendar) for fit in tied_fits))) > 1:
            raise DataError(
                f"The bars in {sample.file} fit several exchanges: {', '.join(calendars)}. Set `calendar:` to one."
            )
        for fit in tied_fits:
            if np.array_equal(fit.alignment.opens, best.alignment.opens):
                continue
            if fit.interpretation.timezone != best.interpretation.timezone:
                raise self._make_timezone_error(f"fit {best.interpretation.timezone} and {fit.interpretation.timezone}")
            if fit.interpretation.stamp != best.interpretation.stamp and not self._has_opening_bars(best):
                raise DataError(
                    f"The timestamps in {sample.file} fit {calendars[0]} as either the open or the close of each bar. "
                    "Set `stamp: open` or `stamp: close`, as the vendor documents."
                )
        return best

    def _has_opening_bars(self, fit: CalendarFit) -> bool:
        """Return whether intraday rows at the open have a price range and peak volume, unlike an auction's row."""
        sample = self.sample
        rows = np.flatnonzero(np.isin(fit.alignment.opens[:-1], fit.calendar.schedule.opens))
        is_opening_bar = (sample.high[rows] > sample.low[rows]) & (sample.volume[rows] > sample.volume[rows + 1])
        return sample.interval < DAY and int(is_opening_bar.sum()) > len(rows) / 2

    def _find_partial_fit(self, calendar: str | CustomCalendar) -> CalendarFit | None:
        """Return a fit of bars that are sparse or include other hours, which the timestamp checks do not contradict."""
        fits_by_zone: dict[bytes, CalendarFit] = {}
        for interpretation in self._iter_interpretations(calendar):
            fit = measure_fit(self.sample, interpretation)
            # With extended hours, 40% of the bars are in the regular session.
            if fit.accepted_share >= 0.33 and not self._is_misaligned(fit):
                fits_by_zone.setdefault(self.sample.get_timestamps(interpretation.timezone).tobytes(), fit)
        fits = list(fits_by_zone.values())
        if len(fits) > 1:
            fits = [fit for fit in fits if self._has_session_volume(fit)]
        if len(fits) > 1:
            raise self._make_timezone_error(
                f"fit {fits[0].interpretation.timezone} and {fits[1].interpretation.timezone}"
            )
        return fits[0] if fits else None

    def _find_us_fit(self) -> CalendarFit | None:
        """Return a fit of intraday bars within US extended hours: those hours if the bars fill them, else XNYS."""
        sample = self.sample
        if sample.interval >= DAY or not self._is_covered(_US_REGULAR_HOURS):
            return None
        if fit := self._choose_fit(self._find_exact_fits([_US_EXTENDED_HOURS])):
            return fit
        if not (fit := self._find_partial_fit(_US_REGULAR_HOURS)) or not self._has_session_volume(fit):
            return None
        interpretation = fit.interpretation
        extended = measure_fit(
            sample, Interpretation(_US_EXTENDED_HOURS, interpretation.timezone, interpretation.stamp)
        )
        if extended.alignment.is_in_session.mean() < 0.99:
            return None
        day_count = len(np.unique(extended.calendar.get_session_dates(extended.alignment.slots)))
        return extended if day_count >= 5 and fit.accepted_share < 0.75 < extended.accepted_share else fit

    def _is_misaligned(self, fit: CalendarFit) -> bool:
        if self.sample.interval >= DAY:
            return fit.accepted_share < 0.95
        opens = fit.alignment.opens
        daily_calendar = ExchangeCalendar(fit.calendar.schedule, DAY)
        return bool(
            detect_exchange_misalignment(opens, np.zeros_like(opens), self.sample.volume, fit.calendar, daily_calendar)
        )

    def _has_session_volume(self, fit: CalendarFit) -> bool:
        """Return whether nearly all bars are in the session, or those that are have twice the volume of the others."""
        volume = self.sample.volume
        is_in_session = fit.alignment.is_in_session
        if is_in_session.mean() >= 0.85:
            return True
        return bool(np.median(volume[is_in_session]) > 2 * np.median(volume[~is_in_session]))

    def _list_exchanges(self) -> list[str]:
        """Return the exchanges, other than `_COMMON_CALENDARS`, whose schedule is worth building for the sample."""
        sample = self.sample
        codes = [code for code in list_exchange_classes() if code not in _COMMON_CALENDARS and self._is_covered(code)]
        if sample.interval >= DAY:
            return codes if self._has_closures() else []
        starts = np.flatnonzero(np.diff(sample.times, prepend=0) > 3 * HOUR + sample.interval)
        length = np.median(sample.times[np.r_[starts[1:] - 1, -1]] - sample.times[starts])
        tolerance = sample.interval + 20 * MINUTE
        return [code for code in codes if any(abs(length - other) <= tolerance for other in list_session_lengths(code))]

    def _is_covered(self, calendar: str | CustomCalendar) -> bool:
        """Return whether `calendar` knows the sessions of every date in the sample."""
        code = calendar.holidays if isinstance(calendar, CustomCalendar) else calendar
        days = tuple((self.sample.times[[0, -1]] // DAY).tolist())
        return code is None or clip_to_exchange_bounds(get_exchange_class(code), *days) == days

    def _make_timezone_error(self, finding: str) -> DataError:
        return DataError(
            f"The timestamps in {self.sample.file} have no time zone, and {finding}. "
            "Set `timezone:` to the one that the vendor uses, such as Europe/London or UTC."
        )


def _get_zone(calendar: str | CustomCalendar) -> str:
    return calendar.timezone if isinstance(calendar, CustomCalendar) else str(get_exchange_class(calendar).tz)
