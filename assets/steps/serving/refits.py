"""The refits asset: the served model retrained on a schedule, with one block per forward fold."""

import logging
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, StepSummary
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.dataset.price_jumps import require_explained_jumps
from purgeline.assets.steps.serving.serving_model import ServingModel
from purgeline.assets.steps.serving.step_records import RefitArguments
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.stored_fits import restore_fit
from purgeline.ml.models.contract import Examples
from purgeline.warehouse.errors import InsufficientHistoryError
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.forward import build_forward_folds
from purgeline.warehouse.splits.manifest import MIN_ROWS_BY_ROLE
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold
from purgeline.warehouse.store.code_version import compute_code_version
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import BlockPlan, Manifest
from purgeline.warehouse.timestamps import NEVER, format_timestamp, to_datetime, to_microseconds

_logger = logging.getLogger("purgeline")
# Cached in place of the training digest of a fold that has too few rows.
_TOO_FEW_ROWS = "too few rows"


class RefitsStep(Step):
    """Refits train on holdout rows, so a block stores their weights but no losses."""

    table = "refits"
    time_column_name = None
    kinds = ("python",)
    uses_all_cores = True

    def __init__(self, served: ServingModel, refit_interval: timedelta) -> None:
        self.served = served
        self.study = served.study
        self.tables = served.tables
        self.refit_interval = to_microseconds(refit_interval)
        super().__init__(
            f"{self.study.name}/refits",
            "The served model, retrained on all matured labels at each date of the refit schedule.",
            served.parents,
            {"every": self.refit_interval, "serve": self.study.settings.serve},
        )

    @property
    def uses_device(self) -> bool:
        return self.served.uses_device

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        split_plan = self.served.get_split_plan(context)
        fit = self.served.get_fit_step(context)
        calendar = self.study.calendar
        manifests = {step: context.get_current_manifest(step) for step in self.parents if step.time_column_name}
        bars = context.get_current_manifest(self.tables.labels.bars).find_overlapping_blocks(
            split_plan.universe, -NEVER, NEVER
        )
        last_slot = calendar.get_slots(np.array([max(block.last or 0 for block in bars)]))
        data_end = int(calendar.get_close_times(last_slot + 1)[0])
        skipped_folds = []
        for fold in build_forward_folds(split_plan, self.refit_interval, self.served.min_evaluation_duration, data_end):
            span = calendar.get_origin_bar_span(*fold.get_span(*TRAINING_ROLES))
            require_explained_jumps(context.get_current_manifest(self.tables.labels.bars), split_plan.universe, span[1])
            blocks = self.tables.select_training_blocks(manifests, fit.model, split_plan.universe, *span)
            del blocks[self.tables.splits]
            training_digest = self._compute_training_digest(ModelDataLoader(self.tables, context, blocks), fit, fold)
            if training_digest == _TOO_FEW_ROWS:
                skipped_folds.append(fold)
                continue
            arguments = RefitArguments(model=fit.model.name, fold=fold, training_digest=training_digest).to_dict()
            definition = compute_digest(compute_code_version(type(self)), fit.definition)
            yield self.make_plan(
                f"fold {fold.number}", training_digest, blocks, arguments=arguments, definition=definition
            )
        if skipped_folds:
            _logger.warning("%s %s", self.key, _describe_skipped_folds(skipped_folds))

    def compute_provenance_digest(self, context: Context, steps: Sequence[Step], end: int) -> str:
        """Return a digest that determines the rows of `steps` before `end`, and that later months leave unchanged."""
        upstream = sort_topologically(steps)
        universe = self.served.get_split_plan(context).universe
        month_digests = [
            digest
            for step in upstream
            if step.time_column_name == "ts"
            for block in context.get_current_manifest(step).find_overlapping_blocks(universe, -NEVER, end + 1)
            for digest in block.get_month_digests(0, end + 1)
        ]
        pinned = [context.get_current_manifest(step).notes for step in steps]
        return compute_digest(universe, [step.definition for step in upstream], pinned, month_digests)

    def _compute_training_digest(self, loader: ModelDataLoader, fit: FitStep, fold: Fold) -> str:
        """Return the digest of the training rows of `fold`, or `_TOO_FEW_ROWS`."""

        def load_and_digest() -> str:
            try:
                return fit.digest_examples(*self._load_training_examples(loader, fit, fold))
            except InsufficientHistoryError:
                return _TOO_FEW_ROWS

        if not loader.blocks[self.tables.labels]:
            return _TOO_FEW_ROWS
        provenance_digest = self.compute_provenance_digest(
            loader.context, list(loader.blocks), fold.get_span(*TRAINING_ROLES)[1]
        )
        return loader.context.store.get_or_compute_digest(
            compute_digest(self.definition, fit.definition, fold, provenance_digest), load_and_digest
        )

    def _load_training_examples(self, loader: ModelDataLoader, fit: FitStep, fold: Fold) -> tuple[Examples, Examples]:
        roles = self.tables.splits.assign_roles(loader.scan_step(self.tables.labels), loader.universe, [fold])
        for role in TRAINING_ROLES:
            if (row_count := roles.filter("known", role=role).height) < MIN_ROWS_BY_ROLE[role]:
                raise InsufficientHistoryError(f"`{role}` of fold {fold.number} has {row_count} labelled rows.")
        origins = roles.filter(pl.col("role").is_in(TRAINING_ROLES)).select("symbol", "origin", "role")
        return loader.load_training_examples(origins.sort("symbol", "origin"), fit.model)

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        arguments = RefitArguments.from_plan(plan)
        fit = self.served.metrics.predictions.fits[arguments.model]
        fold = arguments.fold
        if restored := restore_fit(context, self.tables, fit.model, plan, block_directory):
            return restored
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        fit_examples, stop_examples = self._load_training_examples(loader, fit, fold)
        checkpoint_directory = context.store.get_checkpoint_directory(plan.fingerprint)
        model = fit.fit_model(context, fit_examples, stop_examples, checkpoint_directory)
        fit.save_model(model, fit_examples, block_directory)
        return BuildResult(counts={"fit rows": len(fit_examples), "stop rows": len(stop_examples)})

    def get_checks(self) -> list[AssetCheck]:
        return []

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        folds = [RefitArguments.from_plan(block).fold for block in manifest.blocks[-20:]]
        schedule = [
            (fold.number, to_datetime(fold.get_span(Role.FORWARD)[0]), to_datetime(fold.get_span(*TRAINING_ROLES)[1]))
            for fold in folds
        ]
        return StepSummary(tables={"refits": pl.DataFrame(schedule, ["fold", "due", "trained_until"], orient="row")})


def _describe_skipped_folds(folds: Sequence[Fold]) -> str:
    names = [f"fold {fold.number} (due {format_timestamp(fold.get_span(Role.FORWARD)[0])})" for fold in folds]
    earlier = f"{len(names) - 3} earlier folds, " if len(names) > 3 else ""
    return (
        f"skips {earlier}{', '.join(names[-3:])}: a gap in the bars leaves fewer than {MIN_ROWS_BY_ROLE[Role.FIT]} "
        f"`fit` or {MIN_ROWS_BY_ROLE[Role.STOP]} `stop` rows. The previous fit serves until the next refit."
    )
