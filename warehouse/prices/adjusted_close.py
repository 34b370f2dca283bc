"""Price factors from a vendor's adjusted close.

A vendor rescales all earlier adjusted closes at each corporate action, so their level is look-ahead. The change in
`adj_close / close` between consecutive rows of one file is not: it is the factor of the action between the two.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Flags, Floats
from purgeline.warehouse.prices.neighbors import MIN_OUTLIER_MOVE

# Ten times the rounding error of the factor between single-precision prices.
_MIN_NOISE = 1e-5
_DECIMAL_COUNTS = (6, 5, 4, 3, 2)
# Implied dividends are rounded to this amount for prices from 10 to 1,000, and proportionally outside that range.
_DIVIDEND_STEP = 0.0025
_SPLIT_TOLERANCE = 1e-4


def add_vendor_factors(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the `batches` of one file as one frame, with the `adj_factor` of each row since the symbol's previous row.

    It is null if either row lacks a positive `adj_close`, and therefore on each symbol's first row.
    """
    if not (frames := list(batches)):
        return
    rows = pl.concat(frames).sort("symbol", "ts", maintain_order=True)
    closes = rows["close"].to_numpy()
    adjusted_closes = rows["adj_close"].to_numpy()
    adjusted_closes = np.where(np.isfinite(adjusted_closes) & (adjusted_closes > 0), adjusted_closes, np.nan)
    ratios = adjusted_closes / closes
    previous_closes = np.roll(closes, 1)
    noise = _MIN_NOISE + _estimate_rounding_error(adjusted_closes) + _estimate_rounding_error(closes)
    factors = round_factors(ratios / np.roll(ratios, 1), previous_closes, noise)
    # A large factor that creates a jump instead of removing one comes from a bad adjusted close.
    moves = np.log(closes / previous_closes)
    factors[(np.abs(np.log(factors)) >= MIN_OUTLIER_MOVE) & ~explains_move(factors, moves)] = np.nan
    factors[rows["symbol"].is_first_distinct().to_numpy()] = np.nan
    yield rows.with_columns(adj_factor=pl.Series(factors, nan_to_null=True))


def round_factors(factors: Floats, previous_closes: Floats, noise: Floats | float = _MIN_NOISE) -> Floats:
    """Round `factors` to 1 if within the relative `noise`, else to a split ratio or a dividend on `previous_closes`.

    A rescaled adjusted close has other rounding errors. After this rounding it gives the same factors, bit for bit,
    unless an implied dividend lies within those errors of the midpoint between two steps.
    """
    exponents = np.floor(np.log10(previous_closes))
    steps = _DIVIDEND_STEP * 10 ** (exponents - exponents.clip(1, 2))
    dividends = np.round(previous_closes * (1 - 1 / factors) / steps) * steps
    split_ratios = round_to_split_ratios(factors)
    is_split = np.abs(np.log(factors / split_ratios)) < np.maximum(noise, _SPLIT_TOLERANCE)
    with np.errstate(divide="ignore"):
        rounded = np.where(is_split, split_ratios, previous_closes / (previous_closes - dividends))
    return np.where(np.abs(np.log(factors)) <= noise, 1.0, rounded)


def round_to_split_ratios(factors: Floats) -> Floats:
    """Return the multiple of 1/2, at least 3/2, nearest to each of `factors`, or its reciprocal for one below 1."""
    magnitudes = np.maximum(np.round(2 * np.maximum(factors, 1 / factors)) / 2, 1.5)
    return np.where(factors < 1, 1 / magnitudes, magnitudes)


def explains_move(factors: Floats, log_moves: Floats) -> Flags:
    """Return whether applying `factors` brings `log_moves` nearer to zero."""
    return np.less(np.abs(log_moves + np.log(factors)), np.abs(log_moves))


def _estimate_rounding_error(prices: Floats) -> Floats:
    """Return the relative error of the ratio of each of `prices` to the one before, from the decimals of the two."""
    units = np.zeros(len(prices))
    for decimal_count in _DECIMAL_COUNTS:
        is_rounded = np.round(prices, decimal_count) == prices
        units[is_rounded & np.roll(is_rounded, 1)] = 10.0**-decimal_count
    return units / np.minimum(prices, np.roll(prices, 1))
