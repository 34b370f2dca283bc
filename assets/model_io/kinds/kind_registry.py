"""The registry of forecast kinds.

It is not named `registry`, because code versions skip such modules, and an edit to a kind must rebuild its tables.
"""

from purgeline.assets.model_io.kinds.forecast_kind import ForecastKind
from purgeline.assets.model_io.kinds.horizon import HorizonKind
from purgeline.assets.model_io.kinds.path import PathKind
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.labels.returns import StepReturn

# Keyed by the kind of the label that a model forecasts.
FORECAST_KINDS: dict[str, ForecastKind] = {
    StepReturn.kind: PathKind(),
}
_DEFAULT_KIND = HorizonKind()


def get_forecast_kind(label_kind: str) -> ForecastKind:
    """Return the forecast kind of a model whose target is a label of `label_kind`."""
    return FORECAST_KINDS.get(label_kind, _DEFAULT_KIND)


def get_study_kinds(study: Study) -> list[ForecastKind]:
    """Return the distinct forecast kinds of the models of `study`."""
    return list(dict.fromkeys(get_forecast_kind(model.task.kind) for model in study.models.values()))
