import os
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from helpers.builders import parse_utc
from helpers.vendor_files import NEW_YORK, build_dataset, make_csv_rows, make_timestamps, write_csv_file
from purgeline.assets.study.session_lengths import require_constant_session_length
from purgeline.assets.study.slot_conversion import to_slot_count
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.timestamps import to_microseconds

FX = {"timezone": "America/New_York", "open": "17:00", "days": "sun-thu"}


def make_calendar(**settings):
    return validate_settings(Dataset, {"files": (), "interval": "1m"} | settings).trading_calendar


def get_slots(calendar, *times):
    return calendar.get_slots(np.array([to_microseconds(parse_utc(time)) for time in times]))


def test_unfinished_bar_stays_excluded_in_a_copy_until_the_content_changes(tmp_path):
    rows = make_csv_rows(make_timestamps("2024-01-01 09:30", 4))
    path = write_csv_file(tmp_path / "original", "data/A.csv", *rows[:3])
    os.utime(path, (0, parse_utc("2024-01-01 10:07").timestamp()))
    assert build_dataset(tmp_path / "original").table("d.bars").height == 2
    copy = tmp_path / "copy"
    shutil.copytree(tmp_path / "original", copy, copy_function=shutil.copy, ignore=shutil.ignore_patterns(".purgeline"))
    assert build_dataset(copy).table("d.rejects")["row", "reason"].rows() == [(4, "unfinished bar")]
    path = write_csv_file(copy, "data/A.csv", *rows)
    assert build_dataset(copy).table("d.bars").height == 4
    os.utime(path, (0, parse_utc("2024-01-01 10:20").timestamp()))
    assert build_dataset(copy).table("d.bars").height == 4


def test_clock_hours_resample_to_days_and_days_to_weeks(tmp_path):
    days = [datetime(2024, 1, day, tzinfo=UTC).date() for day in (16, 17, 18, 19, 22)]
    times = [time for day in days for time in (f"{day} 09:30:00", *make_timestamps(f"{day} 10:00", 6, 60))]
    write_csv_file(tmp_path, "data/A.csv", *(make_csv_rows([time], 100 + row)[0] for row, time in enumerate(times)))
    daily_bars = build_dataset(tmp_path, interval="1d", **NEW_YORK).table("d.bars")
    assert daily_bars["close"].to_list() == [106, 113, 120, 127, 134]
    assert daily_bars[1, "ts"] == parse_utc("2024-01-16 14:30") + timedelta(days=1)
    weekly_bars = build_dataset(tmp_path, interval="1w", **NEW_YORK).table("d.bars")
    assert weekly_bars["ts", "open", "close", "volume"].rows() == [(parse_utc("2024-01-16 14:30"), 100, 127, 140)]


def test_weekly_horizon_counts_weeks():
    assert to_slot_count("4w", make_calendar(interval="1w"), "horizons") == 4


def test_session_length_is_that_of_its_date():
    calendar = make_calendar(calendar="XTKS")
    slots = get_slots(calendar, "2023-06-01 00:00", "2024-11-01 00:00", "2024-11-05 00:00")
    assert calendar.get_session_lengths(slots).tolist() == [300, 300, 330]
    assert to_slot_count("1d", make_calendar(calendar="XTKS", until="2024-01-01"), "horizons") == 300
    span = [to_microseconds(parse_utc(day)) for day in ("2024-10-01", "2024-12-01")]
    with pytest.raises(DataError, match="until: 2024-11-02"):
        require_constant_session_length(("1d",), calendar, *span)


def test_half_day_has_the_regular_session_length():
    calendar = make_calendar(calendar="XNYS")
    assert calendar.get_session_lengths(get_slots(calendar, "2024-11-29 15:00")).tolist() == [390]


def test_fx_horizon_crosses_a_close_only_before_the_weekend():
    calendar = make_calendar(calendar=FX, interval="1h")
    slots = get_slots(calendar, "2024-06-06 20:00", "2024-06-07 20:00")
    assert calendar.crosses_session_close(slots, 1).tolist() == [False, True]


@pytest.mark.parametrize("change", [{"open": 1020}, {"days": "sunday"}, {"timezone": "Mars"}, {"opens": "17:00"}])
def test_invalid_custom_calendar_names_its_key(change):
    with pytest.raises(DataError, match=f"calendar: {next(iter(change))}"):
        make_calendar(calendar=FX | change)
