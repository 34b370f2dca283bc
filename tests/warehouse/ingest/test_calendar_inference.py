from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from helpers.builders import parse_utc
from helpers.vendor_files import load_bar_file, make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.settings_inference import infer_dataset_settings

FX = {"timezone": "America/New_York", "open": "17:00", "days": "sun-thu"}
EXTENDED = {"timezone": "America/New_York", "open": "04:00", "close": "20:00", "days": "mon-fri", "holidays": "XNYS"}


def list_days(first, count, weekdays=range(5), holidays=()):
    """Return those of the `count` dates from `first` that fall on `weekdays` and are not `holidays`."""
    days = (datetime.fromisoformat(first).date() + timedelta(days=offset) for offset in range(count))
    return [str(day) for day in days if day.weekday() in weekdays and str(day) not in holidays]


def repeat_daily(days, first_time, count, minutes):
    return [time for day in days for time in make_timestamps(f"{day} {first_time}", count, minutes)]


def add_offset(times, zone):
    return [datetime.fromisoformat(time).replace(tzinfo=ZoneInfo(zone)).isoformat() for time in times]


def infer_settings(root, times, **provided):
    write_csv_file(root, "A.csv", *make_csv_rows(times))
    return infer_dataset_settings(root, ["A.csv"], provided).settings


# Both spans include a change of daylight saving time.
WEEKDAYS = list_days("2024-03-04", 12)
SUNDAY_TO_THURSDAY = list_days("2024-03-03", 12, (6, 0, 1, 2, 3))
CME_TIMES = repeat_daily(SUNDAY_TO_THURSDAY, "17:00", 46, 30)
LONDON_DAYS = list_days("2024-04-29", 40, holidays=("2024-05-06", "2024-05-27"))
CLOCK_HOURS = [time for day in WEEKDAYS for time in (f"{day} 09:30", *make_timestamps(f"{day} 10:00", 6, 60))]


@pytest.mark.parametrize(
    ("times", "provided", "expected", "first_open"),
    [
        (CME_TIMES, {}, {"calendar": "CMES", "timezone": "America/Chicago"}, "2024-03-03 23:00"),
        (CME_TIMES, {"calendar": "CMES"}, {"timezone": "America/Chicago"}, "2024-03-03 23:00"),
        (repeat_daily(SUNDAY_TO_THURSDAY, "17:00", 24, 60), {}, {"calendar": FX}, "2024-03-03 22:00"),
        (
            add_offset(repeat_daily(SUNDAY_TO_THURSDAY, "17:00", 1, 0), "America/New_York"),
            {},
            {"calendar": FX, "stamp": "open"},
            "2024-03-03 22:00",
        ),
        (
            add_offset(repeat_daily(WEEKDAYS, "17:00", 1, 0), "America/New_York"),
            {},
            {"calendar": FX, "stamp": "close"},
            "2024-03-03 22:00",
        ),
        (
            make_timestamps("2024-03-01 16:00", 20, 1440),
            {},
            {"calendar": {"timezone": "UTC", "open": "16:00"}},
            "2024-03-01 16:00",
        ),
        (repeat_daily(WEEKDAYS, "04:00", 32, 30), {}, {"calendar": EXTENDED}, "2024-03-04 09:00"),
        (repeat_daily(WEEKDAYS, "00:00", 24, 60), {}, {"calendar": "24/5", "timezone": "UTC"}, "2024-03-04 00:00"),
        (CLOCK_HOURS, {}, {"calendar": "XNYS", "grid": "clock", "interval": "1h"}, "2024-03-04 14:30"),
        (
            repeat_daily(LONDON_DAYS, "08:00", 17, 30),
            {},
            {"calendar": "XLON", "timezone": "Europe/London"},
            "2024-04-29 07:00",
        ),
        (list_days("2024-07-01", 30, holidays=["2024-07-04"]), {}, {"calendar": "XNYS"}, "2024-07-01 13:30"),
        (list_days("2024-03-01", 22, [4]), {}, {"interval": "1w", "stamp": "close"}, "2024-02-26 00:00"),
    ],
)
def test_inferred_settings_load_every_bar(tmp_path, times, provided, expected, first_open):
    settings = infer_settings(tmp_path, times, **provided)
    assert {key: settings[key] for key in expected} == expected
    rows, loader = load_bar_file(tmp_path / "A.csv", **settings)
    assert (rows[0, "ts"], rows.height, loader.warning) == (parse_utc(first_open), len(times), None)


def test_auction_row_before_close_stamps_is_not_a_bar(tmp_path):
    times = sorted(repeat_daily(WEEKDAYS, "09:30", 25, 5) + repeat_daily(WEEKDAYS, "13:05", 24, 5))
    settings = infer_settings(tmp_path, times, calendar="XSHG")
    assert (settings["timezone"], settings["stamp"]) == ("Asia/Shanghai", "close")
    rows, _ = load_bar_file(tmp_path / "A.csv", **settings)
    assert (rows.height, rows[0, "row"], rows[0, "ts"]) == (480, 3, parse_utc("2024-03-04 01:30"))
    with pytest.raises(DataError, match="stamp: close"):
        load_bar_file(tmp_path / "A.csv", **settings | {"stamp": "open"})


@pytest.mark.parametrize(
    ("times", "provided", "setting"),
    [
        (repeat_daily(WEEKDAYS, "09:30", 14, 30), {}, "stamp"),
        (repeat_daily(WEEKDAYS, "03:00", 17, 30), {"calendar": "XLON"}, "timezone"),
        (repeat_daily(list_days("2024-04-29", 40, holidays=["2024-05-01"]), "09:00", 17, 30), {}, "calendar"),
        (add_offset(repeat_daily(WEEKDAYS, "02:00", 6, 30), "UTC"), {}, "calendar"),
        (list_days("2024-03-03", 60, [6]), {}, "stamp"),
    ],
)
def test_ambiguous_bars_raise_and_name_the_setting(tmp_path, times, provided, setting):
    with pytest.raises(DataError, match=f"Set `{setting}:"):
        infer_settings(tmp_path, times, **provided)
