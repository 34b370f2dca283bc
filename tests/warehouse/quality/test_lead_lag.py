"""Tests of the detection of a symbol whose timestamps are shifted against the others'."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from helpers.builders import CALENDAR_15M, build_assets, configure_workspace, make_bars
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.quality.lead_lag import detect_symbol_shift
from purgeline.warehouse.simulation.market import Market, simulate


def shift_symbols(bars, symbols, offset):
    return bars.with_columns(ts=pl.when(pl.col("symbol").is_in(symbols)).then(pl.col("ts") + offset).otherwise("ts"))


@pytest.mark.parametrize(
    ("symbol_count", "shifted", "lag"),
    [(2, ("SIM1",), 1), (2, ("SIM2",), 1), (3, ("SIM2",), -1), (5, ("SIM4",), 20), (4, ("SIM1", "SIM3"), 1)],
)
def test_shifted_symbols_and_lag_are_identified(symbol_count, shifted, lag):
    bars = pl.concat(simulate(Market(symbols=symbol_count, days=20)))
    assert detect_symbol_shift(bars, CALENDAR_15M) is None
    shift = detect_symbol_shift(shift_symbols(bars, shifted, lag * timedelta(minutes=15)), CALENDAR_15M)
    assert (shift.symbols, shift.lag) == (shifted, lag)


def test_independent_constant_and_slowly_reacting_symbols_are_not_shifted():
    returns, independent = np.random.default_rng(0).normal(0, 0.01, (2, 2000))
    slow = 0.4 * returns + 0.6 * np.roll(returns, 1)
    series = {"A": returns, "B": independent, "C": slow, "D": 0 * returns}
    bars = pl.concat(make_bars(np.exp(values.cumsum()), symbol) for symbol, values in series.items())
    assert detect_symbol_shift(bars, CALENDAR_15M) is None


def test_shift_in_one_month_fails_the_run_unless_check_stamps_is_false(tmp_path):
    bars = pl.concat(simulate(Market(days=120, interval="1h")))
    is_february = pl.col("ts").dt.month() == 2
    shifted = shift_symbols(bars.filter(is_february), ["SIM2"], timedelta(hours=1)).filter(is_february)
    pl.concat([bars.filter(~is_february), shifted]).sort("symbol", "ts").write_parquet(tmp_path / "bars.parquet")
    dataset = {"files": "bars.parquet", "interval": "1h"}
    with pytest.raises(DataError, match=r"SIM2 appear 1h late relative to SIM1.*`stamp: open`.*check_stamps"):
        build_assets(configure_workspace(tmp_path, datasets={"sim": dataset}), "sim/bars")
    unchecked = configure_workspace(tmp_path, datasets={"sim": dataset | {"check_stamps": False}})
    build_assets(unchecked, "sim/bars")
    assert unchecked.table("sim.bars")["symbol"].n_unique() == 2
    with pytest.raises(DataError, match="lead_lag"):
        build_assets(configure_workspace(tmp_path, datasets={"sim": dataset}), "sim/bars")


def test_real_hourly_eth_timestamped_at_its_close_fails_the_run(real_data, tmp_path):
    def build_bars(eth_delay_hours):
        for symbol, hours in {"BTCUSDT": 0, "ETHUSDT": eth_delay_hours}.items():
            bars = pl.read_parquet(real_data / "crypto" / "spot_1h" / f"{symbol}.parquet").tail(9000)
            bars.with_columns(pl.col("ts") + timedelta(hours=hours)).write_parquet(tmp_path / f"{symbol}.parquet")
        workspace = configure_workspace(tmp_path, datasets={"spot": {"files": "*.parquet", "interval": "1h"}})
        return build_assets(workspace, "spot/bars")

    assert "spot/bars" in build_bars(0)
    with pytest.raises(DataError, match="ETHUSDT appear 1h late relative to BTCUSDT"):
        build_bars(1)
