"""Column definitions and their inputs, recorded at build time because settings and code change later."""

import numpy as np

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.store.records import FrozenRecord

# A feature block stores its metadata in this file, because it would otherwise dominate the manifest's size.
TABLE_METADATA_FILE = "meaning.json"


class ColumnMetadata(FrozenRecord):
    """The definition of a feature, label or window that reads `lookback` bars, ending with the origin's bar.

    `reads` lists its other inputs: the names of as-of tables, `market`, `levels`, or `kept` for the columns in
    `keep_columns`. `bars` lists the bar columns that it reads, or is None if it may read all of them. A window consists
    of `points` buckets of `bucket` bars. A label has `horizons` and an optional `filter`.
    """

    name: str
    definition: str
    unit: str = ""
    lookback: int
    reads: tuple[str, ...] = ()
    bars: tuple[str, ...] | None = None
    bucket: int = 1
    points: int = 0
    horizons: tuple[int, ...] = ()
    filter: str | None = None

    def get_input_slots(self, calendar: Calendar, slot: int) -> range:
        """Return the slots read for the origin at the close of `slot`. A window ends at its last complete bucket."""
        slots = np.arange(slot - self.lookback + 1, slot + 1)
        bucket_ends = slots[calendar.is_bucket_end(slots, self.bucket)] if self.bucket > 1 else slots
        return range(int(slots[0]), int(bucket_ends[-1]) + 1)


class TableMetadata(FrozenRecord):
    """The metadata of a table's columns. `bars` is the key of the asset that they were computed from."""

    bars: str
    calendar: str
    interval: int
    stride: int
    columns: tuple[ColumnMetadata, ...]
