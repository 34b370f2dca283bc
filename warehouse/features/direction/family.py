"""Feature families: one formula at any window length. Features are named by window duration, as in `return_60m`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps

from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.timestamps import format_duration

BPS = 1e4
# The window, in bars, that defines a symbol's baseline for relative features.
BASELINE_WINDOW = 240

Formula = Callable[[RollingWindows, int], Floats]


@dataclass(frozen=True)
class FeatureFamily:
    """A formula parameterised by window length. `definition` may contain `{window}` and `{usual}`.

    If `is_relative`, the formula also reads the baseline window. `extra_lookback` is the number of bars that it reads
    before the window, such as the previous close for a return.
    """

    stem: str
    unit: str
    definition: str
    formula: Formula
    extra_lookback: int = 0
    is_relative: bool = False
    reads: tuple[str, ...] = ()
    is_return: bool = False


@cache
def make_family_feature(family: FeatureFamily, window: int, interval: int) -> Feature:
    """Return the feature of `family` over `window` bars of `interval` microseconds.

    It is cached, so that sets which share a feature share one object, and `without:` finds it in any of them.
    """

    # `wraps` makes the feature's code version depend on the formula's module instead of this one.
    @wraps(family.formula)
    def compute(windows: RollingWindows) -> Floats:
        return family.formula(windows, window)

    interval_text = format_duration(interval)
    window_text = "the last bar" if window == 1 else f"the last {window} bars"
    return Feature(
        f"{family.stem}_{window * float(interval_text[:-1]):g}{interval_text[-1]}",
        family.definition.format(window=window_text, usual=f"the last {BASELINE_WINDOW}"),
        family.unit,
        (max(window, BASELINE_WINDOW) if family.is_relative else window) + family.extra_lookback,
        compute,
        family.reads,
        is_return=family.is_return,
    )
