"""Backtesting of a forecast's signals, with one open position per symbol and transaction costs."""

from dataclasses import dataclass

import numpy as np

from purgeline.ml.arrays import Bools, Floats, Ints
from purgeline.ml.scores.accounting import compute_simple_returns, compute_turnover

# Candidate thresholds, as the fraction of signals that each excludes, least confident first.
_THRESHOLD_QUANTILES = (0, 0.5, 0.8, 0.9, 0.95, 0.99)
_MIN_TRADE_COUNT = 30
# With only one or two distinct confidences per fold, a threshold would select folds, not signals.
_MIN_DISTINCT_CONFIDENCES = 8


@dataclass(frozen=True)
class TradeResults:
    """Each trade's `side`, its `turnover` in round trips, and its cash flows as fractions of its value at entry."""

    side: Floats
    gross: Floats
    gap: Floats
    funding: Floats
    turnover: Floats

    @property
    def profit(self) -> Floats:
        """The return before transaction costs, or NaN if a price or a funding rate is unknown."""
        return self.gross + self.gap - self.funding


@dataclass(frozen=True)
class TradeCandidates:
    """The origins at which a position could be opened, sorted by symbol and time.

    A position is held from slot `start` to slot `end`, and the slots of different symbols are far apart. `gross_return`
    is a long position's log return from the next bar's open, or NaN if a price is missing. `funding` is the sum of the
    funding rates that it pays, or NaN if unknown. `entry_gap` is the log return from the origin's close to that open,
    or NaN if the origin is not tradable.
    """

    start: Ints
    end: Ints
    signal: Floats
    gross_return: Floats
    funding: Floats
    entry_gap: Floats

    def select_trades(self, is_eligible: Bools, threshold: float) -> Ints:
        """Return the rows that open a position: `is_eligible`, with a signal of at least `threshold`, and none open.

        The selection does not depend on any outcome.
        """
        rows = np.flatnonzero(is_eligible & (np.abs(self.signal) >= threshold) & (self.signal != 0))
        next_indices = np.searchsorted(self.start[rows], self.end[rows])
        if np.array_equal(next_indices, np.arange(1, len(rows) + 1)):
            return rows
        selected = []
        index = 0
        next_index_list = next_indices.tolist()
        while index < len(rows):
            selected.append(index)
            index = next_index_list[index]
        return rows[selected]

    def compute_results(self, rows: Ints) -> TradeResults:
        """Return the results of the trades at `rows`.

        A trade that ends at a tradable origin is held until the next open, where it is kept, reversed or closed. An
        exit at the close, on a signal computed from that close, would be look-ahead.
        """
        side = np.sign(self.signal[rows])
        end = self.end[rows]
        next_rows = np.minimum(np.searchsorted(self.start, end), len(self.start) - 1)
        exit_gap = np.where(self.start[next_rows] == end, np.nan_to_num(self.entry_gap[next_rows]), 0.0)
        gross = compute_simple_returns(side, self.gross_return[rows])
        gap = compute_simple_returns(side, self.gross_return[rows] + exit_gap) - gross
        turnover = compute_turnover(side, follows_previous=self.start[rows] == np.roll(end, 1))
        return TradeResults(side, gross, gap, side * self.funding[rows], turnover)

    def tune_thresholds(self, is_tuning_row: Bools, costs: Floats) -> Floats:
        """Return, for each round-trip cost in `costs`, the threshold with the highest profit on the tuning rows."""
        if len(np.unique(np.abs(self.signal[is_tuning_row]))) < _MIN_DISTINCT_CONFIDENCES:
            return np.zeros(len(costs))
        candidates = np.unique([0, *np.quantile(np.abs(self.signal[is_tuning_row]), _THRESHOLD_QUANTILES[1:])])
        results = [self.compute_results(self.select_trades(is_tuning_row, threshold)) for threshold in candidates]
        counts = np.array([np.count_nonzero(~np.isnan(result.profit)) for result in results])
        totals = np.column_stack(
            [np.nansum(result.profit - costs[:, None] * result.turnover, axis=1) for result in results]
        )
        best_thresholds: Floats = candidates[
            np.where((counts >= _MIN_TRADE_COUNT) | (candidates == 0), totals, -np.inf).argmax(axis=1)
        ]
        return best_thresholds
