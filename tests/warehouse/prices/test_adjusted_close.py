import numpy as np
import polars as pl
import pytest

from helpers.daily_prices import NEW_YEAR_INDEX, compute_returns, load_daily_rows, make_daily_rows, scale_rows
from helpers.vendor_files import get_check_warnings, load_bar_file
from purgeline.warehouse.store.store import BlockStore


def make_adjusted_rows():
    """Return rows with a dividend, a 60% distribution and a 4:1 split, whose `adj_close` has the true returns."""
    rows = make_daily_rows().with_columns(adj_close=pl.col("close") * 0.37)
    rows = scale_rows(rows, 7, prices=1 - 0.5 / rows[6, "close"])
    return scale_rows(scale_rows(rows, NEW_YEAR_INDEX, prices=0.4321), 30, prices=0.25, volume=4)


def test_adjusted_close_gives_total_returns_and_leaves_stored_prices_unchanged(tmp_path):
    rows = make_adjusted_rows()
    workspace, series = load_daily_rows(tmp_path, rows)
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=5e-5)
    np.testing.assert_allclose(series["volume"], make_daily_rows()["volume"])
    assert workspace.table("d.bars")["close"].equals(rows["close"])
    assert series["close"][:7].tolist() == rows["close"][:7].to_list()
    assert "splits" not in get_check_warnings(workspace)


@pytest.mark.parametrize("later_start", [0, 25, 35], ids=["all rows", "overlap", "no overlap"])
def test_later_file_with_rescaled_adjusted_close_changes_no_earlier_bar(tmp_path, later_start):
    rows = make_adjusted_rows().with_columns(pl.col("adj_close").cast(pl.Float32))
    workspace, _ = load_daily_rows(tmp_path, rows[:35])
    earlier_bars = workspace.table("d.bars")
    first_block = BlockStore(tmp_path).read_manifest("d/bars").blocks[0].content
    rescaled = rows[later_start:].with_columns(pl.col("adj_close") * 0.9713)
    workspace, series = load_daily_rows(tmp_path, rescaled, "B.csv" if later_start else "A.csv")
    assert workspace.table("d.bars")[:35].equals(earlier_bars)
    assert BlockStore(tmp_path).read_manifest("d/bars").blocks[0].content == first_block
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=5e-5)


def test_distribution_on_the_first_row_of_a_later_file_is_applied(tmp_path):
    rows = make_adjusted_rows()
    load_daily_rows(tmp_path, rows[:NEW_YEAR_INDEX])
    _, series = load_daily_rows(tmp_path, rows[NEW_YEAR_INDEX:], "B.csv")
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=5e-5)


@pytest.mark.parametrize(
    "adjusted_close",
    [(pl.col("close") * 0.37).round(2), pl.col("close") * pl.when(pl.int_range(pl.len()) == 9).then(100).otherwise(1)],
    ids=["rounded to cents", "one bad value"],
)
def test_errors_in_the_adjusted_close_give_no_factor(tmp_path, adjusted_close):
    make_daily_rows().with_columns(adj_close=adjusted_close).write_csv(tmp_path / "A.csv")
    rows, _ = load_bar_file(tmp_path / "A.csv", calendar="XNYS", interval="1d")
    assert set(rows["adj_factor"].drop_nulls()) == {1}


def test_real_distribution_is_no_loss(real_data):
    rows, _ = load_bar_file(real_data / "equities/us_daily/WY.parquet", calendar="XNYS", interval="1d")
    returns = rows.select("ts", value=(pl.col("close") * pl.col("adj_factor") / pl.col("close").shift()).log())
    assert returns.filter(pl.col("ts").dt.date() == pl.date(2010, 7, 20))["value"].item() == pytest.approx(
        0.034, abs=5e-4
    )
