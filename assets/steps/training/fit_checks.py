"""The smoke test of a fit, so that a model that cannot forecast fails its own asset and not `predictions`."""

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.forecast_kind import ForecastKind
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.ml.models.contract import Model
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.records import CheckResult

_SMOKE_TEST_ROWS = 8


def run_forecast_smoke_test(
    loader: ModelDataLoader, model: StudyModel, kind: ForecastKind, fitted_model: Model, fold: int
) -> CheckResult:
    """Check that `fitted_model` returns finite forecasts for the last few `stop` rows of `fold`."""
    origins = loader.load_origins(fold, [Role.STOP]).tail(_SMOKE_TEST_ROWS)
    forecast = fitted_model.predict(loader.load_inputs(origins, model))
    if not kind.is_finite(kind.validate(forecast, origins.height, model)):
        return CheckResult(passed=False, message=f"{model.name} gave no forecast, or one that is not finite.")
    return CheckResult(passed=True, message=f"It loaded, and forecast {origins.height} rows.")
