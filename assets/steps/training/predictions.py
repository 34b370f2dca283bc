"""The predictions asset: every model's out-of-sample forecasts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from threading import Lock

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.partial_dependencies import get_content_digests_until
from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    get_content_digests,
    make_contract_check,
)
from purgeline.assets.model_io.data_loader import BlocksByStep, ModelDataLoader, ModelInputSteps
from purgeline.assets.model_io.forecast_tables import (
    PREDICTIONS_TABLE,
    get_predictions_contract,
)
from purgeline.assets.model_io.kinds.forecast_kind import (
    PredictionTables,
)
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind, get_study_kinds
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.inputs.step_records import PretrainingNotes
from purgeline.assets.steps.training.alignment_checks import make_alignment_check
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.model_identity import compute_configuration_id, compute_trial_id
from purgeline.assets.steps.training.prediction_checks import make_causality_check, make_seal_check
from purgeline.assets.steps.training.step_records import (
    CaveatArguments,
    FitNotes,
    ModelArguments,
    ModelFoldArguments,
    PredictionsArguments,
    PredictionsManifestNotes,
    PredictionsNotes,
)
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.assets.study.trials import build_forward_trials, build_validation_trial, get_validation_scope
from purgeline.ml.models.contract import Forecast, Model
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.contracts.study import SCORED_ROLES
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import TrialEntry
from purgeline.warehouse.ledger.holdout_access import (
    build_sealed_mask,
    compute_outcome_ends,
    read_forward_seals,
    read_sealed_scopes,
)
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.manifest import has_rows
from purgeline.warehouse.splits.split_plan import Fold
from purgeline.warehouse.splits.step_records import CaveatNotes
from purgeline.warehouse.store.code_version import compute_code_version, is_built_in
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest
from purgeline.warehouse.store.step_records import FailureNotes
from purgeline.warehouse.timestamps import to_datetime


def filter_blocks_by_model(predictions: Iterable[Block], model: str) -> list[Block]:
    return [block for block in predictions if ModelArguments.from_plan(block).model == model]


def get_block_roles(predictions: Block) -> list[Role]:
    """Return the scored roles that have rows in the block `predictions`."""
    return [Role(role) for role, is_present in PredictionsNotes.from_block(predictions) if is_present]


def predict_tables(
    loader: ModelDataLoader, model: StudyModel, fitted_model: Model, origins: pl.DataFrame, fold: int
) -> PredictionTables:
    """Forecast `origins`, which has a `role` column, as rows of `predictions` and of the table of its kind."""
    return _forecast_to_tables(loader, model, fitted_model.predict(loader.load_inputs(origins, model)), origins, fold)


def _forecast_to_tables(
    loader: ModelDataLoader, model: StudyModel, forecast: Forecast, origins: pl.DataFrame, fold: int
) -> PredictionTables:
    keys = origins.select(
        pl.lit(model.name).alias("model"), pl.lit(fold, pl.Int32).alias("fold"), "role", "symbol", "origin"
    )
    kind = get_forecast_kind(model.task.kind)
    return kind.to_table(loader, model, keys, kind.validate(forecast, origins.height, model))


class PredictionsStep(Step):
    """Builds one block of forecasts per model, fold and block of origins."""

    table = PREDICTIONS_TABLE
    priority = -2

    def __init__(self, tables: ModelInputSteps, fits: Sequence[FitStep]) -> None:
        self.study = tables.study
        self.tables = tables
        self.fits = {fit.model.name: fit for fit in fits}
        self._cached_model: tuple[str, Model] | None = None
        self._model_lock = Lock()
        # For the remaining models I/O dominates, so threads help. A plugin model may not be thread-safe.
        has_plugin_model = not all(is_built_in(fit.model.type) for fit in fits)
        has_multithreaded_kind = any(fit.forecast_kind.uses_all_cores for fit in fits)
        self.uses_all_cores = has_multithreaded_kind or self.uses_device or has_plugin_model
        super().__init__(
            f"{self.study.name}/predictions",
            "Each model's forecasts for the validation and forward rows. The holdout stays sealed.",
            [*fits, tables.features, tables.embeddings, tables.sequences, tables.labels, tables.splits],
            {"models": {name: fit.definition for name, fit in self.fits.items()}, "horizons": self.study.horizons},
        )

    @property
    def uses_device(self) -> bool:
        return any(fit.uses_device for fit in self.fits.values())

    def list_trials(self, context: Context) -> list[TrialEntry]:
        splits = context.get_current_manifest(self.tables.splits)
        split_plan = read_split_plan(splits)
        models = {identity: name for name, identity in self.compute_trial_ids(context).items()}
        trials = [build_validation_trial(self.study, split_plan, models)]
        if has_rows(splits.counts, split_plan.folds[-1].number, [Role.FORWARD]) and splits.span:
            sealed = read_forward_seals(context.root, split_plan.refit_anchor)
            trials += build_forward_trials(self.study, split_plan, splits.span[1], sealed)
        return trials

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        manifests = {parent: context.get_current_manifest(parent) for parent in self.parents}
        splits = manifests[self.tables.splits]
        split_plan = read_split_plan(splits)
        universe_digest = compute_digest(split_plan.universe)
        sealed = read_forward_seals(context.root, split_plan.refit_anchor)
        for name, fit in self.get_successful_fits(context).items():
            definition = compute_digest(compute_code_version(type(self)), fit.definition, self.study.horizons)
            for fold, fit_block in zip(split_plan.folds, manifests[fit].blocks, strict=True):
                caveat = self.build_caveat(manifests, fit.model, fold, Role.VALIDATION)
                for block in splits.blocks:
                    if has_rows(block.counts, fold.number, SCORED_ROLES):
                        inputs = self.tables.select_prediction_blocks(
                            manifests, fit.model, block.symbols, block.start, block.end
                        )
                        has_forward_rows = has_rows(block.counts, fold.number, [Role.FORWARD])
                        arguments = PredictionsArguments(
                            model=name,
                            fold=fold.number,
                            caveat=caveat,
                            sealed_scopes=sealed if has_forward_rows else [],
                        ).to_dict()
                        inputs |= {self.tables.splits: [block], fit: [fit_block]}
                        yield self.make_plan(
                            f"{name}/{fold.number}/{block.name}",
                            [get_content_digests(*inputs.values()), arguments, universe_digest],
                            inputs,
                            symbols=block.symbols,
                            span=(block.start, block.end),
                            arguments=arguments,
                            definition=definition,
                        )

    def get_fit_failures(self, context: Context) -> dict[str, str]:
        """Return the failure reason of each optional model that could not be fitted."""
        return {
            name: reason
            for name, fit in self.fits.items()
            if (reason := FailureNotes.from_manifest(context.get_current_manifest(fit)).failed)
        }

    def get_successful_fits(self, context: Context) -> dict[str, FitStep]:
        failed = self.get_fit_failures(context)
        return {name: fit for name, fit in self.fits.items() if name not in failed}

    def require_successful_fits(self, context: Context, names: Iterable[str]) -> None:
        """Raise `DataError` if any model in `names` could not be fitted."""
        for name, reason in self.get_fit_failures(context).items():
            if name in names:
                raise DataError(f"{name} could not be fitted: {reason}")

    def compute_configuration_ids(self, context: Context) -> dict[str, str]:
        """Return the id under which a holdout is opened for each fitted model, by model name."""
        recorded_ids = read_ledger(context.root).model_ids
        return {
            name: compute_configuration_id(self.study, fit.model, context.get_current_manifest(fit), recorded_ids)
            for name, fit in self.get_successful_fits(context).items()
        }

    def compute_trial_ids(self, context: Context) -> dict[str, str]:
        """Return the id under which each fitted model counts as a trial, by model name."""
        symbol_count = len(read_split_plan(context.get_current_manifest(self.tables.splits)).universe)
        return {
            name: compute_trial_id(self.tables, self.fits[name].model, configuration_id, symbol_count)
            for name, configuration_id in self.compute_configuration_ids(context).items()
        }

    def get_role_digests(self, context: Context, blocks: BlocksByStep, role: Role) -> list[list[str]]:
        """Return the digests of the part of `blocks` that determines the scores of `role`.

        Those of validation exclude later rows, so forward rows never change them.
        """
        if role != Role.VALIDATION:
            return get_content_digests(*blocks.values())
        return get_content_digests_until(
            context,
            blocks,
            read_split_plan(context.get_current_manifest(self.tables.splits)).folds[-1].get_span(role)[1],
        )

    def build_caveat(
        self,
        manifests: Mapping[Step, Manifest],
        model: StudyModel,
        fold: Fold,
        role: Role,
        refit_notes: FitNotes | None = None,
    ) -> str | None:
        """Return the caveat to show with every result of `model` for `fold` and `role`, or None.

        `refit_notes` describe the fit of a holdout refit fold. Without them, the stored validation fit is described.
        """
        caveats = [CaveatNotes.from_manifest(manifests[self.tables.splits]).caveat]
        fit_blocks = manifests[self.fits[model.name]].blocks
        fit_notes = refit_notes or FitNotes.from_block(fit_blocks[min(fold.number, len(fit_blocks) - 1)])
        if all_null_features := fit_notes.all_null_features:
            suffix = f" and {len(all_null_features) - 1} more" if len(all_null_features) > 1 else ""
            caveats.append(f"no value in training for {all_null_features[0]}{suffix}")
        input_notes = (PretrainingNotes.from_manifest(manifests[step]) for step in self.tables.get_input_steps(model))
        pretraining_cutoffs = filter(None, (notes.pretrained_until for notes in (fit_notes, *input_notes)))
        if any(to_datetime(fold.get_span(role)[0]).date() <= cutoff for cutoff in pretraining_cutoffs):
            caveats.append("possibly seen in pretraining")
        return "; ".join(filter(None, caveats)) or None

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        arguments = PredictionsArguments.from_plan(plan)
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        origins = loader.load_origins(arguments.fold, SCORED_ROLES)
        outcome_ends = compute_outcome_ends(origins["origin"], self.study.calendar, self.study.horizons[-1])
        origins = origins.filter(~build_sealed_mask(outcome_ends, arguments.sealed_scopes))
        if origins.is_empty():
            return BuildResult()
        tables, crossing_count = self._predict(context, plan, origins)
        if caveat := arguments.caveat:
            tables = {name: table.with_columns(caveat=pl.lit(caveat)) for name, table in tables.items()}
        counts = {f"{arguments.model} quantiles put in order": crossing_count} if crossing_count else {}
        notes = PredictionsNotes.model_validate(dict.fromkeys(origins["role"].unique(), True))
        return BuildResult(tables, counts, notes.to_dict())

    def _predict(self, context: Context, plan: BlockPlan, origins: pl.DataFrame) -> PredictionTables:
        arguments = ModelFoldArguments.from_plan(plan)
        fit = self.fits[arguments.model]
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        (fit_block,) = loader.blocks[fit]
        inputs = loader.load_inputs(origins, fit.model)
        with self._model_lock:
            if not self._cached_model or self._cached_model[0] != fit_block.fingerprint:
                self._cached_model = fit_block.fingerprint, fit.load_model(context, fit_block)
            forecast = self._cached_model[1].predict(inputs)
        return _forecast_to_tables(loader, fit.model, forecast, origins, arguments.fold)

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        caveats = dict.fromkeys(filter(None, (CaveatArguments.from_plan(block).caveat for block in blocks)))
        validation_scope = get_validation_scope(
            self.study, read_split_plan(context.get_current_manifest(self.tables.splits))
        )
        overlapping_studies = [
            name for name, scope in read_sealed_scopes(context.root).items() if scope.overlaps(validation_scope)
        ]
        notes = PredictionsManifestNotes(caveat="; ".join(caveats), overlapping_studies=", ".join(overlapping_studies))
        return notes.to_dict()

    def get_checks(self) -> list[AssetCheck]:
        return [
            *self.make_contract_checks(SCORED_ROLES, "contract"),
            make_alignment_check(self.tables),
            make_causality_check(self.fits, self._recompute_table),
            make_seal_check(),
        ]

    def make_contract_checks(self, roles: Sequence[Role], name: str) -> list[AssetCheck]:
        """Return the contract checks for rows of `roles`: `name` for predictions, and one per table of a kind."""
        predictions_check = make_contract_check(self.table, lambda rows: self.get_contract(rows, roles), name)
        kind_checks = [
            make_contract_check(kind.table, partial(kind.contract, self.study, roles=roles), f"{kind.table}_contract")
            for kind in get_study_kinds(self.study)
            if kind.table != self.table
        ]
        return [*kind_checks, predictions_check]

    def get_contract(self, rows: pl.DataFrame, roles: Sequence[Role] = SCORED_ROLES) -> TableContract:
        """Return the contract for the forecast columns present in `rows`, allowing only `roles`."""
        return get_predictions_contract(self.study.settings.levels, rows, roles)

    def _recompute_table(self, context: Context, block: Block, table: str, origins: pl.DataFrame) -> pl.DataFrame:
        return self._predict(context, block, origins)[0][table]
