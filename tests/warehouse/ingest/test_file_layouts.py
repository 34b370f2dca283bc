import re
from datetime import datetime, time

import polars as pl
import pytest
import xlsxwriter
import yaml

from helpers.builders import parse_utc
from helpers.vendor_files import HEADER, build_dataset, load_bar_file, make_csv_rows, make_timestamps, write_csv_file
from purgeline.assets.tracing.source_reload import ExtractReloader, SourceFileCache
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.dataset_extract import DatasetExtract
from purgeline.warehouse.lineage.dataset_snapshot import StoredDatasetSnapshot
from purgeline.warehouse.lineage.lookback import Lookback
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.timestamps import DAY, to_microseconds
from purgeline.workspace.scaffold import write_workspace

FIELDS = ["Open", "High", "Low", "Close", "Volume"]
WIDE_ROWS = ["2024-05-01,10,12,9,11,5,,,,,", "2024-05-02,10,13,9,12,6,30,32,29,31,7"]
WIDE_BARS = [("AAA", 1, 11, 5), ("AAA", 2, 12, 6), ("BRK.B", 2, 31, 7)]
FIELD_ROW = ",".join(FIELDS * 2)
SYMBOL_ROW = ",".join(["AAA"] * 5 + ["BRK.B"] * 5)


def format_wide_names(template):
    return [template.format(symbol=symbol, field=field) for symbol in ("AAA", "BRK.B") for field in FIELDS]


def load_wide_bars(path):
    rows, loader = load_bar_file(path, interval="1d")
    assert loader.rejects.is_empty()
    return rows.select("symbol", pl.col("ts").dt.day(), "close", "volume").rows()


@pytest.mark.parametrize(
    "header",
    [
        f"Price,{FIELD_ROW}\nTicker,{SYMBOL_ROW}\nDate,,,,,,,,,,",
        f"Ticker,{SYMBOL_ROW}\nPrice,{FIELD_ROW}\nDate,,,,,,,,,,",
        f",{FIELD_ROW}\n,{SYMBOL_ROW}",
        ",".join(["Date", *format_wide_names("{symbol}.{field}")]),
        ",".join(["Date", *format_wide_names("{field}_{symbol}")]),
    ],
)
def test_wide_file_gives_rows_for_each_listed_symbol(tmp_path, header):
    assert load_wide_bars(write_csv_file(tmp_path, "prices.csv", *WIDE_ROWS, header=header)) == WIDE_BARS


def test_wide_parquet_with_flattened_pandas_header_is_unpivoted(tmp_path):
    names = [*format_wide_names("('{field}', '{symbol}')"), "Date"]
    rows = pl.read_csv("\n".join(WIDE_ROWS).encode(), has_header=False)
    rows.select(pl.nth(index % 11).alias(name) for index, name in enumerate(names, 1)).write_parquet(tmp_path / "x.pq")
    assert load_wide_bars(tmp_path / "x.pq") == WIDE_BARS


def test_bid_and_ask_columns_are_not_symbols(tmp_path):
    header = ",".join(["Date", *(f"{side} {field}" for side in ("Bid", "Ask") for field in FIELDS)])
    with pytest.raises(DataError, match="no column for open"):
        load_bar_file(write_csv_file(tmp_path, "A.csv", *WIDE_ROWS, header=header))


@pytest.mark.parametrize(
    ("price", "cell", "volume"),
    [("1.5", "12.50K", 12_500), ("1.5", "1.1M", 1_100_000), ("1.5", "2 b", 2e9), ("1,5", "8,21K", 8210)],
)
def test_volume_suffix_is_a_power_of_ten(tmp_path, price, cell, volume):
    path = write_csv_file(tmp_path, "A.csv", f"2024-05-01;{price};1;2;1;{cell}", header="Date;Price;Open;High;Low;Vol.")
    assert load_bar_file(path)[0]["close", "volume"].rows() == [(1.5, volume)]


@pytest.mark.parametrize("volume_header", ["volume,x", "Volume BTC,Volume USD"])
def test_volume_none_ignores_the_volume_column(tmp_path, volume_header):
    header = f"ts,open,high,low,close,{volume_header}"
    path = write_csv_file(tmp_path, "BTCUSD.csv", "2024-05-01,1,1,1,1,-1,3", "2024-05-02,1,1,1,1,8,3", header=header)
    assert load_bar_file(path, interval="1d", columns={"volume": "none"})[0]["volume"].to_list() == [0, 0]


