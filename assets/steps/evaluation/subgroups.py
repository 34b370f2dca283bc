"""Subgroups whose thresholds come from the first fold's training period, which precedes every scored row."""

from collections.abc import Iterator

import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, align_to_origins
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.study.resolved_study import Study
from purgeline.assets.study.settings import SUBGROUP_FEATURES
from purgeline.assets.study.trading_days import get_trading_days
from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.features.paths.scale import SCALE_BARS
from purgeline.warehouse.role import Role

TERCILE_NAMES = ("low", "middle", "high")
_TIME_OF_DAY_NAMES = ("early", "middle", "late")
_STRESS_QUANTILE = 0.9


def assign_subgroups(loader: ModelDataLoader, origins: pl.DataFrame) -> Iterator[pl.Series]:
    """Yield a text column over `origins` for each of the study's `subgroups`."""
    study = loader.tables.study
    calendar = loader.tables.study.calendar
    for name in dict.fromkeys(study.settings.subgroups):
        if name == "year":
            column = pl.Series(get_trading_days(study, origins["origin"]).astype("datetime64[D]")).dt.year()
        elif name == "time_of_day":
            # The time of day is that of the first forecast bar.
            slots = calendar.get_slots(to_epoch_microseconds(origins["origin"]) - 1) + 1
            terciles = 3 * calendar.get_session_offsets(slots) // calendar.get_session_lengths(slots)
            column = pl.Series(_TIME_OF_DAY_NAMES).gather(terciles)
        else:
            training_values, scored_values = _load_feature_values(loader, origins, SUBGROUP_FEATURES[name])
            column = (
                _flag_stress_days(study, training_values, scored_values)
                if name == "stress"
                else _assign_terciles(training_values, scored_values)
            )
        yield column.cast(pl.String).alias(name)


def _load_feature_values(
    loader: ModelDataLoader, origins: pl.DataFrame, feature: str
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return two frames with `feature` as `value`: its rows before validation, and its rows at `origins`."""
    first_fold = read_split_plan(loader.context.get_current_manifest(loader.tables.splits)).folds[0]
    table = (
        loader.scan_step(loader.tables.features)
        .select(*ORIGIN_KEYS, value=feature)
        .filter(pl.col("symbol").is_in(loader.universe))
    )
    training_values = table.filter(
        is_in_time_range("origin", first_fold.get_span(Role.FIT)[0], first_fold.get_span(Role.VALIDATION)[0])
    ).collect()
    return training_values, origins.select(ORIGIN_KEYS).hstack(align_to_origins(origins, table))


def _assign_terciles(training_values: pl.DataFrame, scored_values: pl.DataFrame) -> pl.Series:
    low, high = (pl.lit(training_values["value"].quantile(level), pl.Float32) for level in (1 / 3, 2 / 3))
    tercile = (pl.col("value") > low).cast(pl.Int8) + (pl.col("value") > high)
    return scored_values.select(tercile.replace_strict(dict(enumerate(TERCILE_NAMES)), default=None)).to_series()


def _flag_stress_days(study: Study, training_values: pl.DataFrame, scored_values: pl.DataFrame) -> pl.Series:
    """Return whether each day's excess volatility exceeds its training 90th percentile, per row of `scored_values`.

    Excess volatility is the log scale minus the symbol's median in `training_values`, averaged over the day's rows of
    all symbols.
    """
    medians = training_values.group_by("symbol").agg(median=pl.col("value").median())

    def compute_excess_volatility(rows: pl.DataFrame) -> pl.DataFrame:
        elapsed_bars = (
            study.calendar.get_session_offsets(study.calendar.get_slots(to_epoch_microseconds(rows["origin"]) - 1)) + 1
        )
        days = rows.with_columns(day=get_trading_days(study, rows["origin"]), elapsed_bars=elapsed_bars)
        # Use the origins whose trailing scale window lies within their day, or else the day's last origin.
        days = days.with_columns(
            is_same_day=pl.col("elapsed_bars") >= pl.col("elapsed_bars").max().over("symbol", "day").clip(0, SCALE_BARS)
        )
        excess_volatility = pl.when("is_same_day").then(pl.col("value") - pl.col("median")).mean().over("day")
        return days.join(medians, "symbol", "left", maintain_order="left").select(
            "day", excess_volatility=excess_volatility
        )

    threshold = compute_excess_volatility(training_values).unique("day")["excess_volatility"].quantile(_STRESS_QUANTILE)
    return (
        compute_excess_volatility(scored_values)
        .select(pl.col("excess_volatility") > pl.lit(threshold, pl.Float32))
        .to_series()
    )
