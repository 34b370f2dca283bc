"""The losses asset: the per-row losses of forecast kinds for which they are too expensive to recompute."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, make_contract_check
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.kinds.forecast_kind import (
    RowLosses,
    StoredLossKind,
)
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.evaluation.scoring import ROW_KEYS
from purgeline.assets.steps.evaluation.step_records import ScoringArguments
from purgeline.assets.steps.training.predictions import PredictionsStep, get_block_roles
from purgeline.assets.steps.training.step_records import ModelArguments
from purgeline.warehouse.contracts.paths import LOSSES_CONTRACT
from purgeline.warehouse.store.records import Block, BlockPlan

_LOSSES_FILE = "losses.safetensors"


def write_losses(losses: RowLosses, path: Path) -> None:
    from safetensors.numpy import save_file

    save_file({name: np.ascontiguousarray(values) for name, values in losses.items()}, path)


class LossesStep(Step):
    """Builds one block per role and block of predictions. Its table holds the CRPS, and a file the other losses."""

    table = "losses"
    uses_all_cores = True

    def __init__(self, predictions: PredictionsStep) -> None:
        self.predictions = predictions
        self.tables = predictions.tables
        self.study = predictions.study
        super().__init__(
            f"{self.study.name}/losses",
            "Each path forecast's losses, from its closed forms and from paths that are not kept.",
            [predictions, self.tables.labels, self.tables.features, self.tables.splits],
            {"horizons": self.study.horizons, "seed": self.study.settings.seed},
        )

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        manifests = {step: context.get_current_manifest(step) for step in (self.tables.labels, self.tables.features)}
        for block in context.get_current_manifest(self.predictions).blocks:
            model = self.study.models[ModelArguments.from_plan(block).model]
            if not isinstance(get_forecast_kind(model.task.kind), StoredLossKind):
                continue
            span = (block.start, block.end)
            inputs: dict[Step, Sequence[Block]] = {self.predictions: [block]}
            inputs |= {
                step: manifest.find_overlapping_blocks(block.symbols, *span) for step, manifest in manifests.items()
            }
            for role in get_block_roles(block):
                yield self.make_plan(
                    f"{block.name}/{role}",
                    [model.task.target, self.predictions.get_role_digests(context, inputs, role)],
                    inputs,
                    symbols=block.symbols,
                    span=span,
                    arguments=ScoringArguments(model=model.name, role=role).to_dict(),
                )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        loader = ModelDataLoader(self.tables, context, context.get_inputs_by_parent(plan, self))
        arguments = ScoringArguments.from_plan(plan)
        model = self.study.models[arguments.model]
        kind = get_forecast_kind(model.task.kind)
        assert isinstance(kind, StoredLossKind)
        rows = context.scan_table(loader.blocks[self.predictions], kind.table).filter(role=arguments.role)
        origins, forecast = kind.from_table(rows.collect(), model, ROW_KEYS)
        losses = kind.compute_losses(loader, model, origins, forecast)
        write_losses(losses, block_directory / _LOSSES_FILE)
        keys = origins.select(pl.lit(model.name).alias("model"), "fold", pl.exclude("fold"))
        return BuildResult({self.table: keys.hstack(kind.get_loss_columns(losses))})

    def read_losses(self, context: Context, blocks: Sequence[Block]) -> tuple[pl.DataFrame, RowLosses]:
        """Return the sorted origins of one model's `blocks`, and the losses at each."""
        from safetensors.numpy import load_file

        origins = context.scan_table(blocks, self.table).select(ROW_KEYS).collect()
        order = origins.select(pl.arg_sort_by(ROW_KEYS)).to_series().to_numpy()
        parts = [load_file(context.store.get_block_directory(block.fingerprint) / _LOSSES_FILE) for block in blocks]
        common_names = [name for name in sorted(parts[0]) if all(name in part for part in parts)]
        return origins[order], {name: np.concatenate([part[name] for part in parts])[order] for name in common_names}

    def get_checks(self) -> list[AssetCheck]:
        return [make_contract_check(self.table, lambda rows: LOSSES_CONTRACT)]
