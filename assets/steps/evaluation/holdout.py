"""The holdout asset: forecasts and scores of only those models for which the ledger records a holdout access."""

import getpass
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from purgeline.assets.engine.partial_dependencies import get_content_digests_until
from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    get_content_digests,
    make_contract_check,
)
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.evaluation.losses import write_losses
from purgeline.assets.steps.evaluation.scoring import ROW_KEYS, build_metrics_table, build_scorers, get_benchmark_names
from purgeline.assets.steps.evaluation.slices import assign_slices, write_slices
from purgeline.assets.steps.evaluation.step_records import HoldoutArguments, HoldoutManifestNotes
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.fits import FitStep, build_fit_notes, compute_target_std
from purgeline.assets.steps.training.predictions import PredictionsStep, predict_tables
from purgeline.assets.steps.training.step_records import FitNotes
from purgeline.ml.models.contract import Model
from purgeline.warehouse.arrays import Floats, is_in_time_range
from purgeline.warehouse.contracts.study import build_metrics_contract
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import HoldoutAccess, LedgerScope, get_role_scope
from purgeline.warehouse.ledger.ledger import Ledger, edit_ledger, read_ledger
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold, SplitPlan
from purgeline.warehouse.store.hashing import compute_digest, compute_frame_digest
from purgeline.warehouse.store.records import Block, BlockPlan
from purgeline.warehouse.timestamps import NEVER, to_microseconds

# The baseline and one benchmark. Without a limit, `rivals:` would open the holdout for many models in a single read.
_MAX_BASELINES = 2


