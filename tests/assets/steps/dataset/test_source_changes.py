"""Conflicts between source rows, lost history, and what a failed run reports."""

import pytest

from helpers.builders import build_assets
from helpers.vendor_files import build_dataset, configure_dataset, make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError

TIMESTAMPS = make_timestamps("2024-01-01", 20)
ROWS = make_csv_rows(TIMESTAMPS)


def format_high_volume_row(index):
    return f"{TIMESTAMPS[index]},100,101,100,101,50"


@pytest.mark.parametrize("index", [0, 7, 19])
def test_correction_with_less_volume_stops_the_run_and_both_rows_can_be_queried(tmp_path, index):
    write_csv_file(tmp_path, "data/A-2024-01.csv", *ROWS[:index], format_high_volume_row(index), *ROWS[index + 1 :])
    write_csv_file(tmp_path, "data/A-2024-02.csv", ROWS[index])
    workspace = configure_dataset(tmp_path)
    with pytest.raises(DataError, match=rf"01\.csv row {index + 2} and data/A-2024-02\.csv row 2 .*on_conflict"):
        build_assets(workspace)
    assert workspace.sql("SELECT row FROM d.rejects ORDER BY file")["row"].to_list() == [index + 2, 2]


def test_on_conflict_selects_the_winner(tmp_path):
    for name, close, volume in (("a", 101, 5), ("b", 102, 9), ("c", 103, 1)):
        write_csv_file(tmp_path, f"data/{name}.csv", *make_csv_rows(TIMESTAMPS[:1], close, volume), ROWS[1])
    with pytest.raises(DataError, match="disagree"):
        build_dataset(tmp_path, symbol="A")
    for policy, close in (("first-file", 101), ("more-volume", 102), ("last-file", 103)):
        workspace = build_dataset(tmp_path, symbol="A", on_conflict=policy)
        assert workspace.table("d.bars")["close"].to_list() == [close, 100]
        assert workspace.table("d.rejects")["reason"].to_list() == ["disagrees with another row"] * 2


@pytest.mark.parametrize("later_file", ["data/a.csv", "data/z.csv", None])
def test_unfinished_bar_is_replaced_by_its_complete_row(tmp_path, later_file):
    later_rows = [format_high_volume_row(9), *ROWS[10:]]
    write_csv_file(tmp_path, "data/m.csv", *ROWS[:10], *([] if later_file else later_rows))
    if later_file:
        write_csv_file(tmp_path, later_file, *later_rows)
    workspace = build_dataset(tmp_path, symbol="A")
    assert workspace.table("d.bars")["close"].to_list() == [100] * 9 + [101] + [100] * 10
    assert workspace.table("d.rejects")["file", "row", "reason"].rows() == [("data/m.csv", 11, "unfinished bar")]


def test_files_of_two_intervals_conflict_only_if_their_values_differ(tmp_path):
    write_csv_file(tmp_path, "data/A-15m.csv", *ROWS)
    hours = make_timestamps("2024-01-01", 5, 60)
    write_csv_file(tmp_path, "data/A-1h.csv", *make_csv_rows(hours, volume=20))
    assert build_dataset(tmp_path, interval="1h").table("d.bars")["volume"].to_list() == [20] * 5
    write_csv_file(tmp_path, "data/A-1h.csv", *make_csv_rows(hours, 101, 20))
    with pytest.raises(DataError, match=r"15m\.csv row 2 and data/A-1h\.csv row 2"):
        build_dataset(tmp_path, interval="1h")


@pytest.mark.parametrize("consent", [{"allow_shrink": True}, {"since": "2024-01-01 01:15"}])
def test_rolling_file_keeps_published_bars_until_the_user_consents(tmp_path, consent):
    write_csv_file(tmp_path, "data/A.csv", *ROWS[:15])
    workspace = build_dataset(tmp_path)
    published_bars = workspace.table("d.bars")
    write_csv_file(tmp_path, "data/A.csv", *ROWS[5:])
    for _ in range(2):
        with pytest.raises(DataError, match=r"lost 5 .* A from 2024-01-01 00:00 to 2024-01-01 01:00"):
            build_assets(workspace)
    assert workspace.table("d.bars").equals(published_bars)
    assert build_dataset(tmp_path, **consent).table("d.bars").height == 15


def test_rows_may_move_to_another_file(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *ROWS[:15])
    build_dataset(tmp_path)
    write_csv_file(tmp_path, "data/A.csv", *ROWS[5:])
    write_csv_file(tmp_path, "data/A-2024.csv", *ROWS[:5])
    assert build_dataset(tmp_path).table("d.bars").height == 20


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2024-01-01,1,1,1,x,5", "missing or infinite value.*column 'close'"),
        ("2024-01-01,1,1,1,1,", "column 'volume'.*volume: none"),
        ("2024-01-01,1,1,-37,1,5", "negative price.*column 'low'"),
        ("2024-01-01 10:00 EST,1,1,1,1,5", "unreadable time.*column 'ts'"),
    ],
)
def test_invalid_file_is_reported_with_its_column_and_its_rows_can_be_queried(tmp_path, row, cause):
    write_csv_file(tmp_path, "data/A.csv", *ROWS)
    write_csv_file(tmp_path, "data/B.csv", row, row)
    workspace = configure_dataset(tmp_path)
    with pytest.raises(DataError, match=cause) as raised:
        build_assets(workspace)
    assert "`exclude:`" in str(raised.value)
    assert workspace.table("d.rejects")["file", "row"].rows() == [("data/B.csv", 2), ("data/B.csv", 3)]


def test_short_file_without_a_readable_timestamp_fails_despite_low_reject_rate(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *ROWS)
    write_csv_file(tmp_path, "data/B.csv", "yesterday,1,1,1,1,5")
    with pytest.raises(DataError, match=r"1 of 1 rows of data/B\.csv"):
        build_dataset(tmp_path)


def test_price_outliers_count_towards_max_rejected(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *ROWS[:9], *make_csv_rows(TIMESTAMPS[9:10], 10_000), *ROWS[10:])
    with pytest.raises(DataError, match=r"1 of 20 rows .*price outlier.*row 11"):
        build_dataset(tmp_path, max_rejected=0.01)
