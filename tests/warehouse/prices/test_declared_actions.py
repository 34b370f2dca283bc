import numpy as np
import polars as pl
import pytest

from helpers.daily_prices import compute_returns, load_daily_rows, make_daily_rows, scale_rows
from purgeline.warehouse.errors import DataError

SPLIT_INDEX = 30


def make_rows_with_actions(adjusted, dividend):
    """Return rows whose columns declare two dividends and a 5:4 split, with prices that are `adjusted` as named."""
    rows = make_daily_rows()
    for index in (8, 15) if adjusted != "all" else ():
        rows = scale_rows(rows, index, prices=1 - dividend / rows[index - 1, "close"])
    if adjusted == "none":
        rows = scale_rows(rows, SPLIT_INDEX, prices=0.8)
    index = pl.int_range(pl.len())
    return rows.with_columns(dividends=index.is_in([8, 15]) * dividend, splits=(index == SPLIT_INDEX) * 1.25)


@pytest.mark.parametrize("adjusted", ["none", "splits", "all"])
def test_actions_are_applied_only_if_the_prices_do_not_include_them(tmp_path, adjusted):
    _, series = load_daily_rows(tmp_path, make_rows_with_actions(adjusted, 2), actions="data/A.csv")
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=1e-12)


def test_actions_are_not_applied_on_top_of_an_adjusted_close(tmp_path):
    rows = make_rows_with_actions("none", 0.05).with_columns(adj_close=make_daily_rows()["close"])
    _, series = load_daily_rows(tmp_path, rows, actions="data/A.csv")
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=5e-5)


@pytest.mark.parametrize("adjusted", ["splits", "all"])
def test_dividends_too_small_to_test_require_the_adjusted_setting(tmp_path, adjusted):
    rows = make_rows_with_actions(adjusted, 0.05)
    with pytest.raises(DataError, match="`adjusted: all`"):
        load_daily_rows(tmp_path, rows, actions="data/A.csv")
    _, series = load_daily_rows(tmp_path, rows, actions="data/A.csv", adjusted=adjusted)
    np.testing.assert_allclose(series.returns, compute_returns(make_daily_rows()), atol=1e-12)
