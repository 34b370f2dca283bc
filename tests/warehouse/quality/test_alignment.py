from datetime import datetime, timedelta

import pytest

from helpers.vendor_files import NEW_YORK, load_bar_file, make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError

WEEK = [f"2024-02-0{day}" for day in range(5, 10)]
NEW_YORK_5M = NEW_YORK | {"interval": "5m"}


def write_sessions(directory, shift_minutes=0, extended=False, days=WEEK):
    """Write five-minute bars timestamped `shift_minutes` after their opens, with peak volume in the opening bar."""
    rows = []
    for day in days:
        for minute in range(240, 1200, 5) if extended else range(570, 960, 5):
            volume = 900 if minute == 570 else 200 if 570 < minute < 960 else 4
            rows += make_csv_rows(
                [datetime.fromisoformat(day) + timedelta(minutes=minute + shift_minutes)], volume=volume
            )
    return write_csv_file(directory, "A.csv", *rows)


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(
    ("shift_minutes", "settings", "remedy"),
    [
        (5, {}, "set `stamp: close`"),
        (0, {"stamp": "close"}, "set `stamp: open`"),
        (0, {"timezone": "UTC"}, "5h early: check `timezone:`"),
        (0, {"timezone": "America/Chicago"}, "late: check `timezone:`"),
    ],
)
def test_shifted_timestamps_raise_error_naming_setting(tmp_path, extended, shift_minutes, settings, remedy):
    with pytest.raises(DataError, match=remedy):
        load_bar_file(write_sessions(tmp_path, shift_minutes, extended), **NEW_YORK_5M | settings)


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(("shift_minutes", "stamp"), [(0, "open"), (5, "close")])
def test_correctly_declared_timestamps_produce_no_warning(tmp_path, extended, shift_minutes, stamp):
    rows, loader = load_bar_file(write_sessions(tmp_path, shift_minutes, extended), **NEW_YORK_5M, stamp=stamp)
    assert (rows.height, rows[0, "volume"], loader.warning) == (5 * 78, 900, None)


def test_single_day_of_evidence_only_warns_and_check_can_be_disabled(tmp_path):
    assert "stamp: close" in load_bar_file(write_sessions(tmp_path, 5, True, WEEK[:1]), **NEW_YORK_5M)[1].warning
    assert load_bar_file(write_sessions(tmp_path, 5), **NEW_YORK_5M, check_stamps=False)[0].height == 5 * 77


def test_whole_days_starting_one_bar_after_midnight_produce_warning(tmp_path):
    assert (
        "stamp: close"
        in load_bar_file(write_csv_file(tmp_path, "A.csv", *make_csv_rows(make_timestamps("2024-01-01 00:15", 96))))[
            1
        ].warning
    )


@pytest.mark.parametrize(("peak", "expects_warning"), [(0, False), (1, True)])
def test_volume_peak_off_the_hour_produces_warning(tmp_path, peak, expects_warning):
    times = make_timestamps("2024-01-01", 21_000, minutes=1)
    rows = [make_csv_rows([time], volume=30 if index % 60 == peak else 10)[0] for index, time in enumerate(times)]
    assert bool(load_bar_file(write_csv_file(tmp_path, "A.csv", *rows), interval="1m")[1].warning) == expects_warning


@pytest.mark.parametrize(("minutes", "cause"), [(60, "cannot give 15m bars. Set `interval: 1h`"), (10, "not divide")])
def test_file_interval_incompatible_with_dataset_interval_is_rejected(tmp_path, minutes, cause):
    with pytest.raises(DataError, match=cause):
        load_bar_file(write_csv_file(tmp_path, "A.csv", *make_csv_rows(make_timestamps("2024-01-01", 9, minutes))))


def test_day_with_longer_interval_is_rejected(tmp_path):
    rows = make_csv_rows(make_timestamps("2024-02-05 09:30", 390, 1) + make_timestamps("2024-02-06 09:30", 130, 3))
    accepted_rows, loader = load_bar_file(write_csv_file(tmp_path, "A.csv", *rows), **NEW_YORK, interval="1m")
    assert accepted_rows.height == 390
    assert loader.rejects["reason"].to_list() == ["day of another interval"] * 130
