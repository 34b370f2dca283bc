"""Selects the model that a study serves, and registers, loads and rolls back its versions."""

import getpass
import math
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import to_jsonable_python

from purgeline.assets.engine.lifecycle import require_current
from purgeline.assets.engine.step import Context, Step
from purgeline.assets.model_io.data_loader import ModelInputSteps
from purgeline.assets.steps.evaluation.controls import ControlsStep
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.model_identity import compute_signature
from purgeline.assets.study.resolved_study import Study
from purgeline.ml.models.contract import Model
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lock import edit_study_pins
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.serving_records.entries import FeatureDescription, PromotionDecision, ServedVersion
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.splits.manifest import MIN_ROWS_BY_ROLE
from purgeline.warehouse.splits.split_plan import Fold, SplitPlan
from purgeline.warehouse.store.integrity import find_block_errors
from purgeline.warehouse.store.records import Block, Manifest
from purgeline.warehouse.timestamps import DAY


def get_unserved_reason(study: Study) -> str | None:
    """Return why `study` cannot be served, or None if it can."""
    if (scheme := study.settings.split.scheme) in ("per-symbol", "unpurged"):
        return f"its {scheme} split trains on times that it scores. Serve from a static or walk-forward one."
    return "it sets `serve: false`." if study.settings.serve is False else None


