"""The accounting of positions: simple returns, turnover and funding.

A position is a signed fraction of capital, such as 1 for long and -1 for short.
"""

import numpy as np

from purgeline.ml.arrays import Bools, Floats, Ints

# A settlement is missing from an interval that is longer than both adjacent intervals by this factor.
_MISSING_SETTLEMENT_FACTOR = 1.5


def compute_simple_returns(positions: Floats, log_returns: Floats) -> Floats:
    """Return the profit of `positions` over `log_returns`, as a fraction of capital. A short earns 1 - exp(r)."""
    return positions * np.expm1(log_returns)


def compute_turnover(positions: Floats, follows_previous: Bools) -> Floats:
    """Return the turnover of each of the consecutive `positions`, in round trips.

    `follows_previous` is true where a position starts as the previous one ends, so only their difference is traded.
    Otherwise the previous position pays for its exit, as the last one does, and this one for its entry.
    """
    previous = np.where(follows_previous, np.append(0.0, positions)[:-1], 0.0)
    is_closed = ~np.append(follows_previous, False)[1:]
    return np.asarray((np.abs(positions - previous) + is_closed * np.abs(positions)) / 2)


def compound_returns(simple_returns: Floats) -> float:
    """Return the total return of consecutive `simple_returns`, reinvested. A loss of all capital is final."""
    return float(np.maximum(1 + simple_returns, 0).prod() - 1)


def compute_funding_paid(settlement_times: Ints, rates: Floats, open_times: Ints, close_times: Ints) -> Floats:
    """Return the sum of the `rates` that a long position pays: those settled in (`open_times`, `close_times`].

    The sum is NaN if the position is open before the first settlement, after the last, or where one is missing.
    """
    intervals = np.diff(settlement_times).astype(np.float64)
    padded = np.pad(intervals, 1, constant_values=np.inf)
    is_incomplete = intervals > _MISSING_SETTLEMENT_FACTOR * np.maximum(padded[:-2], padded[2:])
    # Interval i ends at settlement i. The first and the last are unbounded.
    incomplete_counts = np.cumsum([0, 1, *is_incomplete, 1])
    first_intervals = np.searchsorted(settlement_times, open_times, side="right")
    last_intervals = np.searchsorted(settlement_times, close_times, side="left")
    cumulative_rates = np.concatenate([[0.0], np.cumsum(rates)])
    paid = (
        cumulative_rates[np.searchsorted(settlement_times, close_times, side="right")]
        - cumulative_rates[first_intervals]
    )
    return np.where(incomplete_counts[last_intervals + 1] > incomplete_counts[first_intervals], np.nan, paid)
