"""Deciding which declared corporate actions the prices do not yet include, from the gaps on their ex-dates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.prices.actions import CorporateAction
from purgeline.warehouse.store.layout import get_symbol_row_ranges
from purgeline.warehouse.timestamps import DAY

AdjustedFor = Literal["none", "splits", "all"]
# An action of at least this log size is decided by its own gap. Smaller ones are decided together.
_MIN_DECISIVE_SIZE = 0.15
# The log likelihood ratio that decides, and the most that one ex-date contributes, since gaps have heavy tails.
_DECISIVE_LOG_LIKELIHOOD = 5
_MAX_LOG_LIKELIHOOD = 6
# The standard deviation of an ex-date's gap, over the median absolute gap. It is 1.48 for a normal distribution.
_GAP_DEVIATION_MULTIPLE = 2.5
_MIN_GAP_DEVIATION = 0.002
_MIN_GAP_COUNT = 10


@dataclass(frozen=True)
class _ActionEvidence:
    """One split or dividend of log `size`. A positive `log_likelihood` favours prices that include it already."""

    action: CorporateAction
    size: float
    log_likelihood: float
    has_adjusted_close: bool


def select_pending_actions(
    actions: Sequence[CorporateAction], sessions: pl.DataFrame, adjusted: AdjustedFor | None, is_in_bar_files: bool
) -> list[CorporateAction]:
    """Return those of `actions` that still need applying, with each split and dividend as an action of its own.

    `sessions` are from `compute_sessions`. `adjusted` is the dataset's setting, and `is_in_bar_files` is true if
    the actions are columns of the price files. Raise DataError if the prices may be adjusted and no gap decides.
    """
    evidence = list(_iter_evidence(actions, _compute_gaps(sessions)))
    small_actions = [item for item in evidence if 0 < item.size < _MIN_DECISIVE_SIZE and not item.has_adjusted_close]
    tested_splits = [item for item in evidence if item.action.split and item.size and not item.has_adjusted_close]
    split_score = sum(item.log_likelihood for item in tested_splits)
    dividend_score = sum(item.log_likelihood for item in small_actions if item.action.dividend)
    has_adjusted_splits = split_score >= _DECISIVE_LOG_LIKELIHOOD
    has_raw_splits = split_score <= -_DECISIVE_LOG_LIKELIHOOD
    if adjusted is None and abs(dividend_score) < _DECISIVE_LOG_LIKELIHOOD and not has_raw_splits:
        dividend_count = sum(bool(item.action.dividend) for item in small_actions)
        if dividend_count and (has_adjusted_splits or is_in_bar_files):
            raise DataError(
                f"The prices may include the dividends under `actions:` already, and the gaps on the ex-dates "
                f"({dividend_count:,}) are too small to tell. Set `adjusted: all` if the prices are adjusted for "
                "splits and dividends, `adjusted: splits` if only for splits, or `adjusted: none`."
            )
    has_adjusted_dividends = dividend_score >= _DECISIVE_LOG_LIKELIHOOD and not has_raw_splits

    def is_included(item: _ActionEvidence) -> bool:
        if not item.size:
            return False
        if item.size >= _MIN_DECISIVE_SIZE and (adjusted != "none" or item.has_adjusted_close):
            return item.log_likelihood > 0
        if item.has_adjusted_close:
            return True
        if adjusted:
            return adjusted == "all" or (adjusted == "splits" and bool(item.action.split))
        return has_adjusted_dividends or (has_adjusted_splits and bool(item.action.split))

    return [item.action for item in evidence if not is_included(item)]


def compute_sessions(rows: pl.DataFrame, calendar: Calendar, row_interval: int) -> pl.DataFrame:
    """Return the times, the first price and `adj_factor`, and the close of each symbol's sessions in one file's `rows`.

    If `row_interval` is under a day the first price is a close, because some vendors carry the old price into the open.
    """
    days = calendar.get_session_dates(calendar.get_slots(to_epoch_microseconds(rows["ts"])))
    factor = pl.col("adj_factor") if "adj_factor" in rows.columns else pl.lit(None, pl.Float64)
    rows = rows.select(
        "symbol",
        "close",
        day=days,
        first="ts",
        last="ts",
        price="close" if row_interval < DAY else "open",
        factor=factor,
    )
    return _merge_sessions(rows)


def _merge_sessions(parts: pl.DataFrame) -> pl.DataFrame:
    return parts.group_by("symbol", "day").agg(
        pl.col("first").min(),
        pl.col("last").max(),
        pl.col("price", "factor").sort_by("first", "factor", "price", nulls_last=True).first(),
        pl.col("close").sort_by("last", "close").last(),
    )


def _compute_gaps(sessions: pl.DataFrame) -> pl.DataFrame:
    """Return the log `gap` from the previous close, after any `adj_factor`, of all `sessions` but a symbol's first."""
    previous_values = pl.col("day", "close").shift().over("symbol").name.prefix("previous_")
    sessions = _merge_sessions(sessions).sort("symbol", "day").with_columns(previous_values)
    return sessions.drop_nulls("previous_close").with_columns(
        gap=(pl.col("price") * pl.col("factor").fill_null(1) / pl.col("previous_close")).log(),
        has_adjusted_close=pl.col("factor").is_not_null(),
    )


def _iter_evidence(actions: Sequence[CorporateAction], gaps: pl.DataFrame) -> Iterator[_ActionEvidence]:
    """Yield the evidence on each split and dividend. One that no gap can test has a size of 0."""
    runs = get_symbol_row_ranges(gaps)
    days, previous_closes, log_gaps = (gaps[name].to_numpy() for name in ("day", "previous_close", "gap"))
    deviations = {
        symbol: max(_GAP_DEVIATION_MULTIPLE * np.median(np.abs(log_gaps[run.start : run.stop])), _MIN_GAP_DEVIATION)
        for symbol, run in runs.items()
        if len(run) >= _MIN_GAP_COUNT
    }
    splits = [action.model_copy(update={"dividend": None}) for action in actions if action.split]
    dividends = [action.model_copy(update={"split": None}) for action in actions if action.dividend]
    # The product of the splits that each gap shows, which a dividend of the same session comes after.
    shown_splits: dict[int, float] = {}
    for action in (*splits, *dividends):
        run = runs.get(action.symbol, range(0))
        index = run.start + int(np.searchsorted(days[run.start : run.stop], action.day))
        shown_split = shown_splits.get(index, 1.0)
        is_testable = index in run and gaps[index, "previous_day"] < action.day
        if not is_testable or (action.dividend or 0) >= previous_closes[index] / shown_split:
            yield _ActionEvidence(action, 0, 0, False)
            continue
        gap = log_gaps[index] + math.log(shown_split)
        size = math.log(action.split or 1) - math.log1p(-(action.dividend or 0) * shown_split / previous_closes[index])
        excess = (gap + size) ** 2 - gap**2
        if abs(size) >= _MIN_DECISIVE_SIZE:
            log_likelihood = math.copysign(_MAX_LOG_LIKELIHOOD, excess)
        else:
            log_likelihood = excess / (2 * deviations.get(action.symbol, math.inf) ** 2)
        if action.split and excess < 0:
            shown_splits[index] = shown_split * action.split
        log_likelihood = min(max(log_likelihood, -_MAX_LOG_LIKELIHOOD), _MAX_LOG_LIKELIHOOD)
        yield _ActionEvidence(action, abs(size), log_likelihood, gaps[index, "has_adjusted_close"])