@dataclass(frozen=True)
class ServingModel:
    """The served model of the study that `metrics` scores and `controls` tests."""

    metrics: MetricsStep
    controls: ControlsStep | None

    @property
    def study(self) -> Study:
        return self.metrics.study

    @property
    def tables(self) -> ModelInputSteps:
        return self.metrics.tables

    @property
    def parents(self) -> list[Step]:
        """The steps that any of the study's models could read when served, and those that detect a leak."""
        return [*self._leak_detection_steps, self.metrics.predictions, *self.metrics.predictions.parents]

    @property
    def _leak_detection_steps(self) -> list[Step]:
        return [self.metrics, self.controls] if self.controls else [self.metrics]

    @property
    def uses_device(self) -> bool:
        fits = self.metrics.predictions.fits
        served_name = self.study.settings.serve
        return fits[served_name].uses_device if served_name else any(fit.uses_device for fit in fits.values())

    @property
    def min_evaluation_duration(self) -> int:
        """The approximate microseconds, including market closures, for twice a test's minimum origins to mature."""
        study = self.study
        slots = 2 * MIN_ROWS_BY_ROLE[Role.VALIDATION] * study.stride + study.horizons[-1]
        closure_factor = 1.5 if study.dataset.has_exchange_calendar else 1
        return math.ceil(slots / study.calendar.slots_per_day * closure_factor) * max(DAY, study.calendar.interval)

    def get_archive(self, root: Path) -> ServingArchive:
        return ServingArchive(root, self.study.name)

    def get_split_plan(self, context: Context) -> SplitPlan:
        return read_split_plan(self._require_manifest(context, self.tables.splits))

    def get_fit_step(self, context: Context) -> FitStep:
        """Return the fit step of the model that `serve:` names, or else of the validation leader in the lock.

        A probable leak in the lock is replaced by the leader. One that `serve:` names raises `DataError`.
        """
        fits = self.metrics.predictions.fits
        manifest = self._require_manifest(context, self.metrics)
        leaks = self.metrics.find_probable_leaks(context, manifest)
        if served_name := self.study.settings.serve:
            if served_name in leaks:
                raise self._make_leak_error(served_name, leaks[served_name])
            return fits[served_name]
        with edit_study_pins(context.root, self.study.name) as pins:
            if pins.serve not in fits or pins.serve in leaks:
                ranked = self.metrics.get_leaderboard(context, manifest)["model"]
                if (leader := next(name for name in ranked if name in fits)) in leaks:
                    raise self._make_leak_error(leader, leaks[leader])
                pins.serve = leader
            return fits[str(pins.serve)]

    def _make_leak_error(self, model_name: str, evidence: str) -> DataError:
        return DataError(
            f"{self.study.name} cannot serve {model_name}, which is a probable leak: {evidence}. Remove the leak, or "
            "set `serve:` to another model. If an implausible score is real, list the model under `audited:`."
        )

    def compute_signature(self, context: Context, fit: FitStep) -> str:
        """Return the signature that a version must have for `fit` to load it."""
        recorded = {version.signature for version in self.get_archive(context.root).read_promotions().versions.values()}
        return compute_signature(self.tables, fit.model, self.get_split_plan(context), recorded)

    def resolve_champion(self, context: Context, promotions: PromotionLog) -> ServedVersion:
        """Return the version to serve, appending a decision to `promotions` if it changes.

        The validated fit is promoted without a comparison: initially, after a change to the model's settings or code,
        and when it was retrained while its previous version was serving.
        """
        fit = self.get_fit_step(context)
        signature = self.compute_signature(context, fit)
        block = self._require_manifest(context, fit).blocks[-1]
        fold = self.get_split_plan(context).folds[-1]
        previous = next(
            (served for served in reversed(promotions.served_versions) if served.signature == signature), None
        )
        if previous and (previous.fold != fold or promotions.find_version(block.content, signature)):
            version = previous
            reason = "The model's settings and code are again those that it was fitted with."
        else:
            # Otherwise a fit on a feature's stale values would be registered with the signature of its new code.
            require_current(context, [fit, *self._leak_detection_steps])
            version = self.register_version(context, promotions, block, fold)
            reason = "Its rows changed, so it was fitted again." if previous else "It is the model's validated fit."
        if version is not (champion := promotions.champion):
            leaks = self.metrics.find_probable_leaks(context, self._require_manifest(context, self.metrics))
            if champion and champion.model in leaks:
                reason += f" It replaces {champion.model}, which is a probable leak: {leaks[champion.model]}."
            promotions.entries.append(PromotionDecision(version=version.number, action="promoted", reason=reason))
        return promotions.restore_version(block.content)

    def register_version(self, context: Context, promotions: PromotionLog, block: Block, fold: Fold) -> ServedVersion:
        """Archive the fit in `block` under `records/`, and return its version. The caller appends the decision."""
        fit = self.get_fit_step(context)
        fit_directory = context.store.get_block_directory(block.fingerprint)
        if find_block_errors(fit_directory, block):
            raise DataError(f"The fit of {fit.model.name} is corrupt. Run `purgeline verify`, then `purgeline run`.")
        self.get_archive(context.root).save_fit(block.content, fit_directory)
        version = ServedVersion(
            number=promotions.next_version_number,
            model=fit.model.name,
            type=fit.model.type.type_id,
            fold=fold,
            content=block.content,
            signature=self.compute_signature(context, fit),
            universe=self.get_split_plan(context).universe,
            configuration=to_jsonable_python(fit.configuration),
            features={
                feature.name: FeatureDescription(
                    definition=feature.definition, unit=feature.unit, lookback=feature.lookback
                )
                for feature in fit.model.features
            },
            dagster_run_id=block.dagster_run_id,
            mlflow_run_id=block.mlflow_run_id,
        )
        promotions.entries.append(version)
        return version

    def load_version(self, context: Context, version: ServedVersion) -> Model:
        if not (fit_directory := self.get_archive(context.root).get_fit_directory(version.content)).exists():
            raise DataError(f"{fit_directory} is missing: it held version {version.number}. Restore it from a backup.")
        return self.metrics.predictions.fits[version.model].load_model_from(context, fit_directory)

    def roll_back(self, context: Context, number: int | None) -> ServedVersion:
        """Serve version `number` until a later refit is promoted, and return it.

        If `number` is None, it is the newest earlier version that has served with the current signature.
        """
        with self.get_archive(context.root).open_for_writing() as promotions:
            champion = self.resolve_champion(context, promotions)
            if number is None:
                served_numbers = [
                    served.number for served in promotions.served_versions if served.signature == champion.signature
                ]
                number = max((candidate for candidate in served_numbers if candidate < champion.number), default=None)
            if number is None:
                raise DataError(
                    f"Cannot roll back from version {champion.number}: no earlier fit of the current model has served."
                )
            if not (version := promotions.versions.get(number)):
                raise DataError(f"{self.study.name} has versions 1 to {max(promotions.versions)}, and no {number}.")
            if version.signature != champion.signature:
                raise DataError(
                    f"Version {number} is a fit of {version.model} with other settings or code. Restore those first."
                )
            if version is not champion:
                reason = f"{getpass.getuser()} rolled back from version {champion.number}."
                promotions.entries.append(PromotionDecision(version=number, action="rolled back to", reason=reason))
        return version

    def _require_manifest(self, context: Context, step: Step) -> Manifest:
        """Return the manifest of `step`, or raise `DataError` if its settings or code changed. New bars are allowed."""
        manifest = context.store.read_manifest(step.key)
        if not manifest or manifest.definition != step.definition:
            state = "is older than its settings or code" if manifest else "has not been built"
            raise DataError(f"{step.key} {state}. Run `purgeline run {self.study.name}` first.")
        return manifest
