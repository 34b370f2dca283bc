import hashlib
import math
import os
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.builders import build_assets, configure_workspace, make_bar_series, parse_utc
from helpers.vendor_files import (
    HEADER,
    NEW_YORK,
    build_dataset,
    configure_dataset,
    get_check_warnings,
    make_csv_rows,
    make_timestamps,
    write_csv_file,
)
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest import archives
from purgeline.warehouse.lineage.dataset_snapshot import StoredDatasetSnapshot
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import to_microseconds
from purgeline.workspace.graph import WorkspaceGraph


def get_month_digests(workspace):
    return {
        month: part
        for block in BlockStore(workspace.root).read_manifest("d/bars").blocks
        for month, part in block.parts.items()
    }


def test_epoch_unit_and_header_may_differ_between_files(tmp_path):
    header = "open_time,open,high,low,close,volume,close_time,quote_volume,count,taker_buy_volume,x,ignore"
    write_csv_file(tmp_path, "data/A-1m-2024-12.csv", "1735689540000,1,1,1,1,5,1735689599999,6,7,2,3,0", header=None)
    write_csv_file(
        tmp_path, "data/A-1m-2025-01.csv", "1735689600000000,1,1,1,1,5,1735689659999999,6,7,2,3,0", header=header
    )
    write_csv_file(tmp_path, "data/A-1m-2025-02.csv", *make_csv_rows(["2025-02-01"], 1))
    bars = build_dataset(tmp_path, interval="1m").table("d.bars")
    assert bars["ts", "quote_volume", "trades", "taker_buy_volume"].rows() == [
        (parse_utc("2024-12-31 23:59"), 6, 7, 2),
        (parse_utc("2025-01-01 00:00"), 6, 7, 2),
        (parse_utc("2025-02-01 00:00"), None, None, None),
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("volume", "close", "rejected_file"), [(5, 101, "data/a.csv"), (4, 100, "data/b.csv")])
def test_more_volume_policy_resolves_conflicts_by_volume_then_file_name(tmp_path, order, volume, close, rejected_file):
    timestamps = make_timestamps("2024-01-01", 20)
    write_csv_file(tmp_path, "data/a.csv", *make_csv_rows(timestamps))
    write_csv_file(tmp_path, "data/b.csv", *make_csv_rows(timestamps[:1], 101, volume), *make_csv_rows(timestamps[1:3]))
    workspace = build_dataset(
        tmp_path, symbol="A", on_conflict="more-volume", files=["data/a.csv", "data/b.csv"][::order]
    )
    assert workspace.table("d.bars")["close"].to_list() == [close] + [100] * 19
    assert workspace.table("d.rejects").rows() == [
        (rejected_file, 2, "A", parse_utc(timestamps[0]), "disagrees with another row")
    ]
    assert BlockStore(tmp_path).read_manifest("d/bars").counts["duplicates dropped"] == 2


INVALID_ROWS = {
    "2024-01-05 00:00,5,4,3,4,1": "impossible OHLC",
    "2024-01-05 00:15,5,5,0,5,1": "price not positive",
    "2024-01-05 00:30,5,inf,5,5,1": "missing or infinite value",
    "2024-01-05 00:45,5,5,5,NaN,1": "missing or infinite value",
    "2024-01-05 01:00,5,5,5": "missing or infinite value",
    "2024-01-05 01:15,5,5,5,5,-1": "negative volume",
    "2024-01-05 01:30,5,5,5,5,1,200": "too many cells",
    "2024-01-05 01:37,5,5,5,5,1": "off the grid",
    "2024-13-45 00:00,5,5,5,5,1": "unreadable time",
    HEADER: "not a bar",
}


def test_invalid_rows_are_listed_and_exceeding_max_rejected_retains_published_bars(tmp_path):
    valid_rows = make_csv_rows(make_timestamps("2024-01-01", 200), volume=0)
    write_csv_file(tmp_path, "data/A.csv", *valid_rows, *INVALID_ROWS)
    workspace = build_dataset(tmp_path)
    assert workspace.table("d.rejects")["row", "reason"].rows() == list(enumerate(INVALID_ROWS.values(), 202))
    assert "impossible OHLC: 1" in get_check_warnings(workspace)["every_row_kept"]
    write_csv_file(tmp_path, "data/A.csv", *valid_rows[:90], *INVALID_ROWS)
    with pytest.raises(DataError, match=r"9 of 100 rows are invalid.*data/A.csv row 94"):
        build_assets(workspace)
    assert workspace.table("d.bars").height == 200
    assert build_dataset(tmp_path, max_rejected=0.1, allow_shrink=True).table("d.bars").height == 90


