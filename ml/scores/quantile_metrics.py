"""The metrics of quantile forecasts."""

from functools import partial

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.scores.losses import PINBALL_LOSS, LossInputs, RowLoss
from purgeline.ml.scores.metric import Metric, MetricFamily, PathLoss, make_skill_metric
from purgeline.ml.scores.quantiles import compute_quantile_scores

_make_metric = partial(Metric, compute=compute_quantile_scores, row_loss=PINBALL_LOSS, higher_is_better=None)
_make_skill = partial(_make_metric, higher_is_better=True, format="signed_percent", is_relative=True, no_skill_value=0)


def _compute_interval_excess(percent: float, inputs: LossInputs) -> Floats | None:
    """Return the outcome's distance beyond the central `percent` interval, in interval widths. It is <= 0 inside."""
    if (quantiles := inputs.forecast.quantiles) is None:
        return None
    low, high = (
        quantiles[..., np.isclose(inputs.levels, 0.5 + side * percent / 200).tolist().index(True)] for side in (-1, 1)
    )
    excess: Floats = np.maximum(low - inputs.truth, inputs.truth - high) / np.maximum(high - low, 1e-12)
    return excess


def _compute_interval_miss(percent: float, inputs: LossInputs) -> Floats | None:
    excess = _compute_interval_excess(percent, inputs)
    return None if excess is None else np.where(np.isnan(excess), np.nan, excess > 0)


def _build_coverage_metric(name: str, percent: str) -> Metric:
    loss = RowLoss(
        f"outside the {percent}% interval",
        partial(_compute_interval_miss, float(percent)),
        compute_severity=partial(_compute_interval_excess, float(percent)),
    )
    return _make_metric(name, row_loss=loss, format="percent", path_loss=PathLoss(name, loss.name))


_PINBALL = _make_metric("pinball", higher_is_better=False, format="small_decimal")

QUANTILE_METRICS: tuple[Metric | MetricFamily, ...] = (
    _PINBALL,
    make_skill_metric(_PINBALL, compute_quantile_scores),
    _make_skill("scale_skill"),
    _make_skill("centre_skill"),
    _make_metric("centre_correlation"),
    _make_metric("centre_size", is_relative=True),
    _make_metric("median_dispersion"),
    _make_metric("median_clears_5bps", format="percent"),
    MetricFamily(r"below_q(\d{2,6})", lambda name, level: _make_metric(name, format="percent"), "below_q05"),
    MetricFamily(r"coverage_(\d\d?(?:\.\d+)?)", _build_coverage_metric, "coverage_90"),
)
