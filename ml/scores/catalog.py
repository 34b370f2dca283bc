"""Every metric. To add one, define a `Metric` in its own module and list it here."""

from purgeline.ml.scores.direction_metrics import DIRECTION_METRICS
from purgeline.ml.scores.metric import Metric, MetricFamily
from purgeline.ml.scores.path_metrics import PATH_METRICS
from purgeline.ml.scores.points import POINT_METRICS
from purgeline.ml.scores.quantile_metrics import QUANTILE_METRICS

# The metrics table lists scores in this order.
METRICS: list[Metric | MetricFamily] = [
    *QUANTILE_METRICS,
    *POINT_METRICS,
    *DIRECTION_METRICS,
    *PATH_METRICS,
]
