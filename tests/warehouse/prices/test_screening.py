import numpy as np
import polars as pl
import pytest

from helpers.daily_prices import NEW_YEAR_INDEX, compute_returns, load_daily_rows, make_daily_rows, scale_rows
from helpers.vendor_files import (
    HEADER,
    build_dataset,
    get_check_warnings,
    make_csv_rows,
    make_timestamps,
    write_csv_file,
)


@pytest.mark.parametrize(
    ("index", "factors"),
    [
        (9, {"high": 100, "close": 100}),
        (NEW_YEAR_INDEX - 1, {"prices": 0.5}),
        (NEW_YEAR_INDEX, {"prices": 100}),
        (30, {"open": 0.01, "low": 0.01}),
    ],
)
def test_single_bad_price_is_reported_and_enters_no_return(tmp_path, index, factors):
    workspace, series = load_daily_rows(tmp_path, scale_rows(make_daily_rows(), index, index + 1, **factors))
    expected = compute_returns(make_daily_rows())
    expected[[index, index + 1]] = np.nan
    np.testing.assert_allclose(series.returns, expected)
    assert workspace.table("d.rejects")["row", "reason"].rows() == [(index + 2, "price outlier")]
    assert "splits" not in get_check_warnings(workspace)


def test_reverting_fall_on_heavy_volume_is_kept(tmp_path):
    rows = scale_rows(scale_rows(make_daily_rows(), 30, 32, low=0.5, volume=10), 30, 31, close=0.5)
    rows = scale_rows(rows, 31, 32, open=0.5)
    np.testing.assert_allclose(load_daily_rows(tmp_path, rows)[1].returns, compute_returns(rows))


def test_doubtful_last_close_is_withheld_until_the_next_bar_confirms_it(tmp_path):
    rows = scale_rows(scale_rows(make_daily_rows(), 30, 31, low=0.6, close=0.6), 31, prices=0.6)
    workspace, series = load_daily_rows(tmp_path, rows[:31])
    assert (len(series), workspace.table("d.rejects")["reason"].to_list()) == (30, ["unconfirmed price"])
    np.testing.assert_allclose(load_daily_rows(tmp_path, rows)[1].returns, compute_returns(rows))


def test_bad_price_does_not_enter_a_resampled_bar(tmp_path):
    rows = make_csv_rows(make_timestamps("2024-01-01", 40))
    rows[22] = make_csv_rows(["2024-01-01 05:30"], 1000)[0]
    write_csv_file(tmp_path, "data/A.csv", *rows)
    assert build_dataset(tmp_path, interval="1h").table("d.bars")["high"].to_list() == [100] * 10


@pytest.mark.parametrize("index", [9, NEW_YEAR_INDEX])
def test_gap_between_two_contracts_enters_no_return(tmp_path, index):
    contract = pl.when(pl.int_range(pl.len()) < index).then(pl.lit("ESZ3")).otherwise(pl.lit("ESH4"))
    rows = scale_rows(make_daily_rows(), index, prices=1.013).with_columns(contract=contract)
    expected = compute_returns(make_daily_rows())
    expected[index] = np.log(rows[index, "close"] / rows[index, "open"])
    np.testing.assert_allclose(load_daily_rows(tmp_path, rows)[1].returns, expected)


def test_resampled_bar_with_a_roll_has_only_the_new_contract(tmp_path):
    timestamps = make_timestamps("2024-01-01", 12)
    rows = [f"{row},H" for row in make_csv_rows(timestamps[:6])] + [
        f"{row},M" for row in make_csv_rows(timestamps[6:], 125)
    ]
    write_csv_file(tmp_path, "data/A.csv", *rows, header=f"{HEADER},contract")
    bars = build_dataset(tmp_path, interval="1h").table("d.bars")
    assert bars["low", "high", "price_factor"].rows() == [(100, 100, 1), (125, 125, 0.8), (125, 125, 1)]