def test_mostly_invalid_file_fails_despite_low_overall_reject_rate(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(make_timestamps("2024-01-01", 400)))
    write_csv_file(
        tmp_path, "data/B.csv", *(f"{timestamp},1,2,3,2,1" for timestamp in make_timestamps("2024-01-01", 15))
    )
    with pytest.raises(DataError, match=r"15 of 15 rows of data/B\.csv"):
        build_dataset(tmp_path)


def test_outage_leaves_gap_that_coverage_counts(tmp_path):
    timestamps = ["2024-01-01 00:00", "2024-01-01 00:15", "2024-01-01 02:00"]
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(timestamps), *make_csv_rows(["2024-01-03 00:15"], volume=0))
    workspace = build_dataset(tmp_path)
    assert np.flatnonzero(np.isfinite(make_bar_series(workspace.table("d.bars")).returns)).tolist() == [1]
    assert workspace.table("d.coverage")["expected", "bars", "longest_gap", "halted"].rows() == [
        (96, 3, 87, 0),
        (96, 0, 96, 0),
        (2, 1, 1, 1),
    ]
    assert "A has 2.1% of its bars and none on 1 day" in get_check_warnings(workspace)["complete"]


def test_bar_is_excluded_if_its_file_was_saved_before_its_close(tmp_path):
    for mtime, count in (("2024-01-01 10:07", 2), ("2024-01-01 10:15", 3), ("1980-01-01", 3)):
        root = tmp_path / mtime[-2:]
        path = write_csv_file(root, "data/A.csv", *make_csv_rows(make_timestamps("2024-01-01 09:30", 3)))
        os.utime(path, (0, parse_utc(mtime).timestamp()))
        workspace = build_dataset(root)
        assert workspace.table("d.bars").height == count
        assert workspace.table("d.rejects")["row", "reason"].rows() == ([(4, "unfinished bar")] if count == 2 else [])


def test_bar_closing_in_the_future_is_excluded(tmp_path):
    today = datetime.now(UTC).date()
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows([today - timedelta(days=1), today + timedelta(days=1)]))
    assert build_dataset(tmp_path, interval="1d").table("d.bars")["ts"].dt.date().to_list() == [
        today - timedelta(days=1)
    ]


def test_resampled_bar_is_available_at_close_and_partial_last_bar_is_excluded(tmp_path):
    timestamps = make_timestamps("2024-01-01 10:00", 6)
    write_csv_file(
        tmp_path,
        "data/A.csv",
        *(
            make_csv_rows([timestamp], close)[0]
            for timestamp, close in zip(timestamps, [1, 2, 3, 9, 4, 4], strict=True)
        ),
    )
    workspace = build_dataset(tmp_path, interval="1h")
    bars = workspace.table("d.bars")
    assert bars.rows() == [("A", parse_utc("2024-01-01 10:00"), 1, 9, 1, 9, 20)]
    series = make_bar_series(bars, WorkspaceGraph(tmp_path).config.datasets["d"].trading_calendar)
    assert series.get_close_times(series.get_origin_indices(1)).tolist() == [
        parse_utc("2024-01-01 11:00").timestamp() * 1e6
    ]
    assert workspace.table("d.rejects")["row", "reason"].rows() == [(6, "unfinished bar"), (7, "unfinished bar")]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 22), st.sampled_from("AB"), st.sampled_from("xyz")), max_size=60))
