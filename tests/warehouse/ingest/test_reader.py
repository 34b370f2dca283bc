import gzip
import json
import zipfile
from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.builders import parse_utc
from helpers.vendor_files import HEADER, NEW_YORK, load_bar_file, make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest import archives, tables

BAR_OPEN = parse_utc("2024-01-13 10:00")
BAR = (BAR_OPEN, 10.5, 12.0, 9.0, 11.0, 1500.0)
COLUMNS = ["ts", "open", "high", "low", "close", "volume"]
VALUES = "10.5,12,9,11,1500"
MS = 1705140000000


def load_content(directory, text, name="A.csv", **settings):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_bar_file(directory / name, **settings)[0]


@pytest.mark.parametrize(
    "text",
    [
        f"{MS},{VALUES},{MS + 899999},16500,7,600,6600,0",
        f"1705140000,{VALUES},7",
        "20240113 100000;10.5;12;9;11;1500",
        f"2024.01.13,10:00,{VALUES}",
        "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\n2024.01.13\t10:00:00\t10.5\t12\t9\t11\t1500\t0",
        f"<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\nA,15,20240113,100000,{VALUES}",
        "Price,Close,High,Low,Open,Volume\nTicker,A,A,A,A,A\nDatetime,,,,,\n2024-01-13 05:00-05:00,11,12,9,10.5,1500",
        f"ticker,volume,open,close,high,low,window_start\nA,1500,10.5,11,12,9,{MS}000000",
        f"a title\nunix,date,symbol,open,high,low,close,Volume USD,Volume A\n{MS},x,A/USD,10.5,12,9,11,16500,1500",
        f",Open,High,Low,Close,Volume,Adj Close\n2024-01-13T10:00:00.000000000Z,{VALUES},3",
        f"Gmt time,Open,High,Low,Close,Volume\n13.01.2024 11:00:00.000 GMT+0100,{VALUES}",
        'Date,Close/Last,Volume,Open,High,Low\n1/13/2024 10:00 AM,$11.00,"1,500",$10.50,$12.00,$9.00',
        "sep=;\nZeit;Open;High;Low;Close;Volume\n13-Jan-24 10:00;10,5;12;9;11;1.500",
        f"{HEADER}\n45304.4166666667,{VALUES}",
        f"{HEADER}\n202401131000,{VALUES}",
        f'{HEADER}\n"1,705,140,000,000",{VALUES}',
        f"{HEADER}\n1705140000.0,{VALUES},,",
        f"[[{MS},{VALUES}]]",
        json.dumps([{"t": MS, "o": "10.5", "h": 12, "l": 9, "c": 11, "v": 1500, "note": {"a": 1}}]),
    ],
)
def test_each_vendor_layout_parses_to_same_bar(tmp_path, text):
    assert load_content(tmp_path, text).select(COLUMNS).rows() == [BAR]


TIMESTAMP_FORMATTERS = {
    "iso": lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
    "offset": lambda time: f"{time + timedelta(hours=5.5):%Y-%m-%dT%H:%M}+05:30",
    "day first": lambda time: f"{time:%d/%m/%Y %H:%M}",
    **{f"epoch {zeros}": lambda time, zeros=zeros: f"{int(time.timestamp())}{'0' * zeros}" for zeros in (0, 3, 6, 9)},
}


