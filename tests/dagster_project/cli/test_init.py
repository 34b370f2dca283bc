from datetime import timedelta

import pytest

import purgeline
from helpers.builders import build_assets, run_cli
from helpers.vendor_files import make_csv_rows, make_timestamps, write_csv_file
from purgeline.warehouse.errors import DataError
from purgeline.workspace.config import read_workspace_config
from purgeline.workspace.graph import WorkspaceGraph
from purgeline.workspace.scaffold import write_workspace


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_init_then_run_builds_bars_and_a_coverage_plot(tmp_path):
    for symbol in ("AAA", "BBB"):
        write_csv_file(tmp_path, f"my bars/{symbol}-1h.csv", *make_csv_rows(make_timestamps("2024-01-01", 200, 60)))
    write_csv_file(tmp_path, "my bars/AAA-funding.csv", "2024-01-01,0.0001", header="time,rate")
    messages = "\n".join(write_workspace(tmp_path / "work", ["my bars/*.csv"], "quantile-lab"))
    assert "400 rows of AAA, BBB" in messages
    assert "Interval: 1h" in messages
    assert "Could not know the time zone of the timestamps" in messages
    process = run_cli("run", "market", cwd=tmp_path / "work")
    assert "market/bars  400 rows" in process.stderr
    assert "market/funding  1 rows" in process.stderr
    assert next((tmp_path / "work").rglob("coverage.png")).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("first_time", "zone", "stamp"),
    [("09:30", "America/New_York", "open"), ("09:45", "America/New_York", "close"), ("14:30", "UTC", "open")],
)
def test_init_detects_the_nyse_calendar(tmp_path, first_time, zone, stamp):
    write_csv_file(
        tmp_path,
        "SPY.csv",
        *make_csv_rows(time for day in (5, 6, 7) for time in make_timestamps(f"2024-02-0{day} {first_time}", 26)),
    )
    write_workspace(tmp_path, ["SPY.csv"], "quantile-lab")
    dataset = read_workspace_config(tmp_path).datasets["market"]
    assert (dataset.calendar, dataset.timezone, dataset.stamp) == ("XNYS", zone, stamp)
    assert build_assets(purgeline.open(tmp_path), "market")["market/bars"] == 1


def test_init_rejects_an_ambiguous_date_order_until_it_is_set(tmp_path):
    write_csv_file(tmp_path, "A.csv", *make_csv_rows(["06/01/2024", "07/01/2024"]))
    with pytest.raises(DataError, match=r"(?s)date_order.*--set"):
        write_workspace(tmp_path, ["A.csv"], "quantile-lab")
    write_workspace(tmp_path, ["A.csv"], "quantile-lab", settings=["date_order=dmy", "symbol=0700"])
    dataset = read_workspace_config(tmp_path).datasets["market"]
    assert (dataset.interval, dataset.symbol) == (timedelta(days=1), "0700")
    with pytest.raises(DataError, match="exists"):
        write_workspace(tmp_path, ["A.csv"], "quantile-lab")


def test_init_sets_up_a_download_without_starting_it(tmp_path):
    assert run_cli("init", "--binance", "btcusdt", "--set", "market=um", cwd=tmp_path).returncode == 0
    assert read_workspace_config(tmp_path).datasets["market"].symbols == ("BTCUSDT",)
    assert "market/funding" in [step.key for step in WorkspaceGraph(tmp_path).steps]
    assert [path.name for path in tmp_path.iterdir()] == ["purgeline.yaml"]