def test_resampling_matches_reference_for_any_partition_of_rows_into_files(tmp_path_factory, rows):
    root = tmp_path_factory.mktemp("spread")
    timestamps = make_timestamps("2023-12-31 21:00", 24)
    rows = [*rows, (23, "A", "x"), (23, "B", "x")]
    for name in {file for _, _, file in rows}:
        file_rows = [(symbol, index) for index, symbol, file in rows if file == name]
        text = [
            f"{symbol},{timestamps[index]},{50 + index},{90 + index % 3},{10 + index % 5},{60 - index},{index}"
            for symbol, index in file_rows
        ]
        write_csv_file(root, f"data/{name}.csv", *text, header=f"symbol,{HEADER}")
    expected = []
    for symbol, hour in sorted({(symbol, index // 4) for index, symbol, _ in rows}):
        indices = sorted({index for index, row_symbol, _ in rows if (row_symbol, index // 4) == (symbol, hour)})
        high = max(90 + index % 3 for index in indices)
        low = min(10 + index % 5 for index in indices)
        expected.append(
            (symbol, parse_utc(timestamps[4 * hour]), 50 + indices[0], high, low, 60 - indices[-1], sum(indices))
        )
    assert sorted(build_dataset(root, interval="1h", file_interval="15m").table("d.bars").rows()) == expected


def test_half_day_is_resampled_from_open_to_early_close(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(make_timestamps("2024-11-29 09:00", 300, 1), volume=1))
    assert build_dataset(tmp_path, **NEW_YORK, interval="1m").table("d.bars").height == 210
    workspace = build_dataset(tmp_path, **NEW_YORK, interval="1h")
    assert workspace.table("d.bars")["volume"].to_list() == [60, 60, 60, 30]
    assert workspace.table("d.coverage")["coverage", "outside_hours"].rows() == [(1, 90)]


def test_session_crossing_utc_month_boundary_forms_one_daily_bar(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(make_timestamps("2024-02-01 10:00", 360, 1), volume=1))
    workspace = build_dataset(tmp_path, calendar="XASX", timezone="Australia/Sydney", interval="2m")
    assert workspace.table("d.coverage")["bars", "coverage"].rows() == [(180, 1)]
    bars = build_dataset(tmp_path, calendar="XASX", timezone="Australia/Sydney", interval="1d").table("d.bars")
    assert bars["ts", "volume"].rows() == [(parse_utc("2024-01-31 23:00"), 360)]


def test_daily_dates_shifted_one_day_early_are_rejected(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(f"2024-02-0{day}" for day in range(4, 9)))
    with pytest.raises(DataError, match="off the grid"):
        build_dataset(tmp_path, calendar="XNYS", interval="1d")


def test_keep_columns_delay_applies_across_blocks(tmp_path):
    timestamps = make_timestamps("2024-12-31 23:15", 6)
    rows = [f"{row},{index},{index}" for index, row in enumerate(make_csv_rows(timestamps)) if index != 1]
    write_csv_file(tmp_path, "data/A.csv", *rows, header=f"{HEADER},Open Interest,spread")
    bars = build_dataset(tmp_path, keep_columns={"open_interest": "20m", "spread": "0m"}).table("d.bars")
    assert bars["spread", "open_interest"].rows() == [(0, None), (2, 0), (3, None), (4, 2), (5, 3)]


def test_incremental_build_rebuilds_only_changed_blocks_and_equals_full_rebuild(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "CHUNK_BYTES", 300)
    rows = make_csv_rows(make_timestamps("2024-01-31 23:50", 20, 1))
    write_csv_file(tmp_path, "data/A.csv", *rows[:-1])
    workspace = build_dataset(tmp_path, interval="1m")
    assert build_assets(workspace) == {}
    write_csv_file(tmp_path, "data/A.csv", *rows)
    assert build_assets(workspace)["d/bars"] == 1
    before = get_month_digests(workspace)
    write_csv_file(tmp_path, "data/A.csv", rows[0].replace("100", "101"), *rows[1:])
    assert build_assets(workspace)["d/bars"] == 1
    after = get_month_digests(workspace)
    bars = workspace.table("d.bars")
    assert [before[month] == after[month] for month in before] == [False, True]
    shutil.rmtree(tmp_path / ".purgeline")
    monkeypatch.undo()
    build_assets(workspace)
    assert (get_month_digests(workspace), workspace.table("d.bars").rows()) == (after, bars.rows())


def test_reused_block_traces_to_current_file_hash_and_row(tmp_path):
    rows = make_csv_rows(make_timestamps("2024-01-01", 3))
    write_csv_file(tmp_path, "data/old.csv", *rows)
    workspace = build_dataset(tmp_path, symbol="A")
    (tmp_path / "data/old.csv").rename(tmp_path / "data/new.csv")
    assert "d/bars" not in build_assets(workspace)
    path = write_csv_file(tmp_path, "data/new.csv", "", *rows[::-1])
    assert "d/bars" not in build_assets(workspace)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    start = to_microseconds(parse_utc("2024-01-01"))
    source_rows = StoredDatasetSnapshot(StoreReader(BlockStore(tmp_path)), "d", ()).read_source_rows(
        ["A"], start, start + 1
    )
    assert source_rows.select("symbol", "bar", "file", "sha256", "row").rows() == [
        ("A", parse_utc("2024-01-01"), "data/new.csv", sha256, 5)
    ]
    joined = workspace.sql("SELECT sha256, row FROM d.source_rows JOIN d.files USING (file) ORDER BY ts")
    assert joined.rows() == [(sha256, 5), (sha256, 4), (sha256, 3)]


def test_missing_source_file_raises_error_until_it_is_excluded(tmp_path):
    write_csv_file(tmp_path, "data/A-2023.csv", *make_csv_rows(["2023-12-31 23:45"]))
    write_csv_file(tmp_path, "data/A-2024.csv", *make_csv_rows(["2024-01-01 00:00"]))
    workspace = build_dataset(tmp_path)
    (tmp_path / "data/A-2023.csv").unlink()
    with pytest.raises(DataError, match=r"A-2023\.csv was read by the last run and is missing"):
        build_assets(workspace)
    assert build_dataset(tmp_path, exclude="data/A-2023.csv").table("d.bars").height == 1


def test_checksum_mismatch_raises_error(tmp_path):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(["2024-01-01"]))
    write_csv_file(tmp_path, "data/A.csv.CHECKSUM", f"{'0' * 64}  A.csv", header=None)
    with pytest.raises(DataError, match="does not match"):
        build_dataset(tmp_path)


def test_since_and_until_filter_bars_and_rejects(tmp_path):
    write_csv_file(
        tmp_path,
        "data/A.csv",
        *make_csv_rows(["2023-12-31"], -1),
        *make_csv_rows(make_timestamps("2024-01-01", 3, 1440)),
    )
    workspace = build_dataset(tmp_path, interval="1d", since="2024-01-02", until="2024-01-03")
    assert (workspace.table("d.bars")["ts"].to_list(), workspace.table("d.rejects").height) == (
        [parse_utc("2024-01-02")],
        0,
    )
    with pytest.raises(DataError, match="no bar"):
        build_dataset(tmp_path, interval="1d", since="2025-01-01")


def test_symbols_differing_only_in_case_produce_warning(tmp_path):
    write_csv_file(
        tmp_path, "data/x.csv", *make_csv_rows(["SPY,2024-01-01", "spy,2024-01-01"]), header=f"symbol,{HEADER}"
    )
    assert "SPY and spy" in get_check_warnings(build_dataset(tmp_path))["symbols"]


def build_daily_series(root, *actions, closes=(400, 404, 102, 103), header="symbol,date,split,dividend"):
    """Return a workspace and series of four daily `closes`. The third starts a new year, and therefore a new block."""
    days = ["2023-12-28", "2023-12-29", "2024-01-02", "2024-01-03"]
    write_csv_file(
        root, "data/A.csv", *(make_csv_rows([day], close)[0] for day, close in zip(days, closes, strict=True))
    )
    write_csv_file(root, "actions.csv", *actions, header=header)
    workspace = build_dataset(root, calendar="XNYS", interval="1d", actions="actions.csv")
    return workspace, make_bar_series(
        workspace.table("d.bars"), WorkspaceGraph(root).config.datasets["d"].trading_calendar
    )


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("symbol,date,split,dividend", "A,2024-01-02,4:1,"),
        ("Date,Dividends,Stock Splits", "2024-01-02 00:00:00-05:00,0.0,4.0"),
        ("Ticker;Ex Date;Type;Value", "A;30.12.2023;Stock split;4-for-1"),
    ],
)
def test_declared_split_leaves_earlier_values_unchanged(tmp_path, header, row):
    workspace, series = build_daily_series(tmp_path, row, header=header)
    assert workspace.table("d.bars")["close"].to_list() == [400, 404, 102, 103]
    assert (series["close"].tolist(), series["volume"].tolist()) == ([400, 404, 408, 412], [5, 5, 1.25, 1.25])
    assert series.returns[2] == pytest.approx(0.009852, abs=5e-7)
    assert "splits" not in get_check_warnings(workspace)


def test_undeclared_split_is_excluded_from_returns_until_declared_with_ratio_one(tmp_path):
    workspace, series = build_daily_series(tmp_path)
    assert "A at 2024-01-02 14:30" in get_check_warnings(workspace)["splits"]
    assert np.isnan(series.returns).tolist() == [True, False, True, False]
    assert np.isnan(series.compute_log_returns(np.array([0, 0, 1, 2]), np.array([1, 3, 2, 3]))).tolist() == [
        False,
        True,
        True,
        False,
    ]
    assert build_daily_series(tmp_path, "A,2024-01-02,1,")[1].returns[2] == pytest.approx(math.log(102 / 404))


def test_split_declared_on_adjusted_prices_is_not_applied_again(tmp_path):
    _, series = build_daily_series(tmp_path, "A,2024-01-02,4,", closes=(100, 101, 102, 103))
    assert (series["close"].tolist(), series["suspect"].tolist()) == ([100, 101, 102, 103], [0, 0, 0, 0])


def test_dividend_is_reinvested_and_rebuilds_only_its_block(tmp_path):
    workspace, _ = build_daily_series(tmp_path, "A,2024-01-02,4,")
    write_csv_file(tmp_path, "actions.csv", "A,2024-01-02,4,1", header="symbol,date,split,dividend")
    assert build_assets(workspace)["d/bars"] == 1
    assert build_daily_series(tmp_path, "A,2024-01-02,4,1")[1].returns[2] == pytest.approx(math.log(102 / 100))


@pytest.mark.parametrize(
    ("row", "cause"),
    [("A,2024-01-02,four,", "row 2 has 'four'"), ("A,2024-01-02,,500", "per share"), ("B,2024-01-02,4,", "is for B")],
)
def test_invalid_corporate_action_raises_error(tmp_path, row, cause):
    with pytest.raises(DataError, match=cause):
        build_daily_series(tmp_path, row)


def test_instrument_attributes_remain_text_with_canonical_spelling(tmp_path):
    for symbol in "AB":
        write_csv_file(tmp_path, f"data/{symbol}.csv", *make_csv_rows(["2024-01-01"]))
    write_csv_file(
        tmp_path, "about.csv", "A;Energy;010", "C;energy;", "D;Energy;=1", header="Ticker;Sector;Asset Class"
    )
    workspace = build_dataset(tmp_path, instruments="about.csv")
    table = workspace.table("d.instruments")
    assert table.columns == ["symbol", "sector", "asset_class"]
    assert table.rows() == [("A", "Energy", "010"), ("C", "Energy", None), ("D", "Energy", "=1")]
    assert "such as B" in get_check_warnings(workspace)["every_symbol"]


def test_funding_retains_every_settlement_when_interval_changes(tmp_path, monkeypatch):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(make_timestamps("2024-01-01", 44)))
    rows = [
        f"{1704067200003 + hour * 3_600_000},{interval_hours},0.0001"
        for hour, interval_hours in ((0, 8), (8, 1), (9, 1), (10, 1))
    ]
    write_csv_file(tmp_path, "funding.csv", *rows, rows[0], header="calc_time,funding_interval_hours,last_funding_rate")
    workspace = build_dataset(tmp_path, funding="funding.csv")
    funding = workspace.table("d.funding")
    assert funding["ts"].to_list() == [parse_utc(f"2024-01-01 {hour:02}:00") for hour in (0, 8, 9, 10)]
    holding_period_rows = funding.filter(
        pl.col("ts").is_between(parse_utc("2024-01-01 07:30"), parse_utc("2024-01-01 10:30"))
    )
    assert 10_000 * holding_period_rows["funding_rate"].sum() == pytest.approx(3)
    monkeypatch.delattr(pl, "read_csv")
    assert build_assets(workspace) == {}


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("B-funding.csv", ["2024-01-01,0.01%"], "is for B, and the bars are for A"),
        ("funding.csv", ["2024-01-01,0.01%", "2024-01-01,0.0002"], "row 2 and funding.csv row 3 disagree"),
        ("funding.csv", ["2024-01-01,n/a"], "row 2 has 'n/a'"),
    ],
)
def test_invalid_funding_raises_error(tmp_path, name, rows, cause):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(["2024-01-01"]))
    write_csv_file(tmp_path, name, *rows, header="time,rate")
    with pytest.raises(DataError, match=cause):
        build_assets(configure_dataset(tmp_path, funding=name))


def test_keep_columns_rejects_text_column_and_accepts_null_column(tmp_path):
    write_csv_file(
        tmp_path,
        "data/A.csv",
        *(f"{row},NYSE,n/a" for row in make_csv_rows(make_timestamps("2024-01-01", 3))),
        header=f"{HEADER},venue,oi",
    )
    assert build_dataset(tmp_path, keep_columns={"oi": "0m"}).table("d.bars")["oi"].null_count() == 3
    with pytest.raises(DataError, match="venue holds text, such as 'NYSE'"):
        build_dataset(tmp_path, keep_columns={"venue": "0m"})


def test_many_symbols_on_friday_and_monday_are_accepted_as_daily_bars(tmp_path):
    rows = [f"S{number},{day},1,1,1,1,1" for number in range(6) for day in ("2024-03-01", "2024-03-04")]
    (tmp_path / "new.csv").write_text("\n".join(["symbol,ts,open,high,low,close,volume", *rows]))
    dataset = {"files": "new.csv", "interval": "1d", "calendar": "XNYS", "timezone": "America/New_York"}
    workspace = configure_workspace(tmp_path, datasets={"daily": dataset})
    build_assets(workspace)
    assert workspace.table("daily.bars").height == 12