@given(
    slots=st.lists(st.integers(0, 60), min_size=1, max_size=12, unique=True).map(sorted),
    cents=st.integers(1, 10**8),
    separator=st.sampled_from(",;\t|"),
    timestamp_format=st.sampled_from(list(TIMESTAMP_FORMATTERS)),
    order=st.permutations(range(7)),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    variations=st.sets(
        st.sampled_from(["comma", "bom", "crlf", "blank", "title", "reverse", "space", "quote", "gzip"])
    ),
)
def test_any_combination_of_format_variations_parses_to_same_table(
    tmp_path_factory, slots, cents, separator, timestamp_format, order, case, variations
):
    price = cents / 100
    bars = [
        (BAR_OPEN + timedelta(minutes=15 * slot), price, price + 2, price, price + 1, float(slot)) for slot in slots
    ]
    decimal_separator = "," if "comma" in variations and (separator != "," or "quote" in variations) else "."
    rows = [
        [
            TIMESTAMP_FORMATTERS[timestamp_format](time),
            *(f"{value:.2f}".replace(".", decimal_separator) for value in rest),
            "ok",
        ]
        for time, *rest in bars
    ]
    rows = [[case(name) for name in [*COLUMNS, "note"]], *(rows[::-1] if "reverse" in variations else rows)]
    cell = '"{}"' if "quote" in variations else " {} " if "space" in variations else "{}"
    text = [separator.join(cell.format(row[index]) for index in order) for row in rows]
    if "blank" in variations:
        text = [text[0], "", *text[1:], separator * 6, ""]
    if "title" in variations:
        text = ["Prices, exported 2024-02-01", "", *text]
    bom = "\ufeff" if "bom" in variations else ""
    content = (bom + ("\r\n" if "crlf" in variations else "\n").join(text)).encode()
    actual = load_content(tmp_path_factory.mktemp("mix"), gzip.compress(content) if "gzip" in variations else content)
    assert actual["ts"].to_list() == [bar[0] for bar in bars]
    assert actual.select(COLUMNS[1:]).rows() == [tuple(round(value, 2) for value in bar[1:]) for bar in bars]


@pytest.mark.parametrize("write_frame", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_typed_files_are_read_in_batches_with_any_time_zone_and_unit(tmp_path, monkeypatch, write_frame):
    monkeypatch.setattr(tables, "BATCH_ROWS", 2)
    times = [BAR_OPEN + timedelta(minutes=15 * index) for index in range(5)]
    local = pl.Series(times).dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns")
    write_frame(pl.DataFrame({"date": local} | dict.fromkeys(COLUMNS[1:], range(1, 6))), tmp_path / "A.bin")
    assert load_bar_file(tmp_path / "A.bin")[0]["ts", "close", "row"].rows() == [
        (times[index], index + 1, index + 1) for index in range(5)
    ]


def test_row_number_equals_line_number_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "CHUNK_BYTES", 100)
    rows = make_csv_rows(make_timestamps("2024-01-01", 9))
    path = write_csv_file(tmp_path, "A.csv", *rows[:4], "", *rows[4:], header=f"title\n{HEADER}")
    assert load_bar_file(path)[0]["row"].to_list() == [3, 4, 5, 6, 8, 9, 10, 11, 12]


def test_columns_are_mapped_by_name_or_number(tmp_path):
    columns = {"ts": "Wann", "open": "Erster", "high": "4", "low": "tief", "close": "Schluss", "volume": "none"}
    actual = load_content(tmp_path, "Schluss;Wann;Erster;Hoch;Tief\n11;2024-01-13 10:00;10,5;12;9", columns=columns)
    assert actual.select(COLUMNS).rows() == [(*BAR[:5], 0)]


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (f"{HEADER}\n01/02/2024 10:00,{VALUES}", {}, "date_order: dmy"),
        (f"{HEADER}\n2024-01-02 10:00,{VALUES}", {"calendar": "XNYS"}, "Set `timezone:`"),
        (f"{HEADER}\n2024-11-03 01:15,{VALUES}", {"timezone": "America/New_York"}, "row 2.*twice.*repeated_times"),
        (f"{HEADER}\n2024-03-10 02:15,{VALUES}", {"timezone": "America/New_York"}, "never occurred"),
        ("ts;open;high;low;close;volume\n2024-01-02;1,234;1,234;1,234;1,234;5", {}, "decimal: comma"),
        (f"Datum,Schluss,Hoch,Tief,Erster,Menge\n2024-01-02,{VALUES}", {}, "no column for open.*Schluss"),
        (f"{HEADER}\n2024-01-02,{VALUES}", {"columns": {"close": "Adj Close"}}, "no column 'Adj Close'"),
        (f"{HEADER},close\n2024-01-02,{VALUES},3", {}, "2 columns named 'close'"),
        (f"open_time,open,high,low,close,volume\n{MS},{VALUES}", {"stamp": "close"}, "stamp: open"),
        (f"{HEADER}\nno data for this range", {}, "text but no bars"),
        (f"symbol,{HEADER}\nB,{MS},{VALUES}\nC,{MS},{VALUES}", {"symbol": "A"}, "several symbols"),
        (f"{HEADER}\n2024-01-02,{VALUES}".encode("utf-16"), {}, "UTF-8"),
        ("Not Found", {}, "no column for"),
        ("", {}, "is empty"),
        ('{"bars": []}', {}, "JSON array"),
        (b"PAR1 and no more", {}, "cannot be read"),
        (gzip.compress(HEADER.encode() * 9, mtime=0)[:-9], {}, "cannot be decompressed"),
    ],
)
def test_ambiguous_or_malformed_file_raises_error_with_cause(tmp_path, text, settings, cause):
    with pytest.raises(DataError, match=cause):
        load_content(tmp_path, text, **settings)


