import pytest

from helpers.binance_server import make_klines, to_milliseconds
from helpers.builders import parse_utc
from purgeline.warehouse.downloads import binance
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.store.layout import compute_month_digests

LIVE = {"interval": "1h", "since": "2024-04-01", "until": None}
KLINES_PATH = "/api/v3/klines"


@pytest.fixture
def live_server(server):
    """At 00:30 on April 3, the archive has April 1, and the REST API also has the unfinished bar of 00:00."""
    server.now = "2024-04-03 00:30"
    server.add_klines("2024-04-01", make_klines("2024-04-01", "2024-04-02"))
    server.klines = make_klines("2024-04-01", "2024-04-03 01:00")
    return server


def list_start_times(server):
    return [int(query["startTime"]) for _, query in server.rest_requests if query]


def test_tail_ends_at_the_last_finished_bar_and_is_requested_once(tmp_path, live_server):
    bars = live_server.download_dataset(tmp_path, **LIVE).table("d.bars")
    assert (bars.height, bars["ts"].max()) == (48, parse_utc("2024-04-02 23:00"))
    assert list_start_times(live_server) == [to_milliseconds("2024-04-02")]
    live_server.download_dataset(tmp_path, **LIVE)
    assert live_server.rest_requests == []


def test_bar_is_unfinished_until_the_server_clock_passes_its_close(tmp_path, live_server):
    live_server.server_time = "2024-04-02 23:59"
    assert live_server.download_dataset(tmp_path, **LIVE).table("d.bars")["ts"].max() == parse_utc("2024-04-02 22:00")


@pytest.mark.parametrize("archive_close", [100, 101])
def test_archive_supersedes_rest_rows_and_their_file_is_retained(tmp_path, live_server, archive_close):
    bars_before = live_server.download_dataset(tmp_path, **LIVE).table("d.bars")
    live_server.add_klines("2024-04-02", make_klines("2024-04-02", "2024-04-03", close=archive_close))
    workspace = live_server.download_dataset(tmp_path, **LIVE)
    bars = workspace.table("d.bars")
    assert bars["close"].to_list() == [100] * 24 + [archive_close] * 24
    assert (compute_month_digests(bars) == compute_month_digests(bars_before)) == (archive_close == 100)
    assert workspace.table("d.files")["file"].str.ends_with(".zip").all()
    assert [path.name for path in tmp_path.rglob("*.csv")] == ["BTCUSDT-1h-rest-20240402T0000-20240402T2300.csv"]


def test_short_daily_file_is_completed_from_stored_rest_rows(tmp_path, live_server):
    live_server.download_dataset(tmp_path, **LIVE)
    live_server.add_klines("2024-04-02", make_klines("2024-04-02", "2024-04-02 07:00", close=101))
    workspace = live_server.download_dataset(tmp_path, **LIVE)
    assert workspace.table("d.bars")["close"].to_list() == [100] * 24 + [101] * 7 + [100] * 17
    assert (workspace.table("d.source_rows").height, live_server.rest_requests) == (48, [])


def test_single_row_tail_is_not_mistaken_for_a_whole_resampled_bar(tmp_path, live_server):
    live_server.now = "2024-04-03 01:30"
    bars = live_server.download_dataset(tmp_path, **LIVE | {"interval": "3h"}).table("d.bars")
    assert bars["volume"].to_list() == [15] * 16


def test_pages_are_contiguous_and_spaced(tmp_path, server):
    server.klines = make_klines("2024-04-02", "2024-04-04", "1m")
    server.server_time = "2024-04-03 12:01"
    bars = server.download_dataset(tmp_path, **LIVE | {"interval": "1m"}).table("d.bars")
    assert bars["ts"].dt.epoch("ms").to_list() == [kline[0] for kline in server.klines[: 36 * 60]]
    assert server.sleeps == pytest.approx([0, 0, 0.04, 0.04], abs=1e-3)


