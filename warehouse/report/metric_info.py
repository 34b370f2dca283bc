"""What reports need to know about a metric. Callers supply it, because metrics are defined in `ml`."""

from collections.abc import Callable
from typing import Literal, Protocol

NumberFormat = Literal["decimal", "small_decimal", "percent", "signed_percent", "p_value", "signed_bps", "shortest"]


class MetricInfo(Protocol):
    """The attributes of `ml.scores.metric.Metric` that sort and display its scores."""

    @property
    def name(self) -> str: ...
    @property
    def format(self) -> NumberFormat: ...
    @property
    def higher_is_better(self) -> bool | None: ...
    @property
    def is_relative(self) -> bool: ...
    @property
    def is_directional(self) -> bool: ...
    @property
    def no_skill_value(self) -> float | None: ...


# Returns the metric with a name, or None if the name is not a metric's.
MetricFinder = Callable[[str], MetricInfo | None]
