import numpy as np
import polars as pl
import pytest
from scipy.stats import kurtosis

from purgeline.warehouse.simulation.market import Market, simulate


def simulate_returns(**market):
    return [np.diff(np.log(bars["close"].to_numpy())) for bars in simulate(Market(outages=0, **market))]


def compute_autocorrelation(values):
    return np.corrcoef(values[1:], values[:-1])[0, 1]


def test_returns_have_stylized_facts_and_no_autocorrelation():
    returns, other_returns = simulate_returns()
    assert abs(compute_autocorrelation(returns)) < 0.02
    assert compute_autocorrelation(np.abs(returns)) > 0.1
    assert kurtosis(returns) > 3
    assert np.corrcoef(returns, other_returns)[0, 1] == pytest.approx(0.47, abs=0.05)
    by_slot = np.abs(returns[95:]).reshape(-1, 96).mean(axis=0)
    assert by_slot[:4].mean() > 1.5 * by_slot[46:50].mean()


def test_injected_signal_has_configured_autocorrelation():
    assert compute_autocorrelation(simulate_returns(symbols=1, signal=0.2)[0]) == pytest.approx(0.2, abs=0.03)


def test_simulation_is_deterministic_with_gaps_and_valid_ohlc():
    bars = next(simulate(Market(days=30, outages=100)))
    assert bars.equals(next(simulate(Market(days=30, outages=100))))
    assert not bars.equals(next(simulate(Market(days=30, outages=100, seed=1))))
    assert 0.9 * 30 * 96 < bars.height < 30 * 96
    is_valid_ohlc = (pl.col("low") <= pl.min_horizontal("open", "close")) & (
        pl.col("high") >= pl.max_horizontal("open", "close")
    )
    assert bars.select(is_valid_ohlc.all()).item()
