"""Restoring a fit's block from `records/fits`, so that a served version is never trained twice.

Training again after an upgrade, or on other hardware, would give other weights. They would be registered as a new
version, which could replace the one that the operator chose.
"""

import shutil
from pathlib import Path

import polars as pl

from purgeline.assets.engine.step import BuildResult, Context
from purgeline.assets.model_io.data_loader import ModelInputSteps
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.identity_migration import compute_legacy_refit_fingerprint
from purgeline.assets.steps.training.model_identity import compute_signature
from purgeline.assets.steps.training.step_records import StoredFitArguments
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.integrity import find_block_errors, read_block_record
from purgeline.warehouse.store.records import Block, BlockPlan

_TABLE_FILES = ("fits.parquet", "training.parquet", "importances.parquet")


def restore_fit(
    context: Context, tables: ModelInputSteps, model: StudyModel, plan: BlockPlan, directory: Path
) -> BuildResult | None:
    """Copy the registered version with the signature of `model` and the rows of `plan` into `directory`.

    Return None if there is no such version, or if its files are corrupt.
    """
    archive = ServingArchive(context.root, tables.study.name)
    versions = archive.read_promotions().versions.values()
    geometry = read_split_plan(context.get_current_manifest(tables.splits))
    signature = compute_signature(tables, model, geometry, {version.signature for version in versions})
    for version in versions:
        source = archive.get_fit_directory(version.content)
        block = read_block_record(source) if version.signature == signature else None
        if block and _has_same_rows(block, plan, tables, model) and not find_block_errors(source):
            return _copy_block(block, source, directory)
    return None


def _has_same_rows(block: Block, plan: BlockPlan, tables: ModelInputSteps, model: StudyModel) -> bool:
    stored = StoredFitArguments.from_plan(block)
    planned = StoredFitArguments.from_plan(plan)
    if stored.training_digest is not None:
        return stored == planned
    assert planned.training_digest
    return block.fingerprint == compute_legacy_refit_fingerprint(
        tables.study, model, plan.name, planned.training_digest
    )


def _copy_block(block: Block, source: Path, directory: Path) -> BuildResult:
    tables = {}
    for name in block.files:
        if name in _TABLE_FILES:
            tables[name.removesuffix(".parquet")] = pl.read_parquet(source / name, glob=False)
        else:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, directory / name)
    return BuildResult(tables, counts=block.counts, notes=block.notes)
