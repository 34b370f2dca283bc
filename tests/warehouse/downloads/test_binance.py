import numpy as np
import pytest

from helpers.binance_server import make_klines
from helpers.builders import parse_utc
from purgeline.warehouse.errors import DataError

FEBRUARY = {"interval": "1h", "since": "2024-02-01", "until": "2024-02-05", "rest_url": "none"}


def add_daily_files(server, close=100):
    for day in range(1, 5):
        server.add_klines(f"2024-02-0{day}", make_klines(f"2024-02-0{day}", f"2024-02-0{day + 1}", close=close))


def damage_file(server, path, damage):
    if damage == "wrong checksum":
        server.files[f"{path}.CHECKSUM"] = b"0" * 64
    elif damage == "truncated zip":
        server.add_file(path, server.files[path][:-40])
    elif damage == "no rows":
        server.add_zip(path, "")
    else:
        del server.files[path if damage == "no zip" else f"{path}.CHECKSUM"]


def get_closes_by_date(workspace):
    return {f"{time:%m-%d}": close for time, close in workspace.table("d.bars")["ts", "close"].rows()}


def test_monthly_files_take_precedence_and_no_file_is_downloaded_twice(tmp_path, server):
    for date in ("2024-02", "2024-03-01", "2024-04-02"):
        server.add_bars(date)
    assert list(get_closes_by_date(server.download_dataset(tmp_path, until=None))) == ["02-01", "03-01", "04-02"]
    assert {path[-23:-16] for path, _ in server.requests if "daily" in path and "CHECKSUM" in path} == {
        "2024-01",
        "2024-02",
        "2024-03",
        "2024-04",
    }
    server.download_dataset(tmp_path, until=None)
    assert server.list_downloads() == []
    server.add_bars("2024-03", close=101)
    workspace = server.download_dataset(tmp_path, until=None)
    assert (get_closes_by_date(workspace)["03-01"], workspace.table("d.rejects").height) == (101, 0)


def test_corrected_file_is_redownloaded_and_withdrawn_file_is_retained(tmp_path, server):
    withdrawn = server.add_bars("2024-01")
    server.add_bars("2024-02")
    server.download_dataset(tmp_path)
    del server.files[withdrawn], server.files[f"{withdrawn}.CHECKSUM"]
    corrected = server.add_bars("2024-02", close=101)
    assert get_closes_by_date(server.download_dataset(tmp_path)) == {"01-01": 100, "02-01": 101}
    assert server.list_downloads() == [(corrected, None)]


def test_interrupted_download_resumes_with_range_request(tmp_path, server):
    path = server.add_bars("2024-02", padding=np.random.default_rng(0).bytes(50_000))
    server.faults[path] = [503, "truncated"]
    assert get_closes_by_date(server.download_dataset(tmp_path)) == {"02-01": 100}
    assert [bool(range_header) for _, range_header in server.list_downloads()] == [False, False, True]


@pytest.mark.parametrize(("fault", "attempt_count", "cause"), [(500, 3, "500"), (403, 1, "403")])
def test_retries_are_bounded_and_leave_no_corrupt_file(tmp_path, server, fault, attempt_count, cause):
    server.faults[server.add_bars("2024-02")] = [fault] * 9
    with pytest.raises(DataError, match=f"{cause}.*Run again to resume"):
        server.download_dataset(tmp_path)
    assert (len(server.list_downloads()), list(tmp_path.rglob("*.zip"))) == (attempt_count, [])


def test_perpetual_market_downloads_funding(tmp_path, server):
    server.add_bars("2024-02", market="futures/um")
    rates = "calc_time,funding_interval_hours,last_funding_rate\n1706745600002,8,-0.0002\n"
    server.add_zip("/data/futures/um/monthly/fundingRate/BTCUSDT/BTCUSDT-fundingRate-2024-02.zip", rates)
    funding_rows = server.download_dataset(tmp_path, market="um").table("d.funding")
    assert funding_rows["symbol", "ts", "funding_rate"].rows() == [("BTCUSDT", parse_utc("2024-02-01"), -0.0002)]


