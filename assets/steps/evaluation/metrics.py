"""The metrics asset: each model's scores and confidence intervals, overall and by fold and slice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from threading import Lock

import polars as pl
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, StepSummary, make_contract_check
from purgeline.assets.model_io.data_loader import BlocksByStep, ModelDataLoader, ModelInputSteps
from purgeline.assets.model_io.forecast_tables import rows_to_forecast
from purgeline.assets.model_io.kinds.forecast_kind import (
    Scorer,
    StoredLossKind,
)
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind, get_study_kinds
from purgeline.assets.steps.evaluation.losses import LossesStep
from purgeline.assets.steps.evaluation.scoring import (
    ROW_KEYS,
    build_metrics_table,
    get_benchmark_names,
)
from purgeline.assets.steps.evaluation.slices import assign_slices, write_slices
from purgeline.assets.steps.evaluation.step_records import ScoringArguments
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.model_identity import compute_comparison_id
from purgeline.assets.steps.training.predictions import PredictionsStep, filter_blocks_by_model, get_block_roles
from purgeline.assets.steps.training.step_records import CaveatArguments, FitArguments
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.ml.models.contract import Forecast
from purgeline.ml.scores.registry import get_metric
from purgeline.warehouse.contracts.study import SCORED_ROLES, build_metrics_contract
from purgeline.warehouse.ledger.entries import PlaceboFailure, ResultEntry, get_role_scope
from purgeline.warehouse.ledger.ledger import edit_ledger, read_ledger
from purgeline.warehouse.report.leaderboard import (
    build_leaderboard,
    demote_probable_leaks,
    is_leaky,
    list_eligible_models,
    select_pooled_scores,
)
from purgeline.warehouse.report.plausibility import find_implausible_scores
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.step_records import CaveatNotes
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest

# Scoring makes thousands of small calls, which run slower on several threads than on one.
_SCORING_LOCK = Lock()


class MetricsStep(Step):
    """Builds one block per model and role, so a new model scores only itself and new bars only forward rows."""

    table = "metrics"
    time_column_name = None

    def __init__(self, tables: ModelInputSteps, predictions: PredictionsStep) -> None:
        self.study = tables.study
        self.tables = tables
        self.predictions = predictions
        stores_losses = any(isinstance(kind, StoredLossKind) for kind in get_study_kinds(self.study))
        self.losses = LossesStep(predictions) if stores_losses else None
        baseline_names = " and ".join(self.study.baselines)
        settings = self.study.settings.model_dump(include={"seed", "target", "regimes", "subgroups"})
        super().__init__(
            f"{self.study.name}/metrics",
            f"Scores, and skill over {baseline_names}, with 95% day-block bootstrap intervals.",
            [predictions, self.losses, tables.labels, tables.features, tables.instruments, *predictions.fits.values()],
            {"baselines": self.study.baselines, "held_out": self.study.settings.split.held_out, **settings},
        )

    def select_forecast_blocks(
        self, context: Context, names: Sequence[str], *other_steps: Step, role: Role = Role.VALIDATION
    ) -> BlocksByStep:
        """Return the prediction blocks of the models `names` in `role`, and matching blocks of `other_steps`."""
        predictions = [
            block for block in context.get_current_manifest(self.predictions).blocks if role in get_block_roles(block)
        ]
        model_blocks = [block for name in dict.fromkeys(names) for block in filter_blocks_by_model(predictions, name)]
        blocks: dict[Step, Sequence[Block]] = {self.predictions: model_blocks}
        extents = {(block.symbols, block.start, block.end) for block in model_blocks}
        for step in other_steps:
            manifest = context.get_current_manifest(step)
            covering = {block.name for extent in extents for block in manifest.find_overlapping_blocks(*extent)}
            blocks[step] = [block for block in manifest.blocks if block.name in covering]
        return blocks

    def select_scoring_blocks(
        self, context: Context, names: Sequence[str], role: Role = Role.VALIDATION
    ) -> BlocksByStep:
        """Return every block that is read to score the models `names` in `role`."""
        features = self.tables.features
        regime_steps = [features] if self.study.regimes else []
        blocks = dict(self.select_forecast_blocks(context, names, self.tables.labels, *regime_steps, role=role))
        if self.study.settings.subgroups:
            end = max((block.end for block in blocks[self.predictions]), default=0)
            blocks[features] = [block for block in context.get_current_manifest(features).blocks if block.start < end]
        if self.losses:
            loss_blocks = context.get_current_manifest(self.losses).blocks
            blocks[self.losses] = [
                block
                for block in loss_blocks
                if (arguments := ScoringArguments.from_plan(block)).model in names and arguments.role == role
            ]
        unfiltered_steps = [
            *(self._get_reference_fit(self.study.models[name]) for name in names),
            self.tables.instruments,
        ]
        return blocks | {step: context.get_current_manifest(step).blocks for step in unfiltered_steps if step}

    def _get_reference_fit(self, model: StudyModel) -> FitStep:
        """Return the fit whose training rows set the unit of the pooled scores of `model`.

        Models with the same target as a baseline share that baseline's fit.
        """
        same_target_names = (
            name
            for name in [*self.study.baselines, model.name]
            if self.study.models[name].task.target == model.task.target
        )
        return self.predictions.fits[next(same_target_names)]

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        successful_fits = self.predictions.get_successful_fits(context)
        for (name, fit), role in product(successful_fits.items(), SCORED_ROLES):
            benchmarks = get_benchmark_names(self.study, fit.model)
            blocks = self.select_scoring_blocks(context, [name, *benchmarks], role)
            settings = {**self.settings, "baselines": benchmarks}
            if blocks[self.predictions]:
                yield self.make_plan(
                    name if role == Role.VALIDATION else f"{name}/{role}",
                    self.predictions.get_role_digests(context, blocks, role),
                    blocks,
                    arguments=ScoringArguments(model=name, role=role).to_dict(),
                    definition=compute_digest(
                        compute_code_version(type(self)), settings, fit.model.task, self.tables.labels.definition
                    ),
                )

    def load_forecast(
        self, loader: ModelDataLoader, name: str, role: Role = Role.VALIDATION
    ) -> tuple[pl.DataFrame, Forecast]:
        """Return the origins of the model `name` in `role`, and its forecast of its kind's horizon target."""
        model = self.study.models[name]
        kind = get_forecast_kind(model.task.kind)
        target = kind.get_horizon_target(model.task.target)
        task = replace(model.task, target=target, horizons=kind.get_horizons(self.study, model))
        predictions = loader.context.scan_table(
            filter_blocks_by_model(loader.blocks[self.predictions], name), self.predictions.table
        )
        return rows_to_forecast(predictions.filter(role=role, target=task.target).collect(), task, ROW_KEYS)

    def load_scorer(
        self, loader: ModelDataLoader, model: StudyModel, baselines: Sequence[str], role: Role = Role.VALIDATION
    ) -> Scorer:
        """Return the scorer of `model` against `baselines` on the rows of `role`."""
        names = dict.fromkeys([model.name, *baselines])
        kind = get_forecast_kind(model.task.kind)
        origins = {}
        if self.losses and isinstance(kind, StoredLossKind):
            losses = {}
            for name in names:
                blocks = filter_blocks_by_model(loader.blocks[self.losses], name)
                origins[name], losses[name] = self.losses.read_losses(loader.context, blocks)
            return kind.score_losses(self.study, model, origins[model.name], losses)
        forecasts = {}
        for name in names:
            blocks = filter_blocks_by_model(loader.blocks[self.predictions], name)
            rows = loader.context.scan_table(blocks, kind.table).filter(role=role).collect()
            origins[name], forecasts[name] = kind.from_table(rows, self.study.models[name], ROW_KEYS)
        fits = loader.scan_step(self._get_reference_fit(model)).collect()
        target_stds = {fold: fold_rows["target_std"].to_numpy() for (fold,), fold_rows in fits.group_by("fold")}
        return kind.score(loader, origins[model.name], forecasts, {model.name: target_stds})[model.name]

    def get_fold_caveats(self, loader: ModelDataLoader, names: Sequence[str]) -> dict[int, str]:
        """Return the caveat on the predictions of the models `names`, by fold number."""
        model_blocks = (
            block for name in names for block in filter_blocks_by_model(loader.blocks[self.predictions], name)
        )
        block_arguments = map(CaveatArguments.from_plan, model_blocks)
        return {arguments.fold: arguments.caveat for arguments in block_arguments if arguments.caveat}

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        arguments = ScoringArguments.from_plan(plan)
        model = self.study.models[arguments.model]
        scorer = self.load_scorer(loader, model, get_benchmark_names(self.study, model), arguments.role)
        slices = assign_slices(loader, scorer.origins)
        write_slices(scorer.origins, slices, block_directory)
        with _SCORING_LOCK:
            return BuildResult(
                {self.table: build_metrics_table(scorer, slices, self.get_fold_caveats(loader, [model.name]))}
            )

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return CaveatNotes.from_manifest(context.get_current_manifest(self.predictions)).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        return [make_contract_check(self.table, lambda batch: build_metrics_contract())]

    def get_leaderboard(self, context: Context, manifest: Manifest) -> pl.DataFrame:
        ranking = self.study.settings.ranking
        metrics = context.scan_table(manifest.blocks, self.table).collect()
        board = build_leaderboard(metrics, get_metric(ranking.by), ranking.beside, self.study.baselines)
        return demote_probable_leaks(board, self.find_probable_leaks(context, manifest))

    def find_probable_leaks(self, context: Context, manifest: Manifest) -> dict[str, str]:
        """Return the evidence against each model with an implausible score in `manifest`, or a failed placebo."""
        study = self.study
        implausible = find_implausible_scores(
            context.scan_table(manifest.blocks, self.table),
            [name for name, label in study.labels.items() if label.signed],
            study.stride,
            len(read_split_plan(context.get_current_manifest(self.tables.splits)).universe),
            study.dataset.simulated,
        )
        leaks = {name: evidence for name, evidence in implausible.items() if name not in study.settings.audited}
        ledger = read_ledger(context.root)
        if any(isinstance(entry, PlaceboFailure) for entry in ledger.entries):
            failures = ledger.get_placebo_failures(self.compute_comparison_key(context))
            identities = self.predictions.compute_trial_ids(context)
            leaks |= {name: failures[identity] for name, identity in identities.items() if identity in failures}
        return leaks

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        scores = select_pooled_scores(context.scan_table(manifest.blocks, self.table).collect())
        leaky = pl.lit("leaky" if is_leaky(scores) else None, pl.String)
        names = scores.select(
            pl.concat_str(leaky, "role", "model", "metric", "baseline", separator="/", ignore_nulls=True)
        )
        metrics = dict(zip(names.to_series(), scores["value"], strict=True))
        return StepSummary(metrics=metrics, tables={"leaderboard": self.get_leaderboard(context, manifest)})

    def compute_comparison_key(self, context: Context) -> str:
        """Return a digest that is equal for all scores that can share a leaderboard, across studies and runs."""
        study = self.study
        split_plan = read_split_plan(context.get_current_manifest(self.tables.splits))
        baseline = self.predictions.fits[study.baselines[0]]
        grid = study.calendar.interval, study.stride, study.horizons, study.settings.levels
        training_digests = [
            FitArguments.from_plan(block).training_digest for block in context.get_current_manifest(baseline).blocks
        ]
        settings_digest = compute_digest(
            split_plan.universe,
            split_plan.folds,
            grid,
            study.target,
            study.settings.ranking.by,
            baseline.configuration,
            training_digests,
        )
        return compute_comparison_id(self.tables, baseline.model, settings_digest, len(split_plan.universe))

    def on_published(self, context: Context, manifest: Manifest) -> None:
        """Record each new model's validation score in the ledger, unless it or the split is leaky."""
        board = self.get_leaderboard(context, manifest)
        study = self.study
        scope = get_role_scope(read_split_plan(context.get_current_manifest(self.tables.splits)), Role.VALIDATION)
        if is_leaky(board) or not scope:
            return
        comparison_key = self.compute_comparison_key(context)
        identities = self.predictions.compute_trial_ids(context)
        board = board.filter(pl.col("model").is_in(list_eligible_models(board)))
        with edit_ledger(context.root) as ledger:
            recorded_identities = {result.identity for result in ledger.get_ranked_results(comparison_key)}
            for name, value, low, high in board.select("model", study.settings.ranking.by, "low", "high").rows():
                if value is not None and identities[name] not in recorded_identities:
                    configuration = to_jsonable_python(self.predictions.fits[name].configuration)
                    result = {"identity": identities[name], "model": name, "value": value, "low": low, "high": high}
                    ledger.entries.append(
                        ResultEntry(
                            study=study.name, scope=scope, contest=comparison_key, configuration=configuration, **result
                        )
                    )
