"""Assignment of origins to roles within a fold, with purging and embargo."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import Ints, to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold


def compute_purge_ends(origins: Ints, calendar: Calendar, horizon: int, embargo: int) -> Ints:
    """Return for each of `origins` the scheduled end of `horizon`, or the end of `embargo` if that is later.

    `horizon` is the longest horizon, in bars. `origins`, `embargo` and the result are in microseconds.
    """
    return np.maximum(calendar.get_close_times(calendar.get_slots(origins - 1) + horizon), origins + embargo)


def build_split_table(
    origins: pl.DataFrame, folds: Sequence[Fold], purge_ends: Ints, held_out: Collection[str] = (), purge: bool = True
) -> pl.DataFrame:
    """Return the rows of `origins` that lie in each of `folds`, with the columns `fold`, `role` and `period`.

    An origin whose entry in `purge_ends` reaches the end of its period gets the role `purged`, and `period` keeps its
    original role. Symbols in `held_out` get no training rows. If `purge` is false, training rows are not purged; the
    holdout stays protected.
    """
    return pl.concat(_assign_and_purge_fold(origins, fold, purge_ends, held_out, purge) for fold in folds)


def _assign_and_purge_fold(
    origins: pl.DataFrame, fold: Fold, purge_ends: Ints, held_out: Collection[str], purge: bool
) -> pl.DataFrame:
    origin_times = to_epoch_microseconds(origins["origin"])
    period_indices = np.full(len(origin_times), -1)
    is_purged = np.zeros(len(origin_times), np.bool_)
    for index, period in enumerate(fold.periods):
        start, end = period.span
        in_period = (start <= origin_times) & (origin_times < end)
        if period.symbol:
            in_period &= (origins["symbol"] == period.symbol).to_numpy()
        if held_out and period.role in TRAINING_ROLES:
            in_period &= ~origins["symbol"].is_in(list(held_out)).to_numpy()
        period_indices[in_period] = index
        is_purged |= in_period & (purge_ends >= end) & (purge or period.role not in TRAINING_ROLES)
    in_fold = period_indices >= 0
    # Without `dtype`, Polars infers an Enum column from enum members.
    role_names = pl.Series([*(period.role for period in fold.periods), Role.PURGED], dtype=pl.String)
    return origins.filter(in_fold).select(
        pl.lit(fold.number, pl.Int32).alias("fold"),
        pl.all(),
        role=role_names.gather(np.where(is_purged, len(fold.periods), period_indices)[in_fold]),
        period=role_names.gather(period_indices[in_fold]),
    )
