"""The controls asset: one block per control and model, from a temporary refit on the last fold."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    StepSummary,
    UnpublishedVersion,
    get_content_digests,
    make_contract_check,
)
from purgeline.assets.model_io.data_loader import BlocksByStep, ModelDataLoader
from purgeline.assets.steps.evaluation.control_refit import (
    CONTROL_ROLES,
    UNALTERED,
    load_control_data,
    refit_and_predict,
    score_control,
)
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.evaluation.step_records import ControlArguments, ControlNotes, ControlsManifestNotes
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.assets.study.settings import CONTROL_LABELS, PLACEBO_CONTROLS
from purgeline.warehouse.contracts.evaluation import CONTROLS_CONTRACT
from purgeline.warehouse.ledger.entries import PlaceboFailure, get_role_scope
from purgeline.warehouse.ledger.ledger import edit_ledger
from purgeline.warehouse.report.controls import (
    PASS_CRITERIA,
    describe_control_result,
    find_failed_placebos,
    summarize_controls,
)
from purgeline.warehouse.report.leaderboard import list_eligible_models
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest


class ControlsStep(Step):
    """Runs every control on the finalist, and the placebos also on the leader and on the model that `serve:` names."""

    table = "controls"
    time_column_name = None
    kinds = ("python",)
    uses_all_cores = True

    def __init__(self, metrics: MetricsStep) -> None:
        self.metrics = metrics
        self.tables = metrics.tables
        self.study = metrics.study
        self.fits = metrics.predictions.fits
        description = "The finalist refitted on altered targets: it must find a planted signal, and no skill on noise."
        settings = self.study.settings.model_dump(include={"controls", "control_rows", "finalist", "ranking"})
        super().__init__(f"{self.study.name}/controls", description, [metrics, *metrics.predictions.parents], settings)

    @property
    def uses_device(self) -> bool:
        return self.metrics.predictions.uses_device

    def select_models(self, context: Context) -> list[StudyModel]:
        """Return the models to control, with the finalist first. A model without inputs is never one of them."""
        settings = self.study.settings
        testable = {
            name: fit.model
            for name, fit in self.metrics.predictions.get_successful_fits(context).items()
            if self._has_inputs(fit.model)
        }
        best_names = [name for name in self._list_eligible_models(context) if name in testable][:1]
        names = dict.fromkeys([settings.finalist, *best_names, settings.serve])
        return [testable[name] for name in names if name in testable]

    def _has_inputs(self, model: StudyModel) -> bool:
        return bool(model.features or model.parents) or len(self.tables.get_input_steps(model)) > 1

    def _list_eligible_models(self, context: Context) -> list[str]:
        return list_eligible_models(self.metrics.get_leaderboard(context, context.get_current_manifest(self.metrics)))

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        settings = self.study.settings
        split_plan = read_split_plan(context.get_current_manifest(self.tables.splits))
        fold = split_plan.folds[-1]
        span = self.study.calendar.get_origin_bar_span(*fold.get_span(*CONTROL_ROLES))
        placebos = [control for control in settings.controls if control in PLACEBO_CONTROLS]
        # The unaltered refit is the reference for the other controls. A placebo is compared with zero.
        finalist_controls = placebos if len(placebos) == len(settings.controls) else [UNALTERED, *settings.controls]
        for index, model in enumerate(self.select_models(context)):
            fit = self.fits[model.name]
            manifests = {step: context.get_current_manifest(step) for step in fit.parents}
            inputs = self.tables.select_training_blocks(manifests, model, split_plan.universe, *span)
            parent_blocks: BlocksByStep = {parent: manifests[parent].blocks[-1:] for parent in fit.parent_fits}
            input_digests = [
                *self.metrics.predictions.get_role_digests(context, inputs, Role.VALIDATION),
                *get_content_digests(*parent_blocks.values()),
            ]
            for control in dict.fromkeys(placebos if index else finalist_controls):
                yield self.make_plan(
                    f"{control}/{model.name}",
                    [fit.definition, settings.control_rows, fold.number, input_digests],
                    {**inputs, **parent_blocks},
                    arguments=ControlArguments(model=model.name, fold=fold.number, control=control).to_dict(),
                    definition=self.code_version,
                )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        arguments = ControlArguments.from_plan(plan)
        fit = self.fits[arguments.model]
        if reason := self._get_inapplicable_reason(fit.model, arguments.control):
            return self._build_skipped_result(reason)
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        data = load_control_data(loader, fit.model, arguments.fold, arguments.control)
        parent_directories = {
            parent.model.name: context.store.get_block_directory(loader.blocks[parent][0].fingerprint)
            for parent in fit.parent_fits
        }
        try:
            forecast = refit_and_predict(loader, fit, data, parent_directories)
        except OSError, MemoryError:
            raise
        except Exception as error:
            # A valid model may reject a smaller sample or an altered target, which must not cost the study its report.
            message = str(error).strip().partition("\n")[0].rstrip(".")
            return self._build_skipped_result(f"its refit failed: {message or type(error).__name__}")
        scores = score_control(fit, arguments.fold, arguments.control, data, forecast)
        if summarize_controls(scores).is_empty():
            return self._build_skipped_result("its refit has no finite score")
        return BuildResult({self.table: scores})

    def _get_inapplicable_reason(self, model: StudyModel, control: str) -> str | None:
        if control == "shuffled_embeddings" and not model.needs.tokens:
            return "it reads no embeddings"
        if (control in CONTROL_LABELS or control == "decodable") and model.task.kind == "step_return":
            return "that control's target is not a path"
        return None

    def _build_skipped_result(self, reason: str) -> BuildResult:
        table = pl.DataFrame(schema=dict(CONTROLS_CONTRACT.columns))
        return BuildResult({self.table: table}, notes=ControlNotes(skip_reason=reason).to_dict())

    def describe_skipped_controls(self, context: Context) -> list[str]:
        """Return a sentence with the reason for each control that was skipped, and for a leader that had none."""
        blocks = context.get_current_manifest(self).blocks
        sentences = list(_describe_skipped_blocks(blocks))
        controlled_names = {ModelArguments.from_plan(block).model for block in blocks}
        for leader in self._list_eligible_models(context)[:1]:
            if not self._has_inputs(self.study.models[leader]):
                sentences.append(f"The controls were skipped on {leader}: it has no inputs.")
            elif leader not in controlled_names and PLACEBO_CONTROLS.intersection(self.study.settings.controls):
                sentences.append(f"The controls were skipped on {leader}: it did not lead then. The next run tests it.")
        return sentences or ([] if blocks else ["The controls were skipped: every model is a probable leak."])

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        finalist = ModelArguments.from_plan(blocks[0]).model if blocks else "none"
        return ControlsManifestNotes(finalist=finalist).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        graded_controls = [name for name in self.study.settings.controls if name in PASS_CRITERIA]
        checks = [
            AssetCheck(name, PASS_CRITERIA[name].expectation, partial(self._check_control, name), blocking=False)
            for name in graded_controls
        ]
        return [make_contract_check(self.table, lambda batch: CONTROLS_CONTRACT), *checks]

    def _check_control(self, control: str, version: UnpublishedVersion) -> CheckResult:
        blocks = [block for block in version.manifest.blocks if ControlArguments.from_plan(block).control == control]
        if not blocks:
            return CheckResult(passed=True, message="Skipped: no eligible model has inputs.")
        results = self._summarize_blocks(version.context, blocks)
        sentences = [*map(describe_control_result, results.to_dicts()), *_describe_skipped_blocks(blocks)]
        return CheckResult(passed="failed" not in results["result"], message=" ".join(sentences))

    def _summarize_blocks(self, context: Context, blocks: Sequence[Block]) -> pl.DataFrame:
        return summarize_controls(context.scan_table(blocks, self.table).collect())

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        if not manifest.blocks:
            return StepSummary()
        results = self._summarize_blocks(context, manifest.blocks)
        finalist_results = results.filter(model=ControlsManifestNotes.from_manifest(manifest).finalist)
        return StepSummary(metrics=dict(finalist_results["control", "skill"].rows()), tables={"controls": results})

    def on_published(self, context: Context, manifest: Manifest) -> None:
        """Record each failed placebo in the ledger, so that it still counts once the model is no longer controlled."""
        failed = find_failed_placebos(self._summarize_blocks(context, manifest.blocks)) if manifest.blocks else {}
        if not failed:
            return
        scope = get_role_scope(read_split_plan(context.get_current_manifest(self.tables.splits)), Role.VALIDATION)
        assert scope
        comparison_key = self.metrics.compute_comparison_key(context)
        identities = self.metrics.predictions.compute_trial_ids(context)
        with edit_ledger(context.root) as ledger:
            recorded = ledger.get_placebo_failures(comparison_key)
            ledger.entries.extend(
                PlaceboFailure(
                    study=self.study.name,
                    scope=scope,
                    contest=comparison_key,
                    models={identities[name]: name},
                    evidence=evidence,
                )
                for name, evidence in failed.items()
                if identities[name] not in recorded
            )


def _describe_skipped_blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if reason := ControlNotes.from_block(block).skip_reason:
            arguments = ControlArguments.from_plan(block)
            yield f"The {arguments.control} control was skipped on {arguments.model}: {reason}."
