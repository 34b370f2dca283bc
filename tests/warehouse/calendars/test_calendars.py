from datetime import date, timedelta

import exchange_calendars
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.builders import parse_utc
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.timestamps import DAY, MINUTE, format_timestamp, to_microseconds

MINUTES = st.sampled_from([1, 5, 15, 45, 60, 240, 1440])
CODES = ["XNYS", "XHKG", "XASX"]


def make_calendar(code, minutes):
    return Dataset(files=(), interval=timedelta(minutes=minutes), calendar=code).trading_calendar


def get_slots_between(calendar, first, last):
    return np.array(calendar.get_slot_range(to_microseconds(parse_utc(first)), to_microseconds(parse_utc(last))))


@pytest.mark.parametrize(
    ("code", "day", "count", "first", "close"),
    [
        ("XNYS", "2024-03-08", 390, "14:30", "21:00"),
        ("XNYS", "2024-03-11", 390, "13:30", "20:00"),
        ("XNYS", "2024-11-29", 210, "14:30", "18:00"),
        ("XHKG", "2024-03-11", 330, "01:30", "08:00"),
    ],
)
def test_sessions_respect_daylight_saving_half_days_and_lunch_breaks(code, day, count, first, close):
    calendar = make_calendar(code, 1)
    slots = get_slots_between(calendar, day, f"{day} 23:59")
    times = format_timestamp(calendar.get_open_times(slots)[0]), format_timestamp(calendar.get_close_times(slots)[-1])
    assert (len(slots), *times) == (count, f"{day} {first}", f"{day} {close}")


def test_holiday_has_no_slots():
    assert len(get_slots_between(make_calendar("XNYS", 1), "2024-11-28", "2024-11-29")) == 0


def test_horizon_past_early_close_crosses_session_close():
    calendar = make_calendar("XNYS", 1)
    last_bars = calendar.get_slots(
        np.array([to_microseconds(parse_utc(f"2024-11-29 {time}")) for time in ("16:59", "17:00", "17:29")])
    )
    assert calendar.crosses_session_close(last_bars, 60).tolist() == [False, True, True]


@given(st.sampled_from(CODES), st.dates(date(2015, 1, 1), date(2025, 1, 1)))
def test_minute_slots_match_exchange_calendars_trading_minutes(code, day):
    calendar = make_calendar(code, 1)
    last = day + timedelta(days=4)
    expected = exchange_calendars.get_calendar(code).minutes_in_range(f"{day} 00:00", f"{last} 00:00")
    slots = get_slots_between(calendar, f"{day}", f"{last} 00:01")
    assert calendar.get_open_times(slots).tolist() == expected.as_unit("us").asi8.tolist()


@given(st.sampled_from([*CODES, "24/7"]), MINUTES, st.integers(10_000 * DAY, 20_000 * DAY))
def test_slots_partition_trading_hours(code, minutes, timestamp):
    calendar = make_calendar(code, minutes)
    slots = calendar.get_slots(np.array([timestamp]))[0] + np.arange(500)
    opens = calendar.get_open_times(slots)
    closes = calendar.get_close_times(slots)
    days = calendar.get_session_dates(slots)
    assert opens[0] <= timestamp < opens[1]
    assert (opens < closes).all()
    assert (closes[:-1] <= opens[1:]).all()
    assert (closes - opens <= minutes * MINUTE).all()
    assert (calendar.get_slots(closes - 1) == slots).all()
    starts = calendar.get_session_starts(range(slots[0], slots[-1] + 1))
    assert starts.tolist() == [slots[0] - calendar.get_session_offsets(slots)[0], *slots[1:][np.diff(days) > 0]]
    assert (
        calendar.get_first_unfinished_open(int(closes[3]))
        == calendar.get_first_unfinished_open(int(closes[4]) - 1)
        == opens[4]
    )
