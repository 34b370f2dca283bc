"""Forward folds: the refits that become due as bars arrive after the holdout."""

from itertools import count, takewhile

from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import Fold, RolePeriod, SplitPlan, SplitRole
from purgeline.warehouse.timestamps import DAY, to_datetime, to_microseconds

_DEFAULT_TRIAL_DURATION = 14 * DAY


def build_forward_folds(
    split_plan: SplitPlan, refit_interval: int, min_trial_duration: int, next_origin: int
) -> list[Fold]:
    """Return a fold at the pinned refit anchor and at each `refit_interval` after it, up to `next_origin`.

    `next_origin` is the first origin that the bars do not cover. All times are in microseconds. Each fold trains like
    the last pinned fold, on all matured labels, including holdout rows. Its `validation` period is the trial against
    the incumbent, and lasts the longest of two weeks, `refit_interval` and `min_trial_duration`, but at most half the
    time since the anchor.
    """
    anchor = to_microseconds(split_plan.refit_anchor)
    last_fold = split_plan.folds[-1]
    (start, stop) = last_fold.get_span(Role.FIT)
    (_, end) = last_fold.get_span(Role.STOP)
    refit_times = takewhile(lambda refit_time: refit_time <= next_origin, count(anchor, refit_interval))
    folds = []
    for number, refit_time in enumerate(refit_times, start=len(split_plan.folds) + len(split_plan.refits)):
        trial_start = max(
            refit_time - max(refit_interval, min_trial_duration, _DEFAULT_TRIAL_DURATION), (anchor + refit_time) // 2
        )
        fit_start = (
            max(start, trial_start - to_microseconds(split_plan.split.window)) if split_plan.split.window else start
        )
        stop_start = fit_start + (trial_start - fit_start) * (stop - start) // (end - start)
        spans: dict[SplitRole, tuple[int, int]] = {
            Role.FIT: (fit_start, stop_start),
            Role.STOP: (stop_start, trial_start),
            Role.VALIDATION: (trial_start, refit_time),
            Role.FORWARD: (refit_time, refit_time + refit_interval),
        }
        periods = (
            RolePeriod(role=role, start=to_datetime(period_start), end=to_datetime(period_end))
            for role, (period_start, period_end) in spans.items()
            if period_start < period_end
        )
        folds.append(Fold(number=number, periods=tuple(periods)))
    return folds
