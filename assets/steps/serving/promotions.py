"""The promotions asset: each refit's forecasts for its forward period, and its champion-challenger test."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, StepSummary, UnpublishedVersion
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.serving.forecast_evaluation import ForecastsWithOutcomes
from purgeline.assets.steps.serving.forward_origins import (
    compute_seal_digest,
    exclude_sealed_origins,
    get_forward_seals,
    load_origins_between,
)
from purgeline.assets.steps.serving.refits import RefitsStep
from purgeline.assets.steps.serving.step_records import PromotionsArguments, PromotionsManifestNotes, RefitArguments
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.predictions import predict_tables
from purgeline.ml.models.contract import Model
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.entries import PromotionDecision, ServedVersion
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest

# Limits for a sanity check on in-sample rows, which can only reveal a broken fit.
_SANITY_ORIGINS = 2000
_SANITY_TOLERANCE = 0.15


class PromotionsStep(Step):
    """Adds blocks to the study's `predictions`. It decides promotions, and its last check reports the newest."""

    table = "predictions"
    uses_all_cores = True

    def __init__(self, refits: RefitsStep) -> None:
        self.refits = refits
        self.served = refits.served
        self.study = refits.study
        self.tables = refits.tables
        super().__init__(
            f"{self.study.name}/promotions",
            "Each refit's forecasts for its own period, and whether it took over from the fit that served.",
            [refits, *refits.parents],
            {},
        )

    @property
    def uses_device(self) -> bool:
        return self.served.uses_device

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        fit = self.served.get_fit_step(context)
        sealed = get_forward_seals(context, self.served)
        for refit in context.get_current_manifest(self.refits).blocks:
            fold = RefitArguments.from_plan(refit).fold
            inputs = self._select_input_blocks(context, fit, fold.get_span(Role.FORWARD))
            arguments = PromotionsArguments(
                model=fit.model.name, fold=fold.number, span=fold.get_span(Role.FORWARD), sealed_scopes=sealed
            ).to_dict()
            if inputs[self.tables.features]:
                yield self.make_plan(
                    refit.name,
                    [
                        self.refits.compute_provenance_digest(context, list(inputs), fold.get_span(Role.FORWARD)[1]),
                        refit.content,
                        arguments,
                    ],
                    inputs | {self.refits: [refit]},
                    symbols=self.served.get_split_plan(context).universe,
                    span=self.study.calendar.get_origin_bar_span(*fold.get_span(Role.FORWARD)),
                    arguments=arguments,
                    definition=compute_digest(compute_code_version(type(self)), fit.definition),
                )

    def _select_input_blocks(self, context: Context, fit: FitStep, span: tuple[int, int]) -> dict[Step, list[Block]]:
        manifests = {
            parent: context.get_current_manifest(parent) for parent in self.served.parents if parent.time_column_name
        }
        universe = self.served.get_split_plan(context).universe
        bar_span = self.study.calendar.get_origin_bar_span(*span)
        blocks = self.tables.select_prediction_blocks(manifests, fit.model, universe, *bar_span)
        return {self.tables.labels: manifests[self.tables.labels].find_overlapping_blocks(universe, *bar_span)} | {
            step: list(step_blocks) for step, step_blocks in blocks.items()
        }

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        arguments = PromotionsArguments.from_plan(plan)
        fit = self.served.metrics.predictions.fits[arguments.model]
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        origins = load_origins_between(
            context, self.served, context.get_input_blocks(plan, self.tables.features), arguments.span
        )
        origins = exclude_sealed_origins(self.served, origins, arguments.sealed_scopes)
        if origins.is_empty():
            return BuildResult()
        model = fit.load_model(context, loader.blocks[self.refits][0])
        return BuildResult(predict_tables(loader, fit.model, model, origins, arguments.fold)[0])

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return PromotionsManifestNotes(seal_digest=compute_seal_digest(context, self.served)).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        description = "The newest refit is calibrated, and not significantly worse than the fit that served."
        contracts = self.served.metrics.predictions.make_contract_checks([Role.FORWARD], "contract")
        return [*contracts, AssetCheck("promotion", description, self._check_newest_decision, blocking=False)]

    def record_decisions(self, context: Context) -> None:
        """Register each new refit as a version, and promote or reject it."""
        for refit in context.get_current_manifest(self.refits).blocks:
            with self.served.get_archive(context.root).open_for_writing() as promotions:
                incumbent = self.served.resolve_champion(context, promotions)
                if not promotions.find_version(refit.content, incumbent.signature):
                    version = self.served.register_version(
                        context, promotions, refit, RefitArguments.from_plan(refit).fold
                    )
                    promotions.entries.append(self._decide_promotion(context, promotions, version, incumbent))
                promotions.restore_version(refit.content)

    def _check_newest_decision(self, unpublished: UnpublishedVersion) -> CheckResult:
        context = unpublished.context
        if not (refits := context.get_current_manifest(self.refits).blocks):
            return CheckResult(passed=True, message="No refit is due.")
        promotions = self.served.get_archive(context.root).read_promotions()
        signature = self.served.compute_signature(context, self.served.get_fit_step(context))
        if not (version := promotions.find_version(refits[-1].content, signature)):
            return CheckResult(passed=False, message=f"records/ has no decision on the refit {refits[-1].name}.")
        decision = next(entry for entry in promotions.decisions if entry.version == version.number)
        message = f"Version {version.number}, of fold {version.fold.number}, was {decision.action}. {decision.reason}"
        return CheckResult(passed=decision.action != "rejected", message=message)

    def _decide_promotion(
        self, context: Context, promotions: PromotionLog, version: ServedVersion, incumbent: ServedVersion
    ) -> PromotionDecision:
        """Return whether `version` replaces `incumbent`.

        A fold that was refitted after a data correction is tested again only if it is the incumbent's fold.
        """
        compatible = [other for other in promotions.versions.values() if other.signature == version.signature]
        latest_training_end = max(other.information_cutoff for other in compatible if other is not version)
        if version.fold != incumbent.fold and version.information_cutoff <= latest_training_end:
            results = [CheckResult(passed=False, message="This fold, or a later one, has already had its trial.")]
        else:
            results = self._evaluate_challenger(context, version, incumbent)
        return PromotionDecision(
            version=version.number,
            action="promoted" if all(result.passed for result in results) else "rejected",
            reason=" ".join(result.message for result in results),
        )

    def _evaluate_challenger(
        self, context: Context, version: ServedVersion, incumbent: ServedVersion
    ) -> list[CheckResult]:
        fold = version.fold
        models = [self.served.load_version(context, contender) for contender in (version, incumbent)]
        if any(period.role == Role.VALIDATION for period in fold.periods):
            start, end = fold.get_span(Role.VALIDATION)
            span = max(start, incumbent.fold.get_span(Role.STOP)[1]), end
            forecasts = self._forecast_validation_rows(
                context, models, fold, span, get_forward_seals(context, self.served)
            )
            if forecasts and forecasts[0].has_enough_origins:
                return [
                    forecasts[0].check_calibration(),
                    forecasts[0].check_not_worse(forecasts[1], f"version {incumbent.number}"),
                ]
        last_fold = self.served.get_split_plan(context).folds[-1]
        (in_sample,) = self._forecast_validation_rows(
            context, models[:1], last_fold, last_fold.get_span(Role.VALIDATION), [], _SANITY_ORIGINS
        )
        reason = "Too few unsealed rows are new to both fits, so it was only checked on old validation rows."
        return [CheckResult(passed=True, message=reason), in_sample.check_calibration(_SANITY_TOLERANCE)]

    def _forecast_validation_rows(
        self,
        context: Context,
        models: list[Model],
        fold: Fold,
        span: tuple[int, int],
        sealed: list[LedgerScope],
        max_origins: int | None = None,
    ) -> list[ForecastsWithOutcomes]:
        """Return the forecasts of each of `models` for the purged validation rows of `fold` within `span`."""
        fit = self.served.get_fit_step(context)
        loader = ModelDataLoader(self.tables, context, self._select_input_blocks(context, fit, span))
        if not loader.blocks[self.tables.labels]:
            return []
        labels = loader.scan_step(self.tables.labels)
        roles = self.tables.splits.assign_roles(labels, loader.universe, [fold])
        validation_rows = roles.filter(pl.col("role") == Role.VALIDATION, pl.col("origin").to_physical() >= span[0])
        origins = exclude_sealed_origins(self.served, validation_rows, sealed)
        if origins.is_empty():
            return []
        origins = origins.gather_every(-(-origins.height // max_origins) if max_origins else 1)
        tables = (predict_tables(loader, fit.model, model, origins, fold.number)[0][self.table] for model in models)
        return [ForecastsWithOutcomes.from_forecasts(self.study, fit.model, table, labels) for table in tables]

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        return StepSummary(
            tables={"folds": self.served.get_archive(context.root).read_promotions().to_table().tail(20)}
        )
