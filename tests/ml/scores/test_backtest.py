import numpy as np
import pytest

from purgeline.ml.scores.accounting import compound_returns, compute_funding_paid, compute_turnover
from purgeline.ml.scores.backtest import TradeCandidates


def make_candidates(signal, gross_return, horizon=1, stride=1, entry_gap=0.0):
    start = stride * np.arange(len(signal))
    zeros = np.zeros(len(signal))
    return TradeCandidates(
        start, start + horizon, np.array(signal, float), np.array(gross_return, float), zeros, zeros + entry_gap
    )


def test_funding_is_correct_when_settlement_interval_changes():
    settlement_times = np.array([0, 480, 960, 1020, 1080, 1140])
    paid = compute_funding_paid(settlement_times, np.full(6, 1e-4), np.array([930]), np.array([1110]))
    assert 10_000 * paid[0] == pytest.approx(3.00)


def test_funding_is_unknown_outside_the_settlements_and_where_one_is_missing():
    open_times = np.array([-1, 0, 15, 17, 32, 47, 48, 90])
    paid = compute_funding_paid(np.array([0, 8, 16, 32, 40, 48]), np.arange(6.0), open_times, open_times + 1)
    np.testing.assert_array_equal(paid, [np.nan, 0, 2, np.nan, 0, 5, np.nan, np.nan])


def test_short_earns_nothing_on_a_driftless_price_and_can_lose_more_than_its_capital():
    profit = make_candidates([-1] * 3, np.log([1.04, 0.96, 2.5])).compute_results(np.arange(3)).profit
    assert profit.tolist() == pytest.approx([-0.04, 0.04, -1.5])
    assert compound_returns(np.array([-1.5, -1.5])) == -1


def test_turnover_counts_only_changes_of_position():
    positions = np.array([1, 1, 1, -1, -1, 0.5])
    follows_previous = np.array([False, True, True, True, False, True])
    assert compute_turnover(positions, follows_previous).tolist() == [0.5, 0, 0, 1.5, 0.5, 1]


def test_always_long_is_buy_and_hold_across_overnight_gaps():
    opens = np.array([100.0, 90, 130, 120])
    closes = np.array([95.0, 110, 125, 150])
    candidates = make_candidates([1] * 4, np.log(closes / opens), entry_gap=np.log(opens / [99, *closes[:-1]]))
    results = candidates.compute_results(np.arange(4))
    assert compound_returns(results.profit) == pytest.approx(0.5)
    assert results.turnover.sum() == 1


@pytest.mark.parametrize("next_signal", [1, 0, -1])
def test_gap_after_a_trade_does_not_depend_on_the_next_signal(next_signal):
    candidates = make_candidates([1, next_signal], [0, 0], entry_gap=np.log([1.5, 0.9]))
    results = candidates.compute_results(candidates.select_trades(np.ones(2, bool), 0))
    assert results.profit.sum() == pytest.approx(-0.1)


def test_open_position_blocks_new_trades_for_full_horizon():
    candidates = make_candidates([0.1, 1, 1, -1, 1, 0, 0, -1, 1, 1], [0.01] * 10, horizon=3)
    trade_rows = candidates.select_trades(np.ones(10, bool), threshold=0.5)
    assert trade_rows.tolist() == [1, 4, 7]
    assert candidates.compute_results(trade_rows).profit == pytest.approx(np.array([1, 1, -1]) * (np.e**0.01 - 1))


def test_missing_outcome_does_not_affect_trade_selection():
    assert make_candidates([1, 1, 1], [np.nan, 0.5, 0.5], horizon=2).select_trades(np.ones(3, bool), 0).tolist() == [
        0,
        2,
    ]


def test_threshold_rises_with_cost_and_ignores_non_tuning_rows():
    signal = np.random.default_rng(0).uniform(0, 1, 4000)
    is_tuning_row = np.arange(4000) < 2000
    low, high = make_candidates(signal, signal / 1000, stride=2).tune_thresholds(is_tuning_row, np.array([0, 8e-4]))
    assert (low, high) == pytest.approx((0, 0.8), abs=0.03)
    assert (
        make_candidates(signal, np.where(is_tuning_row, signal / 1000, -1), stride=2).tune_thresholds(
            is_tuning_row, np.array([8e-4])
        )[0]
        == high
    )


def test_threshold_stays_at_zero_when_holding_avoids_the_cost():
    signal = np.random.default_rng(0).uniform(0, 1, 2000)
    assert make_candidates(signal, signal / 1000).tune_thresholds(np.ones(2000, bool), np.array([8e-4]))[0] == 0