class HoldoutStep(Step):
    """Builds one block, whose forecast tables and `metrics` extend the study's tables of the same names."""

    table = "metrics"
    time_column_name = None
    uses_all_cores = True

    def __init__(self, predictions: PredictionsStep) -> None:
        self.predictions = predictions
        self.tables = predictions.tables
        self.study = predictions.study
        super().__init__(
            f"{self.study.name}/holdout",
            "Holdout forecasts and scores, for the models that `purgeline holdout` has opened it for, and no others.",
            [predictions, *predictions.parents, self.tables.instruments],
            {
                "baselines": self.study.baselines,
                "regimes": self.study.regimes,
                "subgroups": self.study.settings.subgroups,
            },
        )

    @property
    def uses_device(self) -> bool:
        return self.predictions.uses_device

    def get_scope(self, context: Context) -> LedgerScope | None:
        return get_role_scope(read_split_plan(context.get_current_manifest(self.tables.splits)), Role.HOLDOUT)

    def open_holdout(self, context: Context, name: str, reason: str, again: bool) -> None:
        """Record a holdout access for the model `name` in the ledger, before any score is computed.

        Does nothing if the holdout is already open for this configuration. Raises `DataError` if the holdout was read
        before, unless `again` is true.
        """
        study = self.study
        if not (scope := self.get_scope(context)):
            raise DataError(f"{study.name} has no holdout. Set `split: {{holdout: 0.1}}`, then `purgeline repin`.")
        self.predictions.require_successful_fits(context, [name])
        identities = self.predictions.compute_configuration_ids(context)
        opened_names = dict.fromkeys([name, *get_benchmark_names(study, study.models[name])[:_MAX_BASELINES]])
        with edit_ledger(context.root) as ledger:
            if identities[name] in self._get_opened_identities(context, ledger, scope):
                return
            if (reads := ledger.describe_holdout_reads(scope)) and not again:
                read_lines = "".join(f"  {read}\n" for read in reads)
                raise DataError(
                    f"This holdout has already been read:\n{read_lines}{name} has not been scored on it with its "
                    "current configuration and bars. Add --again to score it. Every report will count the read."
                )
            ledger.entries.append(
                HoldoutAccess(
                    study=study.name,
                    scope=scope,
                    who=getpass.getuser(),
                    reason=reason,
                    bars=self._compute_bars_digest(context, scope),
                    model=name,
                    models={identities[opened_name]: opened_name for opened_name in opened_names},
                    configuration=self._serialize_configuration(context, name),
                )
            )

    def _serialize_configuration(self, context: Context, name: str) -> JsonValue:
        configuration = {
            "study": self.study.settings,
            "dataset": self.study.dataset,
            "model": self.predictions.fits[name].configuration,
            "code": {step.key: step.code_version for step in self.parents},
            "data": {step.key: context.get_current_manifest(step).version for step in self.parents},
        }
        serialized: JsonValue = to_jsonable_python(configuration)
        return serialized

    def _get_opened_identities(self, context: Context, ledger: Ledger, scope: LedgerScope) -> set[str]:
        """Return the configuration ids for which `scope` is open. An access that read other bars does not count."""
        accesses = ledger.find_holdout_accesses(scope)
        bars_digest = self._compute_bars_digest(context, scope) if accesses else None
        return {identity for access in accesses if access.bars == bars_digest for identity in access.models}

    def _compute_bars_digest(self, context: Context, scope: LedgerScope) -> str:
        calendar = self.study.calendar
        bars = self.tables.labels.bars
        first, stop = calendar.get_slots(np.array([to_microseconds(scope.start), to_microseconds(scope.end)]) - 1)
        span = calendar.get_time_span(range(first, stop))
        blocks = context.get_current_manifest(bars).find_overlapping_blocks(scope.symbols, *span)
        rows = context.scan_table(blocks, bars.table).filter(
            pl.col("symbol").is_in(scope.symbols), is_in_time_range("ts", *span)
        )
        return context.store.get_or_compute_digest(
            compute_digest(scope, get_content_digests(blocks)), lambda: compute_frame_digest(rows.collect())
        )

    def validate_open_request(self, name: str, reason: str) -> None:
        """Raise `DataError` for a model `name`, `reason` or split that can be rejected before anything is built."""
        split = self.study.settings.split
        look_up_name(name, self.study.models, "--model")
        if not reason.strip():
            raise DataError("--reason is empty. State why the holdout is opened for this model.")
        if split.scheme == "unpurged":
            raise DataError("The unpurged split is a leaky control. Its models are not scored on a holdout.")

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        if not (scope := self.get_scope(context)):
            return
        opened = self._get_opened_identities(context, read_ledger(context.root), scope)
        identities = self.predictions.compute_configuration_ids(context)
        if not (models := {name: identity for name, identity in identities.items() if identity in opened}):
            return
        manifests = {
            parent: context.get_current_manifest(parent) for parent in self.parents if parent is not self.predictions
        }
        split_plan = read_split_plan(manifests[self.tables.splits])
        # From the first bar, since windows and histories reach back before the first fit row.
        span = self.study.calendar.get_origin_bar_span(-NEVER, split_plan.folds[-1].get_span(Role.HOLDOUT)[1])
        unopened_fits = {fit for name, fit in self.predictions.fits.items() if name not in models}
        inputs = {
            step: manifest.find_overlapping_blocks(split_plan.universe, *span)
            if step.time_column_name
            else manifest.blocks
            for step, manifest in manifests.items()
            if step not in unopened_fits
        }
        caveats = {
            name: {
                fold.number: self.predictions.build_caveat(manifests, self.study.models[name], fold, Role.HOLDOUT)
                for fold in _get_holdout_folds(split_plan)
            }
            for name in models
        }
        arguments = HoldoutArguments(split_plan=split_plan, caveats=caveats).to_dict()
        yield self.make_plan(
            Role.HOLDOUT,
            [models, arguments, get_content_digests_until(context, inputs, to_microseconds(scope.end))],
            inputs,
            arguments=arguments,
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        arguments = HoldoutArguments.from_plan(plan)
        split_plan = arguments.split_plan
        caveats = {name: dict(fold_caveats) for name, fold_caveats in arguments.caveats.items()}
        manifests = {step: context.get_current_manifest(step) for step in loader.blocks}
        fold_tables: dict[str, list[dict[str, pl.DataFrame]]] = {name: [] for name in caveats}
        target_stds: dict[str, dict[int, Floats]] = {name: {} for name in caveats}
        for fold in _get_holdout_folds(split_plan):
            roles = self.tables.splits.assign_roles(loader.scan_step(self.tables.labels), split_plan.universe, [fold])
            roles = roles.sort("symbol", "origin")
            if (holdout_origins := roles.filter(pl.col("role") == Role.HOLDOUT)).is_empty():
                continue
            for name in caveats:
                fit = self.predictions.fits[name]
                if split_plan.refits:
                    refit_path = Path("refits", str(fold.number), name)
                    checkpoint_directory = context.store.get_checkpoint_directory(plan.fingerprint) / refit_path
                    model, target_std, notes = _refit_model(
                        loader, fit, roles, block_directory / refit_path, checkpoint_directory
                    )
                    caveat = self.predictions.build_caveat(manifests, fit.model, fold, Role.HOLDOUT, notes)
                    caveats[name][fold.number] = caveat
                else:
                    model, target_std = _load_last_fit(loader, fit)
                target_stds[name][fold.number] = target_std
                fold_tables[name].append(predict_tables(loader, fit.model, model, holdout_origins, fold.number)[0])
        if not all(fold_tables.values()):
            raise DataError("The holdout has no rows after purging. Lengthen it, then `purgeline repin`.")
        forecasts = {}
        for name, tables in fold_tables.items():
            study_model = self.study.models[name]
            kind = get_forecast_kind(study_model.task.kind)
            origins, forecasts[name] = kind.from_table(_concat_tables(tables)[kind.table], study_model, ROW_KEYS)
        slices = assign_slices(loader, origins)
        scorers = build_scorers(loader, origins, forecasts, target_stds)
        write_slices(origins, slices, block_directory)
        for name, scorer in scorers.items():
            if losses := scorer.get_stored_losses():
                write_losses(losses, block_directory / f"losses-{name}.safetensors")
        metrics = pl.concat(build_metrics_table(scorers[name], slices, caveats[name]) for name in caveats)
        return BuildResult({self.table: metrics} | _concat_tables(list(chain.from_iterable(fold_tables.values()))))

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        open_models = ", ".join(HoldoutArguments.from_plan(blocks[0]).caveats) if blocks else "no model"
        return HoldoutManifestNotes(open_models=open_models).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        metrics_check = make_contract_check(self.table, lambda batch: build_metrics_contract([Role.HOLDOUT]))
        return [metrics_check, *self.predictions.make_contract_checks([Role.HOLDOUT], "predictions_contract")]


def _load_last_fit(loader: ModelDataLoader, fit: FitStep) -> tuple[Model, Floats]:
    """Return the model of the last fold of `fit`, and its training target's standard deviation."""
    block = loader.blocks[fit][-1]
    target_std = loader.context.scan_table([block], fit.table).collect()["target_std"].to_numpy()
    return fit.load_model(loader.context, block), target_std


def _refit_model(
    loader: ModelDataLoader, fit: FitStep, roles: pl.DataFrame, output_directory: Path, checkpoint_directory: Path
) -> tuple[Model, Floats, FitNotes]:
    """Fit a model on the training rows of `roles`, and return it with its target's standard deviation and notes.

    It is saved to `output_directory` without its losses, because it trains on holdout rows.
    """
    origins = roles.filter(pl.col("role").is_in(TRAINING_ROLES)).select("symbol", "origin", "role")
    fit_examples, stop_examples = loader.load_training_examples(origins, fit.model)
    model = fit.fit_model(loader.context, fit_examples, stop_examples, checkpoint_directory)
    fit.save_model(model, fit_examples, output_directory)
    return model, compute_target_std(fit_examples, stop_examples), build_fit_notes(model, fit_examples)


def _concat_tables(parts: Sequence[dict[str, pl.DataFrame]]) -> dict[str, pl.DataFrame]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: pl.concat([part[name] for part in parts if name in part], how="diagonal") for name in names}


def _get_holdout_folds(split_plan: SplitPlan) -> Sequence[Fold]:
    return split_plan.refits or split_plan.folds[-1:]
