"""Maps origins to trading days, the unit by which rows are resampled and grouped."""

import polars as pl

from purgeline.assets.study.resolved_study import Study
from purgeline.ml.scores.bootstrap import DayBootstrap
from purgeline.warehouse.arrays import Ints, to_epoch_microseconds


def get_trading_days(study: Study, origins: pl.Series) -> Ints:
    """Return the trading day of the bar that closes at each of `origins`, in days since the epoch."""
    return study.calendar.get_session_dates(study.calendar.get_slots(to_epoch_microseconds(origins) - 1))


def make_day_bootstrap(study: Study, origins: pl.Series) -> DayBootstrap:
    """Return a block bootstrap over the trading days of `origins`, sized for the longest horizon of `study`."""
    horizon_days = -(-study.horizons[-1] // study.calendar.slots_per_day)
    return DayBootstrap(get_trading_days(study, origins), horizon_days, study.settings.seed)
