"""The funding rate feature, joined as of each origin."""

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.as_of.funding import FUNDING_TABLE
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import DAY


def get_last_funding_rate(windows: RollingWindows) -> Floats:
    """Return the last rate settled at or before each origin of `windows`, or NaN if it is a day old or more."""
    return windows.bar_series.get_values_as_of(FUNDING_TABLE, "funding_rate", windows.indices, max_age=DAY)


def build_funding_features(calendar: Calendar) -> list[Feature]:
    definition = "The last funding rate settled by the origin, if that was under a day ago"
    return [
        Feature(
            "funding_rate",
            definition,
            "rate",
            calendar.slots_per_day + 1,
            get_last_funding_rate,
            reads=(FUNDING_TABLE,),
        )
    ]
