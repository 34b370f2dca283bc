import pytest

from helpers.builders import parse_utc
from helpers.vendor_files import NEW_YORK, load_bar_file, make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError

FX = {"timezone": "America/New_York", "open": "17:00", "days": "sun-thu"}
WEEKLY = {"interval": "1w", "calendar": "XNYS"}


def load_opens(root, times, time_header="ts", **settings):
    """Return the open timestamps of the accepted bars of a file with `times`."""
    path = write_csv_file(root, "A.csv", *make_csv_rows(times), header=f"{time_header},open,high,low,close,volume")
    rows, _ = load_bar_file(path, **settings)
    return rows["ts"].to_list() if rows.height else []


@pytest.mark.parametrize(
    ("time", "settings", "expected_open"),
    [
        ("2024-06-03", {"interval": "1d", "calendar": FX}, "2024-06-02 21:00"),
        ("2024-06-03 21:00Z", {"interval": "1d", "calendar": FX}, "2024-06-03 21:00"),
        ("2024-06-03 21:00Z", {"interval": "1d", "calendar": FX, "stamp": "close"}, "2024-06-02 21:00"),
        ("2024-06-03 20:00Z", {"interval": "1d", "calendar": FX}, None),
        ("2024-01-15", WEEKLY, "2024-01-16 14:30"),
        ("2024-01-14", WEEKLY, "2024-01-16 14:30"),
        ("2024-01-17", WEEKLY, None),
        ("2024-03-28", WEEKLY | {"stamp": "close"}, "2024-03-25 13:30"),
        ("2024-01-15", {"interval": "1w"}, "2024-01-15 00:00"),
        ("2024-01-15", {"interval": "1w", "stamp": "close"}, "2024-01-08 00:00"),
        ("2024-01-18", {"interval": "1w"}, None),
        ("2024-01-14", {"interval": "1w", "calendar": "XSAU"}, "2024-01-14 07:00"),
        ("2024-01-16 09:00", NEW_YORK | {"interval": "1h", "grid": "clock"}, "2024-01-16 14:30"),
        ("2024-01-16 11:00", NEW_YORK | {"interval": "1h", "grid": "clock", "stamp": "close"}, "2024-01-16 15:00"),
    ],
)
def test_bar_opens_at_its_slot_or_is_rejected(tmp_path, time, settings, expected_open):
    assert load_opens(tmp_path, [time], **settings) == ([parse_utc(expected_open)] if expected_open else [])


def test_hours_on_the_clock_need_the_grid_setting_only_for_intraday_bars(tmp_path):
    times = [time for day in (1, 2) for time in make_timestamps(f"2024-05-0{day} 09:00", 7, 60)]
    assert len(load_opens(tmp_path, times, interval="1d", **NEW_YORK)) == 14
    with pytest.raises(DataError, match="grid: clock"):
        load_opens(tmp_path, times, interval="1h", **NEW_YORK)


@pytest.mark.parametrize(
    ("first_time", "count", "settings"),
    [
        ("10:00", 7, NEW_YORK | {"interval": "1d"}),
        ("17:00", 23, {"interval": "1h", "calendar": "CMES", "timezone": "America/New_York"}),
    ],
)
def test_shifted_hourly_bars_raise(tmp_path, first_time, count, settings):
    days = (2, 3, 4, 5, 6, 9, 10, 11, 12, 13)
    times = [time for day in days for time in make_timestamps(f"2024-06-{day:02} {first_time}", count, 60)]
    with pytest.raises(DataError, match="check_stamps"):
        load_opens(tmp_path, times, **settings)


@pytest.mark.parametrize(
    ("time", "calendar", "remedy"), [("2045-06-03 02:00Z", "XSHG", "until: "), ("2019-06-03 08:00Z", "XSAU", "since: ")]
)
def test_bar_outside_the_calendar_bounds_raises_until_it_is_excluded(tmp_path, time, calendar, remedy):
    times = ["2024-06-03 07:00Z" if calendar == "XSAU" else "2024-06-03 02:00Z", time]
    with pytest.raises(DataError, match=remedy):
        load_opens(tmp_path, times, calendar=calendar)
    assert len(load_opens(tmp_path, times, calendar=calendar, since="2024-01-01", until="2025-01-01")) == 1


@pytest.mark.parametrize(
    ("time_header", "expected_open"),
    [
        ("Gmt time", "10:00"),
        ("Time (ET)", "14:00"),
        ("timestamp_jst", "01:00"),
        ("Date (Europe/London)", "09:00"),
        ("Time UTC+05:30", "04:30"),
    ],
)
def test_zone_in_the_header_is_applied(tmp_path, time_header, expected_open):
    opens = load_opens(tmp_path, ["2024-06-03 10:00"], time_header, calendar="CMES")
    assert opens == [parse_utc(f"2024-06-03 {expected_open}")]


@pytest.mark.parametrize(("time_header", "settings"), [("Time (CST)", {}), ("Gmt time", {"timezone": "Asia/Tokyo"})])
def test_ambiguous_or_contradicted_header_zone_raises(tmp_path, time_header, settings):
    with pytest.raises(DataError, match="`timezone:"):
        load_opens(tmp_path, ["2024-06-03 10:00"], time_header, **settings)
