"""Detection of the bar columns that a computation reads, by running it on a synthetic bar series."""

from collections.abc import Callable
from typing import Any

import numpy as np

from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.market import MARKET_COLUMNS
from purgeline.warehouse.ingest.vendors import OHLCV_COLUMNS, OPTIONAL_BAR_COLUMNS
from purgeline.warehouse.timestamps import DAY

# An arbitrary day with a long history on every calendar.
_PROBE_TIME = 20_000 * DAY


class _AccessRecordingColumns(dict[str, Floats]):
    def __init__(self, slot_count: int) -> None:
        super().__init__(
            dict.fromkeys((*OHLCV_COLUMNS, *OPTIONAL_BAR_COLUMNS, *MARKET_COLUMNS), np.linspace(1, 2, slot_count))
        )
        self.accessed: set[str] = set()

    def __getitem__(self, name: str) -> Floats:
        self.accessed.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.accessed.add(name)
        return super().get(name, default)


def detect_used_columns(
    compute: Callable[[BarSeries, Ints], object], calendar: Calendar, slots_before: int, slots_after: int = 0
) -> tuple[str, ...]:
    """Return the names of the bar columns that `compute` reads.

    `compute` is called with a bar series and the index of one origin, which has `slots_before` slots before it and
    `slots_after` after it.
    """
    slot = int(calendar.get_slots(np.array([_PROBE_TIME]))[0])
    columns = _AccessRecordingColumns(slots_before + 1 + slots_after)
    series = BarSeries("", calendar, range(slot - slots_before, slot + 1 + slots_after), range(slot, slot + 1), columns)
    with np.errstate(all="ignore"):
        compute(series, np.array([slots_before]))
    return tuple(name for name in columns if name in columns.accessed)