@pytest.mark.parametrize(
    ("path", "fault", "expected_seconds"),
    [(KLINES_PATH, (429, {"Retry-After": 7}), 7), ("/api/v3/time", (200, {"X-MBX-USED-WEIGHT-1M": 5900}), 61)],
)
def test_client_waits_as_the_response_headers_require(tmp_path, live_server, path, fault, expected_seconds):
    live_server.faults[path] = [fault]
    assert live_server.download_dataset(tmp_path, **LIVE).table("d.bars").height == 48
    assert sum(live_server.sleeps) == pytest.approx(expected_seconds)


@pytest.mark.parametrize("status", [418, 429])
def test_long_retry_after_suspends_requests_across_runs(tmp_path, live_server, status):
    live_server.faults[KLINES_PATH] = [(status, {"Retry-After": 600})]
    assert live_server.download_dataset(tmp_path, **LIVE).table("d.bars").height == 24
    assert len(list_start_times(live_server)) == 1
    live_server.download_dataset(tmp_path, **LIVE)
    assert live_server.rest_requests == []
    live_server.now = "2024-04-03 00:41"
    assert live_server.download_dataset(tmp_path, **LIVE).table("d.bars").height == 48


@pytest.mark.parametrize(("status", "attempt_count"), [(451, 1), (400, 1), (503, 3)])
def test_refused_request_is_reported_and_the_archive_is_used(tmp_path, live_server, caplog, status, attempt_count):
    live_server.faults[KLINES_PATH] = [(status, {})] * 9
    assert live_server.download_dataset(tmp_path, **LIVE).table("d.bars").height == 24
    assert len(list_start_times(live_server)) == attempt_count
    assert f"HTTP {status}" in caplog.text


def test_default_rest_host_is_used_only_with_the_default_archive(tmp_path, live_server):
    # The fixture points the default REST hosts at the server too, so a request to them would be recorded.
    assert live_server.download_dataset(tmp_path, **LIVE, rest_url=None).table("d.bars").height == 24
    assert live_server.rest_requests == []
    assert binance.resolve_rest_url(Dataset(source="binance", symbols="BTCUSDT", interval="1h")) == live_server.url


def test_delisted_symbol_gets_no_tail(tmp_path, server):
    server.add_bars("2024-01")
    server.klines = make_klines("2024-01-01", "2024-04-03", "1d")
    assert server.download_dataset(tmp_path, until=None).table("d.bars").height == 1


def test_funding_tail_is_superseded_by_the_monthly_file_without_duplicates(tmp_path, server):
    settings = {"market": "um", "since": "2024-03-31", "until": None}
    server.add_bars("2024-03-31", market="futures/um")
    times = ["2024-03-31 00:00", "2024-03-31 08:00", "2024-03-31 16:00", "2024-04-01 00:00", "2024-04-01 01:00"]
    server.funding_rates = {to_milliseconds(time) + 3: f"0.000{index}0" for index, time in enumerate(times)}
    expected_rows = [(parse_utc(time), float(f"0.000{index}")) for index, time in enumerate(times)]
    assert (
        server.download_dataset(tmp_path, **settings).table("d.funding")["ts", "funding_rate"].rows() == expected_rows
    )
    server.add_funding("2024-03", {to_milliseconds(time): f"0.000{index}" for index, time in enumerate(times[:3])})
    funding = server.download_dataset(tmp_path, **settings).table("d.funding")
    assert funding["ts", "funding_rate"].rows() == expected_rows
    assert funding["file"].str.ends_with(".zip").to_list() == [True] * 3 + [False] * 2


def test_rest_api_replaces_an_old_damaged_funding_file(tmp_path, server):
    server.add_bars("2024-01", market="futures/um")
    server.funding_rates = {to_milliseconds("2024-01-01"): "0.0001"}
    server.files[server.add_funding("2024-01", server.funding_rates) + ".CHECKSUM"] = b"0" * 64
    funding = server.download_dataset(tmp_path, market="um", until="2024-01-02").table("d.funding")
    assert funding["funding_rate"].to_list() == [0.0001]
