"""The asset of one model's fits, with one block per fold."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import polars as pl
from pydantic_core import to_jsonable_python

from purgeline.assets.engine.partial_dependencies import get_content_digests_until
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
from purgeline.assets.model_io.data_loader import BlocksByStep, ModelDataLoader, ModelInputSteps
from purgeline.assets.model_io.kinds.forecast_kind import (
    ForecastKind,
)
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.feature_importance import build_importances_table, make_importances_check
from purgeline.assets.steps.training.feature_percentiles import compute_feature_percentiles
from purgeline.assets.steps.training.fit_checks import run_forecast_smoke_test
from purgeline.assets.steps.training.step_records import FitArguments, FitNotes
from purgeline.assets.steps.training.stored_fits import restore_fit
from purgeline.assets.steps.training.training_data_summary import compute_examples_digest
from purgeline.assets.steps.training.weight_revisions import pin_backbone_revisions
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.ml.models.composite import CompositeModel
from purgeline.ml.models.contract import Examples, Model
from purgeline.ml.training.epoch_log import SAVED_EPOCH_LOG_PATH, read_training_metrics
from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.contracts.study import FITS_CONTRACT
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.fit_metadata import FitMetadata, ModelMetadata
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.manifest import MIN_ROWS_BY_ROLE
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold
from purgeline.warehouse.store.file_names import PERCENTILES_FILE
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest


class FitStep(Step):
    """Fits a model on each fold. A fingerprint covers only the training rows, so later bars cause no retraining."""

    table = "fits"
    time_column_name = None
    kinds = ("python",)
    uses_all_cores = True

    def __init__(
        self, model: StudyModel, kind: ForecastKind, tables: ModelInputSteps, parent_fits: Sequence[FitStep] = ()
    ) -> None:
        """`parent_fits` are the steps that fit the parents of `model`.

        Its forecast `kind` is passed in rather than looked up, which keeps scoring code out of a fit's code version.
        """
        self.study = tables.study
        self.model = model
        self.forecast_kind = kind
        self.tables = tables
        self.parent_fits = parent_fits
        self.is_optional = not any(model in self.study.models[name].family for name in self.study.baselines)
        self.configuration: dict[str, object] = {
            "type": model.type_name,
            "params": model.params,
            "task": model.task,
            "features": model.feature_names,
            "fit_stride": model.fit_stride,
        }
        if model.needs.tokens:
            self.configuration["memory_budget"] = self.study.settings.memory_budget
        if parent_fits:
            self.configuration["parents"] = {parent.model.name: parent.configuration for parent in parent_fits}
        super().__init__(
            f"{self.study.name}/models/{model.name.replace('-', '_')}",
            model.description,
            [*tables.get_input_steps(model), tables.labels, tables.splits, *parent_fits],
            {"name": model.name, **self.configuration},
            [member.type for member in model.family],
        )

    @property
    def uses_device(self) -> bool:
        return any(member.type.on_device for member in self.model.family)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        manifests = {parent: context.get_current_manifest(parent) for parent in self.parents}
        split_plan = read_split_plan(manifests[self.tables.splits])
        revisions = pin_backbone_revisions(context, self.study, self.model)
        for index, fold in enumerate(split_plan.folds):
            loader = self.make_data_loader(context, manifests, split_plan.universe, fold)
            training_digest = self._compute_training_digest(loader, fold)
            parent_blocks: BlocksByStep = {parent: [manifests[parent].blocks[index]] for parent in self.parent_fits}
            arguments = FitArguments(fold=fold.number, training_digest=training_digest, revisions=revisions)
            yield self.make_plan(
                f"fold {fold.number}",
                [training_digest, get_content_digests(*parent_blocks.values()), revisions],
                {**loader.blocks, **parent_blocks},
                arguments=arguments.to_dict(),
            )

    def make_data_loader(
        self, context: Context, manifests: Mapping[Step, Manifest], symbols: tuple[str, ...], fold: Fold
    ) -> ModelDataLoader:
        """Return a loader of the blocks that hold the training rows of `symbols` in `fold`."""
        span = self.study.calendar.get_origin_bar_span(*fold.get_span(*TRAINING_ROLES))
        return ModelDataLoader(
            self.tables, context, self.tables.select_training_blocks(manifests, self.model, symbols, *span)
        )

    def _compute_training_digest(self, loader: ModelDataLoader, fold: Fold) -> str:
        def load_and_digest() -> str:
            return self.digest_examples(
                *loader.load_training_examples(loader.load_origins(fold.number, TRAINING_ROLES), self.model)
            )

        input_digests = get_content_digests_until(loader.context, loader.blocks, fold.get_span(*TRAINING_ROLES)[1])
        return loader.context.store.get_or_compute_digest(
            compute_digest(self.definition, fold.number, loader.universe, input_digests), load_and_digest
        )

    def digest_examples(self, fit: Examples, stop: Examples) -> str:
        """Return the digest of the training rows `fit` and `stop`."""
        return compute_digest(compute_examples_digest(fit), compute_examples_digest(stop))

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        if restored := restore_fit(context, self.tables, self.model, plan, block_directory):
            return restored
        fold = FitArguments.from_plan(plan).fold
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        fit, stop = loader.load_training_examples(loader.load_origins(fold, TRAINING_ROLES), self.model)
        target_std = compute_target_std(fit, stop)
        subsampling_factor = self._get_subsampling_factor(fit, stop)
        parent_directories = {
            parent.model.name: context.store.get_block_directory(loader.blocks[parent][0].fingerprint)
            for parent in self.parent_fits
        }
        model = self.fit_model(
            context, fit, stop, context.store.get_checkpoint_directory(plan.fingerprint), parent_directories
        )
        fit = fit[::subsampling_factor]
        self.save_model(model, fit, block_directory, with_losses=True)
        columns = {
            "horizon": self.model.task.horizons,
            "fit_rows": _count_known_targets(fit),
            "stop_rows": _count_known_targets(stop),
        }
        fits = pl.DataFrame(columns | {"target_std": target_std}, schema_overrides={"horizon": pl.Int32})
        tables = {self.table: fits.with_columns(fit_stride=self.model.fit_stride * subsampling_factor)}
        if model.training_log:
            tables["training"] = pl.DataFrame(model.training_log, infer_schema_length=None)
        if model.importances:
            tables["importances"] = build_importances_table(model.importances, fit.inputs, self.model.features)
        keys = pl.lit(self.model.name).alias("model"), pl.lit(fold, pl.Int32).alias("fold")
        tables = {name: table.select(*keys, pl.all()) for name, table in tables.items()}
        counts = {"fit rows": len(fit), "stop rows": len(stop)}
        if subsampling_factor > 1:
            counts["folds thinned by memory_budget"] = 1
        return BuildResult(tables, notes=build_fit_notes(model, fit).to_dict(), counts=counts)

    def _get_subsampling_factor(self, fit: Examples, stop: Examples) -> int:
        """Return the multiple of the training stride at which the tokens of `fit` and `stop` fit `memory_budget`."""
        budget = self.study.settings.memory_budget
        tokens = fit.inputs.tokens
        if not budget or tokens is None:
            return 1
        max_fit_rows = budget // tokens[:1].load_tokens().nbytes - len(stop)
        if max_fit_rows < MIN_ROWS_BY_ROLE[Role.FIT]:
            raise DataError(
                f"memory_budget: {budget.human_readable()} is too small for the {len(stop)} stop rows and at least "
                f"{MIN_ROWS_BY_ROLE[Role.FIT]} fit rows. Increase it."
            )
        return -(-len(fit) // int(max_fit_rows))

    def fit_model(
        self,
        context: Context,
        fit: Examples,
        stop: Examples,
        checkpoint_directory: Path | None = None,
        parent_directories: Mapping[str, Path] | None = None,
    ) -> Model:
        """Return the fitted model. Parents in `parent_directories` are loaded from there, and the others are fitted."""
        model = self._create_model(context, parent_directories, pin_backbone_revisions(context, self.study, self.model))
        model.checkpoint_directory = checkpoint_directory
        model.fit(self._subsample_examples(fit, stop), stop)
        return model

    def _subsample_examples(self, fit: Examples, stop: Examples) -> Examples:
        fits_by_name = {parent.model.name: parent for parent in self.parent_fits}
        parents = {
            name: parent._subsample_examples(fit.parents[name], stop.parents[name])
            for name, parent in fits_by_name.items()
        }
        return replace(fit[:: self._get_subsampling_factor(fit, stop)], parents=parents)

    def save_model(self, model: Model, fit: Examples, output_directory: Path, with_losses: bool = False) -> None:
        """Write `model` and its metadata to `output_directory`, which stays readable after the study's settings change.

        `with_losses` retains the epoch logs. A refit must omit them, because it trains on holdout rows.
        """
        output_directory.mkdir(parents=True, exist_ok=True)
        model.save(output_directory)
        if not with_losses:
            for log_path in list(output_directory.rglob(str(SAVED_EPOCH_LOG_PATH))):
                shutil.rmtree(log_path.parent)
        compute_feature_percentiles(fit.inputs).write_ipc(output_directory / PERCENTILES_FILE)
        family = {member.name: _describe_model(member) for member in self.model.family}
        metadata = FitMetadata(**to_jsonable_python(self.settings), family=family, universe=fit.inputs.symbols)
        metadata.write(output_directory)

    def load_model(self, context: Context, fit: Block) -> Model:
        return self.load_model_from(context, context.store.get_block_directory(fit.fingerprint))

    def load_model_from(self, context: Context, fit_directory: Path) -> Model:
        model = self._create_model(context, None, {})
        model.load(fit_directory)
        return model

    def _create_model(
        self, context: Context, parent_directories: Mapping[str, Path] | None, revisions: Mapping[str, str]
    ) -> Model:
        model = self.model.type(self.model.params, replace(self.model.task, device=context.device))
        model.hub = context.hub
        model.revisions = revisions
        parents = {parent.model.name: parent._create_model(context, None, revisions) for parent in self.parent_fits}
        return CompositeModel(model, parents, parent_directories or {}) if parents else model

    def get_checks(self) -> list[AssetCheck]:
        checks = [make_contract_check(self.table, lambda batch: FITS_CONTRACT)]
        if self.is_optional:
            description = "The saved fit loads, and forecasts a few rows."
            checks.append(AssetCheck("forecasts", description, self._check_forecasts))
        return [*checks, make_importances_check()]

    def _check_forecasts(self, version: UnpublishedVersion) -> CheckResult:
        context = version.context
        block = version.manifest.blocks[-1]
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(block, self))
        return run_forecast_smoke_test(
            loader, self.model, self.forecast_kind, self.load_model(context, block), FitArguments.from_plan(block).fold
        )

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        curves = {}
        for path in context.store.get_table_paths(manifest.blocks, "training"):
            log = pl.read_parquet(path, glob=False)
            for name in log.drop("model", "fold", "step").columns:
                curves[f"fold{log[0, 'fold']}/{name}"] = log.select("step", name).drop_nulls().rows()
        for block in manifest.blocks:
            for name, curve in read_training_metrics(context.store.get_block_directory(block.fingerprint)).items():
                curves[f"fold{FitArguments.from_plan(block).fold}/{name}"] = curve
        return StepSummary(curves=curves, artifacts=context.store.get_block_paths(manifest.blocks[-1]))


def build_fit_notes(model: Model, fit: Examples) -> FitNotes:
    """Return the facts about `model`, trained on `fit`, from which the caveats of its forecasts follow."""
    is_all_null = np.isnan(np.fmax.reduce(fit.inputs.features))
    return FitNotes(
        all_null_features=list(compress(fit.inputs.names, is_all_null)), pretrained_until=model.pretrained_until
    )


def compute_target_std(fit: Examples, stop: Examples) -> Floats:
    """Return the standard deviation of the target over `fit` and `stop`, with shape (horizons,)."""
    target_std: Floats = np.nanstd(np.concatenate([fit.target, stop.target]), axis=0)
    return target_std


def _describe_model(model: StudyModel) -> ModelMetadata:
    return ModelMetadata(
        description=model.description,
        type=model.type_name,
        params=to_jsonable_python(model.params),
        task=to_jsonable_python(model.task),
        features=model.feature_names,
        needs=to_jsonable_python(model.needs),
    )


def _count_known_targets(examples: Examples) -> list[int]:
    return [int(count) for count in (~np.isnan(examples.target)).sum(axis=0)]
