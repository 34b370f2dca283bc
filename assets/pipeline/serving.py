"""Wires together the serving steps of a study."""

from dataclasses import dataclass
from datetime import timedelta

from purgeline.assets.steps.serving.forecasts import ForecastsStep
from purgeline.assets.steps.serving.monitoring import MonitoringStep
from purgeline.assets.steps.serving.promotions import PromotionsStep
from purgeline.assets.steps.serving.refits import RefitsStep
from purgeline.assets.steps.serving.serving_model import ServingModel


@dataclass(frozen=True)
class ServingSteps:
    promotions: PromotionsStep | None
    monitoring: MonitoringStep


def build_serving_steps(served: ServingModel, refit_interval: timedelta | None) -> ServingSteps:
    """Return the serving steps of `served`, with refits and promotions only if `refit_interval` is set.

    Forecasts do not depend on refits, so a nightly run uses the current champion even if a refit fails.
    """
    promotions = PromotionsStep(RefitsStep(served, refit_interval)) if refit_interval else None
    return ServingSteps(promotions, MonitoringStep(ForecastsStep(served)))
