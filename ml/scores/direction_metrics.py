"""The metrics of a forecast's directional signal."""

from functools import partial

from purgeline.ml.scores.direction import TOP_PERCENTS, compute_direction_scores
from purgeline.ml.scores.losses import BRIER_LOSS, SIGN_ERROR, UNFILTERED_SIGN_ERROR
from purgeline.ml.scores.metric import Metric, PathLoss, make_skill_metric

_make_metric = partial(Metric, compute=compute_direction_scores, row_loss=SIGN_ERROR, higher_is_better=True)
_make_accuracy = partial(_make_metric, format="percent", no_skill_value=0.5)
_make_diagnostic = partial(_make_metric, higher_is_better=None)
_PATH_HITS = PathLoss("accuracy", SIGN_ERROR.trace_name)
_BRIER = _make_metric("brier", row_loss=BRIER_LOSS, higher_is_better=False)

DIRECTION_METRICS = (
    _make_accuracy("accuracy", path_loss=_PATH_HITS),
    _make_accuracy("balanced_accuracy", path_loss=_PATH_HITS),
    _make_accuracy("accuracy_all_rows", row_loss=UNFILTERED_SIGN_ERROR),
    _make_accuracy("accuracy_confident"),
    *(_make_accuracy(f"accuracy_top_{percent}") for percent in TOP_PERCENTS),
    _make_metric("accuracy_gain", format="signed_percent", is_relative=True, no_skill_value=0),
    _make_metric("mcc", no_skill_value=0),
    _make_metric("auc", no_skill_value=0.5),
    _BRIER,
    make_skill_metric(_BRIER, compute_direction_scores),
    _make_diagnostic("confident_coverage", format="percent"),
    _make_diagnostic("accuracy_binomial", format="percent"),
    _make_diagnostic("p_binomial", format="p_value"),
    _make_diagnostic("p_clustered", format="p_value"),
)
