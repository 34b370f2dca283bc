"""The fifteen features of each bar, or of each completed bucket of bars, that a sequence model reads."""

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar

SEQUENCE_COLUMNS = {
    "return": "The log return, without any gap",
    "gap": "The log return from the last close to the open, across a closure or missing bars; else 0",
    "range": "Log of the highest high over the lowest low",
    "upper_wick": "Log of the highest high over the greater of the open and the close",
    "lower_wick": "Log of the lesser of the open and the close over the lowest low",
    "volatility": "Root of the summed squares of its bars' returns",
    "relative_range": "Log of its bars' mean range over that of the last day of bars",
    "relative_volume": "Log of its bars' mean volume over that of the last day of bars",
    "session_trend": "The session's return so far, over the root of its summed squared returns",
    "elapsed": "Log of the time since the one before it closed, over its nominal length",
    "missing": "The fraction of its bars that are missing",
    "after_gap": "1 if one of its bars follows a closure or a missing bar",
    "opens_session": "1 if it begins a session",
    "day_sin": "Sine of 2 pi times the elapsed fraction of a regular session",
    "day_cos": "Cosine of 2 pi times the elapsed fraction of a regular session",
}
# Missing data of more sessions than this is treated as the start of the series: no gap is measured across it.
_MAX_GAP_SESSIONS = 5
# Keeps the log finite for a bar that did not move or trade.
_LOG_RATIO_OFFSET = 0.05


def get_bucket_lookback(calendar: Calendar, bucket_size: int) -> int:
    """Return the number of bars that the features of one bucket of `bucket_size` bars can read."""
    return _MAX_GAP_SESSIONS * calendar.slots_per_day + 2 * bucket_size


def find_bucket_ends(calendar: Calendar, slots: range, bucket_size: int) -> Ints:
    """Return those of `slots` that end a bucket. Buckets start at the session open, and never span its close."""
    all_slots = np.arange(slots.start, slots.stop)
    return all_slots[calendar.is_bucket_end(all_slots, bucket_size)]


def compute_bucket_features(bar_series: BarSeries, indices: Ints, bucket_size: int) -> dict[str, Floats]:
    """Return `SEQUENCE_COLUMNS` as float32 for the buckets that end at `indices`. An empty bucket is all NaN."""
    calendar = bar_series.calendar
    slots_per_day = bar_series.calendar.slots_per_day
    end_slots = indices + bar_series.slots.start
    all_indices = np.arange(len(bar_series))
    present = ~np.isnan(bar_series["close"])
    last_present = np.maximum.accumulate(np.where(present, all_indices, -1))
    previous_present = np.concatenate([[-1], last_present[:-1]])
    has_previous = (previous_present >= 0) & (all_indices - previous_present <= _MAX_GAP_SESSIONS * slots_per_day)
    follows_gap = (previous_present != all_indices - 1) | (
        calendar.get_open_times(all_indices + bar_series.slots.start) != bar_series.get_close_times(all_indices - 1)
    )
    body = np.log(bar_series["close"] / bar_series["open"])
    change = np.where(has_previous, bar_series.compute_log_returns(previous_present, all_indices), np.nan)
    returns = np.where(follows_gap | np.isnan(change), body, change)
    gaps = np.where(follows_gap, np.nan_to_num(change - body), 0.0)
    ranges = np.log(bar_series["high"] / bar_series["low"])

    # Indices with shape (buckets, bucket_size). A short bucket at the session close uses only the last columns.
    member_indices = indices[:, None] + np.arange(1 - bucket_size, 1)
    bucket_starts = (
        find_bucket_ends(calendar, range(bar_series.slots.start, bar_series.slots.stop), bucket_size)
        + 1
        - bar_series.slots.start
    )
    start_indices = bucket_starts[np.searchsorted(bucket_starts, indices, side="right") - 1]
    in_bucket = present[member_indices] & (member_indices >= start_indices[:, None])
    bar_count = in_bucket.sum(axis=1)

    def sum_by_bucket(values: Floats) -> Floats:
        summed: Floats = np.where(in_bucket, values[member_indices], 0.0).sum(axis=1)
        return summed

    def sum_since(values: Floats, start: Ints) -> Floats:
        cumulative = np.cumulative_sum(np.nan_to_num(values), include_initial=True)
        return cumulative[indices + 1] - cumulative[start]

    def compute_relative_log(values: Floats) -> Floats:
        daily_mean = sum_since(values, indices + 1 - slots_per_day) / sum_since(
            1.0 * present, indices + 1 - slots_per_day
        )
        return np.where(
            daily_mean > 0,
            np.log((sum_by_bucket(values) / bar_count / daily_mean + _LOG_RATIO_OFFSET) / (1 + _LOG_RATIO_OFFSET)),
            0.0,
        )

    first_bar_indices = member_indices[np.arange(len(indices)), in_bucket.argmax(axis=1)]
    open_price = bar_series["open"][first_bar_indices]
    close = bar_series["close"][last_present[indices]]
    high = np.where(in_bucket, bar_series["high"][member_indices], -np.inf).max(axis=1)
    low = np.where(in_bucket, bar_series["low"][member_indices], np.inf).min(axis=1)
    session_position = calendar.get_session_offsets(end_slots)
    squares = sum_since(returns**2, indices - session_position)
    angle = 2 * np.pi * (session_position + 1) / calendar.get_session_lengths(end_slots)
    previous_indices = np.where(
        has_previous[first_bar_indices],
        previous_present[first_bar_indices],
        first_bar_indices - _MAX_GAP_SESSIONS * slots_per_day,
    )
    previous_bucket_ends = (
        bucket_starts[
            np.minimum(np.searchsorted(bucket_starts, previous_indices, side="right"), len(bucket_starts) - 1)
        ]
        - 1
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "return": sum_by_bucket(returns),
            "gap": sum_by_bucket(gaps),
            "range": np.log(high / low),
            "upper_wick": np.log(high / np.maximum(open_price, close)),
            "lower_wick": np.log(np.minimum(open_price, close) / low),
            "volatility": np.sqrt(sum_by_bucket(returns**2)),
            "relative_range": compute_relative_log(ranges),
            "relative_volume": compute_relative_log(bar_series["volume"]),
            "session_trend": np.where(
                squares > 0, sum_since(returns, indices - session_position) / np.sqrt(squares), 0.0
            ),
            "elapsed": np.log(
                (bar_series.get_close_times(indices) - bar_series.get_close_times(previous_bucket_ends))
                / (bucket_size * calendar.interval)
            ),
            "missing": 1 - bar_count / (indices + 1 - start_indices),
            "after_gap": 1.0 * (sum_by_bucket(1.0 * follows_gap) > 0),
            "opens_session": 1.0 * (session_position == indices - start_indices),
            "day_sin": np.sin(angle),
            "day_cos": np.cos(angle),
        }
    return {name: np.where(bar_count > 0, values, np.nan).astype(np.float32) for name, values in columns.items()}