@pytest.mark.parametrize(("symbol", "cause"), [("NOPE", "no 1d bars of NOPE"), ("BTC/USDT", "as Binance spells")])
def test_unknown_symbol_raises_descriptive_error(tmp_path, server, symbol, cause):
    with pytest.raises(DataError, match=cause):
        server.download_dataset(tmp_path, symbols=symbol)


def test_gaps_in_a_monthly_file_are_filled_from_only_the_daily_files_of_those_days(tmp_path, server):
    add_daily_files(server)
    complete_bars = server.download_dataset(tmp_path, **FEBRUARY).table("d.bars")
    server.add_klines(
        "2024-02", make_klines("2024-02-01", "2024-02-02") + make_klines("2024-02-03", "2024-02-04 07:00")
    )
    workspace = server.download_dataset(tmp_path, **FEBRUARY)
    assert complete_bars.height == 96
    assert workspace.table("d.bars").equals(complete_bars)
    expected_files = ["BTCUSDT-1h-2024-02-02.zip", "BTCUSDT-1h-2024-02-04.zip", "BTCUSDT-1h-2024-02.zip"]
    assert sorted(file.rpartition("/")[2] for file in workspace.table("d.files")["file"]) == expected_files


def test_daily_file_that_fills_a_gap_replaces_the_conflicting_rows_of_the_monthly_file(tmp_path, server):
    add_daily_files(server, close=101)
    server.add_klines("2024-02", make_klines("2024-02-01", "2024-02-03 07:00"))
    workspace = server.download_dataset(tmp_path, **FEBRUARY)
    assert workspace.table("d.bars")["close"].to_list() == [100] * 48 + [101] * 48
    assert (workspace.table("d.source_rows").height, workspace.table("d.rejects").height) == (96, 0)


@pytest.mark.parametrize("damage", ["wrong checksum", "truncated zip", "no rows", "no zip", "no checksum"])
def test_daily_files_replace_a_damaged_monthly_file(tmp_path, server, damage):
    add_daily_files(server)
    damage_file(server, server.add_klines("2024-02", make_klines("2024-02-01", "2024-02-05", close=1)), damage)
    assert server.download_dataset(tmp_path, **FEBRUARY).table("d.bars")["close"].to_list() == [100] * 96


@pytest.mark.parametrize("damage", ["wrong checksum", "truncated zip"])
def test_verified_copy_is_retained_when_the_server_copy_becomes_damaged(tmp_path, server, damage):
    path = server.add_klines("2024-02", make_klines("2024-02-01", "2024-02-05"))
    server.download_dataset(tmp_path, **FEBRUARY)
    damage_file(server, path, damage)
    assert server.download_dataset(tmp_path, **FEBRUARY).table("d.bars").height == 96


def test_damaged_file_without_a_replacement_leaves_a_reported_gap(tmp_path, server, caplog):
    server.add_bars("2024-01")
    server.faults[server.add_bars("2024-02")] = ["corrupted"] * 9
    assert get_closes_by_date(server.download_dataset(tmp_path)) == {"01-01": 100}
    assert "no rows from 2024-02-01 00:00 to 2024-03-01 00:00" in caplog.text
    assert not list(tmp_path.rglob("*2024-02*"))


def test_excluded_file_is_not_requested_and_its_period_is_not_filled(tmp_path, server):
    server.add_bars("2024-01")
    server.faults[server.add_bars("2024-02")] = [403]
    server.add_bars("2024-02-02")
    server.klines = make_klines("2024-02-01", "2024-03-01", "1d")
    assert get_closes_by_date(server.download_dataset(tmp_path, exclude="*-2024-02.zip")) == {"01-01": 100}
    assert [path for path, _ in server.requests if "2024-02" in path] == []
