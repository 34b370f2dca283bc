"""The metrics that only path models have. `paths.compute_path_scores` aggregates them from the stored losses."""

from functools import partial

from purgeline.ml.scores.losses import SIGN_ERROR
from purgeline.ml.scores.metric import Metric, MetricFamily, NumberFormat, PathLoss, make_skill_metric

_make_diagnostic = partial(Metric, compute=None, row_loss=None, higher_is_better=None)


def _make_loss_metric(name: str, number_format: NumberFormat = "small_decimal") -> Metric:
    return Metric(name, None, None, False, number_format, PathLoss(name))


def _build_width_metric(name: str, percent: str) -> Metric:
    return _make_diagnostic(name, format="small_decimal", path_loss=PathLoss(name))


# These losses have a true zero, so the ratio of two of them is meaningful.
PATH_LOSS_METRICS = (
    *map(_make_loss_metric, ("crps", "wis", "quantile_loss", "energy", "variogram")),
    *map(_make_loss_metric, ("crps_realized_variance", "crps_high_excursion", "crps_low_excursion")),
    _make_loss_metric("qlike", "decimal"),
    _make_loss_metric("tail_brier", "decimal"),
)

PATH_METRICS: tuple[Metric | MetricFamily, ...] = (
    *PATH_LOSS_METRICS,
    *map(make_skill_metric, PATH_LOSS_METRICS),
    _make_loss_metric("crps_sampled"),
    # It can be negative, so the skill ratio of a significance test would be meaningless.
    _make_diagnostic("log_score", path_loss=PathLoss("log_score")),
    # It has no score over all steps to rank by.
    _make_diagnostic("step_crps_skill", format="signed_percent", path_loss=PathLoss("step_crps"), is_relative=True),
    *(
        _make_diagnostic(name, format="percent", path_loss=PathLoss(name, SIGN_ERROR.trace_name))
        for name in ("accuracy_of_rises", "accuracy_of_falls")
    ),
    _make_diagnostic("pit_ks"),
    _make_diagnostic("pit_ks_p", format="p_value"),
    MetricFamily(r"pit_(\d[05])", lambda name, lower_edge: _make_diagnostic(name, format="percent"), "pit_00"),
    MetricFamily(r"width_(50|80|95)", _build_width_metric, "width_80"),
)