@pytest.mark.parametrize(
    ("timestamp", "settings", "expected"),
    [
        ("01/02/2024 10:00", {"date_order": "dmy"}, "2024-02-01 10:00"),
        ("01/02/2024 10:00", {"date_order": "mdy"}, "2024-01-02 10:00"),
        ("2024-03-08 09:30", NEW_YORK, "2024-03-08 14:30"),
        ("2024-03-11 09:30", NEW_YORK, "2024-03-11 13:30"),
        ("2024-03-11 16:30", {"timezone": "America/New_York+7h"}, "2024-03-11 13:30"),
        ("2024-03-11 16:00", NEW_YORK | {"stamp": "close", "interval": "1h"}, "2024-03-11 19:30"),
        ("2024-03-11 09:59:59.999", {"stamp": "close"}, "2024-03-11 09:45"),
        ("2024-03-11", {"calendar": "XNYS", "interval": "1d"}, "2024-03-11 13:30"),
        ("2024-03-11 00:00:00-04:00", {"calendar": "XNYS", "interval": "1d"}, "2024-03-11 13:30"),
        ("2024-03-11 20:00Z", {"calendar": "XNYS", "interval": "1d", "stamp": "close"}, "2024-03-11 13:30"),
        ("2024-01-10 00:00:00+11:00", {"calendar": "XASX", "interval": "1d"}, "2024-01-09 23:00"),
    ],
)
def test_timestamp_is_converted_to_bar_open_in_utc(tmp_path, timestamp, settings, expected):
    assert load_content(tmp_path, f"{HEADER}\n{timestamp},{VALUES}", **settings)["ts"].to_list() == [
        parse_utc(expected)
    ]


@pytest.mark.parametrize("direction", [1, -1])
def test_ambiguous_daylight_saving_hour_is_resolved_by_row_order(tmp_path, direction):
    rows = [make_csv_rows([f"2024-11-03 0{hour}:00"], close)[0] for close, hour in enumerate([0, 1, 1, 2], 1)]
    path = write_csv_file(tmp_path, "A.csv", *rows[::direction])
    settings = {"interval": "1h", "timezone": "America/New_York"}
    actual = load_bar_file(path, repeated_times="in-order", **settings)[0]
    assert [(time.hour, close) for time, close in actual["ts", "close"].rows()] == [(4, 1), (5, 2), (6, 3), (7, 4)]
    assert load_bar_file(path, repeated_times="reject", **settings)[1].rejects["row"].to_list() == [3, 4]


def test_symbols_are_parsed_as_text_and_can_be_filtered(tmp_path):
    text = f"symbol,{HEADER}\n" + "\n".join(f"{symbol},{MS},{VALUES}" for symbol in ("NA", "0700", "null"))
    assert load_content(tmp_path, text)["symbol"].to_list() == ["0700", "NA", "null"]
    assert load_content(tmp_path, text, symbol="NA")["row"].to_list() == [2]
    assert load_content(tmp_path, text, symbols=["0700"])["row"].to_list() == [3]


@pytest.mark.parametrize("compression", ["zip", "gz"])
def test_archive_exceeding_max_expansion_is_rejected(tmp_path, compression):
    path = tmp_path / f"A.{compression}"
    content = b"0" * 2**25
    if compression == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("A.csv", content)
    else:
        path.write_bytes(gzip.compress(content, 1))
    with pytest.raises(DataError, match="more than 100 times its size"):
        load_bar_file(path)
