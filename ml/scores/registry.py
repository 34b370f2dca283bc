"""Looks up metrics by name.

Code versions skip a module named `registry`, so a step that only looks up a name is not rebuilt when a metric changes.
Code that computes scores or losses goes through `scorers`, which imports the catalog itself.
"""

from purgeline.ml.scores.catalog import METRICS
from purgeline.ml.scores.metric import Metric, MetricFamily


def find_metric(name: str) -> Metric | None:
    """Return the metric `name`, which may be a member of a family, or None if there is none."""
    for entry in METRICS:
        metric = entry.find_member(name) if isinstance(entry, MetricFamily) else entry
        if metric and metric.name == name:
            return metric
    return None


def get_metric(name: str) -> Metric:
    """Return the metric `name`, or raise `KeyError`."""
    if metric := find_metric(name):
        return metric
    raise KeyError(name)


def list_metrics() -> list[Metric]:
    """Return every metric, with each family represented by its example."""
    return [get_metric(entry.example) if isinstance(entry, MetricFamily) else entry for entry in METRICS]
