"""Selection of the origins that the audit probes: boundaries, times of day and extreme values."""

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.timestamps import DAY, HOUR

_BUCKET_SIZES = (4, 5, 16, 30)


def select_boundary_probes(slots: Ints, stride: int, calendar: Calendar, rng: np.random.Generator) -> Ints:
    """Return indices into `slots`: the block's ends, and both sides of a gap, a session close and a bucket end."""
    indices = np.arange(len(slots))
    last_index = len(slots) - 1
    boundary_masks = [np.diff(slots) > stride, np.diff(slots) > stride, np.diff(calendar.get_session_dates(slots)) > 0]
    boundary_masks += [calendar.is_bucket_end(slots[:-1], size) for size in _BUCKET_SIZES]
    selected = [rng.choice(indices[:-1][mask]) for mask in boundary_masks if mask.any()]
    return np.unique([0, min(1, last_index), last_index, *selected, *(index + 1 for index in selected)])


def select_time_of_day_probes(slots: Ints, calendar: Calendar, rng: np.random.Generator, thorough: bool) -> Ints:
    """Return one index into `slots` for each hour of the day.

    With `thorough`, also return one for each hour of the week, minute of the hour and quarter hour of the day.
    """
    close_times = calendar.get_close_times(slots)
    strata = [close_times % DAY // HOUR]
    if thorough:
        strata += [close_times % (7 * DAY) // HOUR, close_times % HOUR, close_times % DAY // (HOUR // 4)]
    # Prefer bars that open and close in the same hour: they fall in that hour whichever timestamp a feature reads.
    shuffled = np.lexsort([rng.random(len(slots)), calendar.get_open_times(slots) // HOUR != close_times // HOUR])
    return np.unique(
        np.concatenate([shuffled[np.unique(stratum[shuffled], return_index=True)[1]] for stratum in strata])
    )


def select_extreme_probes(values: Floats) -> Ints:
    """Return the indices of the minimum, the maximum and the first NaN of `values`.

    A clip or a filter that was fitted on all rows takes effect at those indices.
    """
    missing = np.isnan(values)
    return np.unique(
        [missing.argmax(), *(np.where(missing, np.inf, signed_values).argmin() for signed_values in (values, -values))]
    )