def test_files_without_rows_add_no_bars(tmp_path):
    header = HEADER.replace("close", "final")
    write_csv_file(tmp_path, "data/A-2024-05-01.csv", *make_csv_rows(["2024-05-01"]), header=header)
    write_csv_file(tmp_path, "data/A-2024-05-02.csv", header=header)
    write_csv_file(tmp_path, "data/A-2024-05-03.json", "[ ]", header=None)
    workspace = build_dataset(tmp_path, columns={"close": "final"})
    assert workspace.table("d.bars")["ts"].to_list() == [parse_utc("2024-05-01")]
    assert workspace.table("d.files")["rows"].to_list() == [1, 0, 0]


def test_time_of_day_takes_its_date_from_the_path(tmp_path):
    path = write_csv_file(tmp_path, "A_20240501.csv", *make_csv_rows(["09:30"]), header=HEADER.replace("ts", "time"))
    assert load_bar_file(path)[0]["ts"].to_list() == [parse_utc("2024-05-01 09:30")]


def test_epochs_rounded_by_a_spreadsheet_are_named_as_such(tmp_path):
    path = write_csv_file(tmp_path, "A.csv", *make_csv_rows(f"1.705{14 + index // 3}E+12" for index in range(18)))
    with pytest.raises(DataError, match="rounded"):
        load_bar_file(path, interval="1h")


def write_workbook(path, **rows_by_sheet):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        for name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)
    return path


def test_workbook_keeps_dates_precision_and_row_numbers(tmp_path):
    price = 1.23456789012e-7
    bar = ["0700", datetime(2024, 2, 1), time(9, 30), price, 2.5, price, 2, 1500]  # noqa: DTZ001
    rows = [[], ["Exported\nprices"], ["Ticker", "Date", "Time", *FIELDS], bar]
    path = write_workbook(tmp_path / "A.xlsx", notes=[["Source: a vendor"]], bars=rows, blank=[])
    assert load_bar_file(path)[0]["symbol", "ts", "open", "volume", "row"].rows() == [
        ("0700", parse_utc("2024-02-01 09:30"), price, 1500, 4)
    ]


def test_workbook_with_bars_on_several_sheets_raises_error(tmp_path):
    rows = [["Date", *FIELDS], ["2024-02-01", 1, 1, 1, 1, 1]]
    with pytest.raises(DataError, match="AAA, BBB"):
        load_bar_file(write_workbook(tmp_path / "A.xlsx", AAA=rows, BBB=rows))


def test_init_skips_excluded_files(tmp_path, monkeypatch):
    write_csv_file(tmp_path, "data/A.csv", *make_csv_rows(make_timestamps("2024-01-01", 200, 60)))
    write_csv_file(tmp_path, "data/B.csv", header="Not Found")
    monkeypatch.chdir(tmp_path)
    write_workspace(tmp_path, ["data/*"], "quantile-lab", settings=["exclude=data/B.csv"])
    assert yaml.safe_load((tmp_path / "purgeline.yaml").read_text())["datasets"]["market"]["interval"] == "1h"


def test_bars_of_one_wide_row_are_reloaded_for_their_own_symbol(tmp_path):
    write_csv_file(tmp_path, "data/x.csv", *WIDE_ROWS, header=f",{FIELD_ROW}\n,{SYMBOL_ROW}")
    build_dataset(tmp_path, interval="1d")
    snapshot = StoredDatasetSnapshot(StoreReader(BlockStore(tmp_path)), "d", ())
    slot = to_microseconds(parse_utc("2024-05-02")) // DAY
    extract = DatasetExtract(snapshot, "BRK.B", slot, slot + 1, Lookback(bars=1))
    assert ExtractReloader(SourceFileCache(tmp_path), extract).reload_bars()["symbol", "close"].rows() == [
        ("BRK.B", 31)
    ]


@pytest.mark.parametrize(
    ("minutes", "interval", "advice"), [(7, "1m", []), (7, "1h", []), (45, "1m", ["45m"]), (45, "1h", ["45m"])]
)
def test_interval_error_advises_only_a_valid_interval(tmp_path, minutes, interval, advice):
    path = write_csv_file(tmp_path, "A.csv", *make_csv_rows(make_timestamps("2024-01-01", 20, minutes)))
    with pytest.raises(DataError, match="has a bar every") as raised:
        load_bar_file(path, interval=interval)
    assert re.findall(r"`interval: ?(\w*)`", str(raised.value)) == advice
