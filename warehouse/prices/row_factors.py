"""The price factors that source rows imply by themselves: from an adjusted close, or from a change of contract."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from purgeline.warehouse.prices.adjusted_close import explains_move, round_factors, round_to_split_ratios
from purgeline.warehouse.prices.neighbors import PreviousRow, shift_by_symbol
from purgeline.warehouse.store.layout import get_symbol_row_ranges

# The columns of source rows that the factors come from. They are not columns of the bars.
EVIDENCE_SCHEMA = pl.Schema({"adj_close": pl.Float64(), "adj_factor": pl.Float64(), "contract": pl.String()})
ROW_FACTOR_COLUMNS = ("price_factor", "volume_factor")


def share_vendor_factors(rows: pl.DataFrame) -> pl.DataFrame:
    """Give duplicate `rows` the first non-null `adj_factor` among them, since a file's first row has none."""
    if "adj_factor" not in rows.columns:
        return rows
    return rows.with_columns(pl.col("adj_factor").sort_by("file", "row").drop_nulls().first().over("symbol", "ts"))


def add_row_factors(rows: pl.DataFrame, previous_rows: Mapping[str, PreviousRow]) -> pl.DataFrame:
    """Add ROW_FACTOR_COLUMNS to `rows`, which are unique and sorted by symbol and time.

    At a roll, the price factor is the old contract's last close over the new one's first open.
    """
    runs = get_symbol_row_ranges(rows)
    closes = rows["close"].to_numpy()
    previous_closes = shift_by_symbol(closes, runs, {symbol: row.close for symbol, row in previous_rows.items()})
    gap_ratios = rows["open"].to_numpy() / previous_closes
    factors = np.ones(rows.height)
    if "adj_factor" in rows.columns:
        ratios = rows["adj_close"].to_numpy() / closes
        ratios[ratios <= 0] = np.nan
        first_ratios = {symbol: row.adjustment_ratio for symbol, row in previous_rows.items()}
        # Between two files the ratio also changes if they were adjusted on different dates, so the prices must agree.
        changes = round_factors(ratios / shift_by_symbol(ratios, runs, first_ratios), previous_closes)
        is_action = (changes > 1) | (changes == round_to_split_ratios(changes))
        changes = np.where(is_action & explains_move(changes, np.log(gap_ratios)), changes, 1.0)
        factors = rows["adj_factor"].fill_null(pl.Series(changes)).to_numpy()
    volume_factors = np.where(factors == round_to_split_ratios(factors), 1 / factors, 1.0)
    if "contract" in rows.columns:
        contracts = rows["contract"].cast(pl.String)
        previous_contracts = contracts.shift().scatter(
            [run.start for run in runs.values()],
            pl.Series(
                [row.contract if (row := previous_rows.get(symbol)) else None for symbol in runs], dtype=pl.String
            ),
        )
        is_roll = (contracts != previous_contracts).fill_null(False).to_numpy()
        factors = np.where(is_roll & (factors == 1), 1 / gap_ratios, factors)
    return rows.with_columns(price_factor=factors, volume_factor=volume_factors)


def flag_rows_before_roll(rows: pl.DataFrame) -> pl.Series:
    """Flag the `rows` whose contract is not the last of their `bar`, so that a resampled bar has one contract."""
    contract = pl.col("contract")
    return rows.select((contract != contract.last().over("symbol", "bar")).fill_null(False)).to_series()


def drop_rows(rows: pl.DataFrame, is_dropped: pl.Series) -> pl.DataFrame:
    """Remove the `rows` where `is_dropped`, and multiply their factors into those of the symbol's next row."""
    if ROW_FACTOR_COLUMNS[0] in rows.columns:
        groups = pl.lit((~is_dropped).cum_sum(reverse=True))
        rows = rows.with_columns(pl.col(ROW_FACTOR_COLUMNS).cum_prod().over("symbol", groups))
    return rows.filter(~is_dropped)
