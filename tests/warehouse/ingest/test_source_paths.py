import pytest

from helpers.vendor_files import build_dataset, make_csv_rows, write_csv_file
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.source_paths import infer_symbol, require_unambiguous_symbols


@pytest.mark.parametrize(
    ("name", "symbol"),
    [
        ("x/BTCUSDT-15m-2024-01.csv.gz", "BTCUSDT"),
        ("BRK.B.csv", "BRK.B"),
        ("BTC-USD (1).csv", "BTC-USD"),
        ("vendor_2020_AAPL_1min.txt", "AAPL"),
        ("XBTUSD_1440.csv", "XBTUSD"),
        ("BTC_USDT_USDT-1h-futures.feather", "BTC_USDT_USDT"),
        ("ETHUSDT/2024-01.parquet", "ETHUSDT"),
        ("symbol=SPY/part-0.parquet", "SPY"),
        ("jp/2002.csv", "2002"),
        ("SSE/600000.csv", "600000"),
        ("data/ETHUSDT/1h/2024-06-02.csv", "ETHUSDT"),
        ("data/ethusdt/1h/2024/03/01.csv", "ethusdt"),
        ("0700/2024/03/20240301.csv", "0700"),
        ("EURUSD=X/year=2024/month=03/part-0.parquet", "EURUSD=X"),
        ("ETHUSDT/klines/H1.csv", "ETHUSDT"),
        ("F/prices.xlsx", "F"),
        ("NYSE/SPOT.csv", "SPOT"),
        ("NASDAQ/aapl.csv", "aapl"),
        ("/home/jo/data/prices.csv", "prices"),
        ("2024-03-01_aapl.csv", "aapl"),
        ("AAPL_01-03-2024.csv", "AAPL"),
    ],
)
def test_symbol_is_inferred_from_path(name, symbol):
    assert infer_symbol(name) == symbol


def test_year_in_file_name_is_a_symbol_only_if_rows_lie_outside_it(tmp_path):
    write_csv_file(tmp_path, "data/AAA/2024.csv", *make_csv_rows(["2024-01-01"]))
    write_csv_file(tmp_path, "data/TSE/2002.csv", *make_csv_rows(["2024-01-01"]))
    assert sorted(build_dataset(tmp_path, files="data/*/*").table("d.bars")["symbol"]) == ["2002", "AAA"]


def test_ambiguous_paths_raise_error_until_symbol_path_is_set(tmp_path):
    write_csv_file(tmp_path, "data/btc/feed.csv", *make_csv_rows(["2024-01-01"]))
    write_csv_file(tmp_path, "data/eth/feed.csv", *make_csv_rows(["2024-01-02"]))
    with pytest.raises(DataError, match=r'symbol_path: "data/\{symbol\}/\*\*"'):
        build_dataset(tmp_path, files="data/*/*")
    workspace = build_dataset(tmp_path, files="data/*/*", symbol_path="data/{symbol}/**")
    assert workspace.table("d.bars")["symbol"].to_list() == ["btc", "eth"]


@pytest.mark.parametrize(
    "files", [("first/BTC/2024-01.csv", "second/BTC/2024-02.csv"), ("A/BTC.csv", "B/BTC.csv"), ("btc.csv", "x/btc.csv")]
)
def test_one_symbol_may_span_several_directories(files):
    symbols = [infer_symbol(file) for file in files]
    require_unambiguous_symbols(zip(files, symbols, strict=True))
    assert symbols[0] == symbols[1]
