import polars as pl
import pytest

from helpers.builders import parse_utc
from helpers.vendor_files import NEW_YORK, build_dataset, get_check_warnings, load_bar_file
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.reference_tables import read_funding
from purgeline.warehouse.ingest.settings import Dataset


@pytest.mark.parametrize(
    ("name", "settings", "first", "count", "symbol"),
    [
        ("binance_spot/BTCUSDT-1m-2020-01-01.zip", {"interval": "1m"}, "2020-01-01", 1440, "BTCUSDT"),
        ("binance_spot/BTCUSDT-1h-2026-05-08.zip", {"interval": "1h"}, "2026-05-08", 24, "BTCUSDT"),
        ("binance_um/BTCUSDT-1h-2024-10-28.zip", {"interval": "1h"}, "2024-10-28", 24, "BTCUSDT"),
        ("binance_um/BTCUSDT-5m-2025-01.csv", {"interval": "5m"}, "2025-01-01", 300, "BTCUSDT"),
        ("kraken/XBTUSD_1440.csv", {"interval": "1d"}, "2013-10-06", 300, "XBTUSD"),
        ("cryptodatadownload/Binance_BTCUSDT_d.csv", {"interval": "1d"}, "2021-04-02", 300, "BTC/USDT"),
        ("freqtrade/XRP_USDT_USDT-1h-futures.json.gz", {"interval": "1h"}, "2021-11-17 01:00", 100, "XRP_USDT_USDT"),
        ("equities/yfinance_SPY_5m.csv", {"interval": "5m", "calendar": "XNYS"}, "2026-04-24 13:30", 397, "SPY"),
        ("equities/alphavantage_2020_AAPL_1min.csv", NEW_YORK | {"stamp": "close"}, "2020-09-21 17:21", 159, "AAPL"),
        ("equities/firstrate_SPY_1min.csv", NEW_YORK, "2024-09-30 13:30", 166, "SPY"),
        ("equities/ninjatrader_SPY_1min.txt", {"stamp": "close"}, "2011-03-01 09:00", 400, "SPY"),
        ("equities/metatrader5_US30m_H1.csv", {"interval": "1h"}, "2024-01-01 23:00", 399, "US30m"),
        ("equities/polygon_flatfile_crypto_minute.csv", {}, "2025-01-02 00:01", 399, "X:00-USD"),
        ("equities/databento_XNAS.ITCH_ohlcv-1m.csv", {}, "2020-12-28 09:05", 4, "NVDA"),
    ],
)
def test_each_vendor_file_loads_without_warning(real_data, name, settings, first, count, symbol):
    rows, loader = load_bar_file(real_data / "vendor" / name, **{"interval": "1m"} | settings)
    assert (rows[0, "symbol"], rows[0, "ts"], rows.height, loader.warning) == (symbol, parse_utc(first), count, None)
    assert set(loader.rejects["reason"]) <= {"outside trading hours"}


@pytest.mark.parametrize("name", ["binance_um/*funding*.zip", "freqtrade/*funding*"])
def test_vendor_funding_timestamps_align_to_eight_hours(real_data, name):
    (path,) = (real_data / "vendor").glob(name)
    rows = read_funding(path.parent, path.name, Dataset(files=(), interval="1h"))
    assert (rows["ts"].dt.truncate("8h") == rows["ts"]).all()
    assert 0 < rows["funding_rate"].abs().max() < 0.001


def test_edge_case_files_report_their_defects(real_data, tmp_path):
    workspace = build_dataset(tmp_path, files=f"{real_data}/equities/edge/*", interval="1m", calendar="XNYS")
    check_warnings = get_check_warnings(workspace)
    rejects = workspace.table("d.rejects")
    coverage = workspace.table("d.coverage")
    assert "AAPL at 2014-06-09 13:30 UTC (-86%, like a 7:1 split)" in check_warnings["splits"]
    assert "FXY has 38." in check_warnings["complete"]
    assert set(rejects.filter(reason="outside trading hours")["symbol"]) == {"AAPL", "FXY", "SPY"}
    assert rejects.filter(reason="day of another interval")["ts"].dt.date().n_unique() == 2
    assert coverage.filter(symbol="SPY", bars=0, rejected=0).height == 2


@pytest.mark.parametrize("name", ["main/SPY", "edge/FXY"])
@pytest.mark.parametrize("minutes", [1, -1, 60, -300])
def test_real_bars_with_shifted_timestamps_are_rejected(real_data, tmp_path, name, minutes):
    bars = pl.read_parquet(real_data / "equities" / f"{name}.parquet").head(20_000)
    bars.with_columns(pl.col("ts") + pl.duration(minutes=minutes)).write_parquet(tmp_path / "A.parquet")
    with pytest.raises(DataError, match="check_stamps"):
        load_bar_file(tmp_path / "A.parquet", interval="1m", calendar="XNYS")
