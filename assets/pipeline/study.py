"""Wires together the steps of a study."""

from dataclasses import dataclass

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.step import Step
from purgeline.assets.model_io.data_loader import ModelInputSteps
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.pipeline.dataset import DatasetSteps
from purgeline.assets.steps.evaluation.backtests import BacktestsStep
from purgeline.assets.steps.evaluation.controls import ControlsStep
from purgeline.assets.steps.evaluation.holdout import HoldoutStep
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.evaluation.significance import SignificanceStep
from purgeline.assets.steps.inputs.embeddings import EmbeddingsStep
from purgeline.assets.steps.inputs.features import FeaturesStep
from purgeline.assets.steps.inputs.labels import LabelsStep
from purgeline.assets.steps.inputs.sequences import SequencesStep
from purgeline.assets.steps.inputs.splits import SplitsStep
from purgeline.assets.steps.reporting.report import EvaluationSteps, ReportStep
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.predictions import PredictionsStep
from purgeline.assets.study.resolved_study import Study


@dataclass(frozen=True)
class StudySteps:
    """The steps of one study."""

    study: Study
    tables: ModelInputSteps
    predictions: PredictionsStep
    evaluation: EvaluationSteps
    report: ReportStep

    @property
    def all_steps(self) -> list[Step]:
        """The study's steps and the dataset steps that they read, in topological order."""
        return sort_topologically([self.report])


def build_study_steps(study: Study, dataset_steps: DatasetSteps) -> StudySteps:
    """Return the steps of `study`, which read from `dataset_steps`."""
    labels = LabelsStep(study, dataset_steps.bars)
    reads_tokens = any(model.needs.tokens for model in study.models.values())
    tables = ModelInputSteps(
        study,
        FeaturesStep(study, dataset_steps.bars, dataset_steps.as_of_tables),
        labels,
        SplitsStep(study, dataset_steps.bars, labels),
        EmbeddingsStep(study, dataset_steps.bars) if reads_tokens else None,
        dataset_steps.instruments,
        SequencesStep(study, dataset_steps.bars)
        if any(model.needs.sequences for model in study.models.values())
        else None,
    )
    fits: dict[str, FitStep] = {}
    for name, model in study.models.items():
        kind = get_forecast_kind(model.task.kind)
        fits[name] = FitStep(model, kind, tables, [fits[parent] for parent in model.needs.parents])
    predictions = PredictionsStep(tables, list(fits.values()))
    metrics = MetricsStep(tables, predictions)
    has_signals = fits[study.baselines[0]].forecast_kind.has_signal(study, study.target.name)
    evaluation = EvaluationSteps(
        metrics,
        SignificanceStep(metrics),
        BacktestsStep(metrics, dataset_steps.as_of_tables) if study.settings.costs_bps and has_signals else None,
        ControlsStep(metrics) if study.settings.controls else None,
        HoldoutStep(predictions),
    )
    return StudySteps(study, tables, predictions, evaluation, ReportStep(evaluation, dataset_steps.coverage))
