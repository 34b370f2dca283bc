"""The registry of label kinds, keyed by the names that recipes and `labels:` use."""

from purgeline.warehouse.labels.extremes import HighExcursion, LowExcursion, TripleBarrier
from purgeline.warehouse.labels.label import Label
from purgeline.warehouse.labels.returns import (
    RealizedVariance,
    RealizedVolatility,
    ReturnLabel,
    ScaledReturn,
    SignLabel,
    StepReturn,
    TradedReturn,
)

LABEL_TYPES: dict[str, type[Label]] = {
    label.kind: label
    for label in (
        ReturnLabel,
        TradedReturn,
        ScaledReturn,
        RealizedVariance,
        RealizedVolatility,
        SignLabel,
        StepReturn,
        TripleBarrier,
        HighExcursion,
        LowExcursion,
    )
}
