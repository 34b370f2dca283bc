"""Inputs that all path models share: the return scale at the origin, and each step's position in the session."""

from dataclasses import dataclass

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.models.contract import Inputs

# Names for `Needs.features`. The first is one feature, and the others are sets.
SCALE_FEATURE = "log_scale"
CALENDAR_FEATURE_SET = "path-calendar"
ORIGIN_FEATURE_SET = "path-origin"
GLOBAL_FEATURE_SET = "path-global"
GLOBAL_FEATURE_NAMES = (
    SCALE_FEATURE,
    "overnight_gap",
    "day_sin",
    "day_cos",
    "session_weekday",
    "rms_ratio_30",
    "rms_ratio_120",
    "rms_ratio_1950",
    "volume_30_1950",
)
PATH_LABEL_KINDS = ("step_return",)

_DEFAULT_DAILY_VOLATILITY = 0.02
_MIN_DAILY_VOLATILITY = 1e-5


def get_origin_scale(inputs: Inputs, bars_per_day: int) -> Floats:
    """Return the root mean square return of the last 390 bars, with shape (rows,), always finite and positive.

    `inputs` must contain the feature `log_scale`.
    """
    return convert_log_scale(inputs.feature(SCALE_FEATURE), bars_per_day)


def convert_log_scale(log_scale: Floats, bars_per_day: int) -> Floats:
    """Return exp(`log_scale`) with a positive floor. Where it is not finite, assume 2% volatility per session."""
    scale = np.exp(log_scale.astype(np.float64))
    sqrt_bars_per_day = np.sqrt(bars_per_day)
    return np.asarray(
        np.maximum(
            np.where(np.isfinite(scale), scale, _DEFAULT_DAILY_VOLATILITY / sqrt_bars_per_day),
            _MIN_DAILY_VOLATILITY / sqrt_bars_per_day,
        )
    )


@dataclass(frozen=True)
class StepCalendar:
    """For each step (rows, steps): the bars of its session before and after it, and its weekday (Monday is 0).

    Steps after the origin's session assume a regular session every day, which is exact on the 24/7 calendar.
    """

    since_open: Ints
    to_close: Ints
    weekday: Ints


def build_step_calendar(inputs: Inputs, steps: int, bars_per_day: int) -> StepCalendar:
    """Return the calendar position of each future step. `inputs` must contain the feature set `path-calendar`."""
    elapsed, remaining, weekday = (
        inputs.feature(name).astype(np.int64)[:, None]
        for name in ("bars_since_open", "bars_to_close", "session_weekday")
    )
    offsets = np.arange(steps)
    is_same_session = offsets < remaining
    days, later_position = np.divmod(offsets - remaining, bars_per_day)
    return StepCalendar(
        since_open=np.where(is_same_session, elapsed + offsets, later_position),
        to_close=np.where(is_same_session, remaining - offsets, bars_per_day - later_position) - 1,
        weekday=np.where(is_same_session, weekday, (weekday + 1 + days) % 7),
    )
