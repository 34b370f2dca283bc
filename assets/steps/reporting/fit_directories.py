"""Writes a self-contained directory for each fit, with its weights, predictions, split and scores."""

import shutil
from contextlib import suppress
from pathlib import Path

import polars as pl
from pydantic import Field, ValidationError

from purgeline.assets.engine.step import Context
from purgeline.assets.steps.evaluation.controls import ControlsStep
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.training.predictions import filter_blocks_by_model
from purgeline.assets.steps.training.step_records import FitArguments, ModelFoldArguments
from purgeline.warehouse.splits.manifest import build_periods_table
from purgeline.warehouse.store.atomic import create_directory_atomically, remove_directory_atomically
from purgeline.warehouse.store.integrity import CORRUPT_MARKER_FILENAME, compute_directory_digests
from purgeline.warehouse.store.records import FrozenRecord

_RECORD_FILE = "copied.json"


class FitCopyRecord(FrozenRecord):
    """The version that a study's fit directories were copied from, and the digest of each file."""

    version: str = ""
    files: dict[str, str] = Field(default_factory=dict)


def read_fit_copy_record(root: Path) -> FitCopyRecord:
    """Return the copy record in `root`, or an empty record if it is missing or invalid."""
    try:
        return FitCopyRecord.model_validate_json((root / _RECORD_FILE).read_bytes())
    except OSError, ValidationError:
        return FitCopyRecord()


def write_fit_directories(context: Context, metrics: MetricsStep, controls: ControlsStep | None, version: str) -> None:
    """Replace `.purgeline/fits/<study>/<model>/fold-<n>/`, unless the directories are already at `version`."""
    store = context.store
    root = store.root / "fits" / metrics.study.name
    if (root / CORRUPT_MARKER_FILENAME).exists():
        remove_directory_atomically(root, store.scratch_directory)
    if read_fit_copy_record(root).version == version:
        return
    splits = context.get_current_manifest(metrics.tables.splits)
    predictions = context.get_current_manifest(metrics.predictions).blocks
    tables = {"split": build_periods_table(read_split_plan(splits), splits.counts)}
    for step in filter(None, (metrics, controls)):
        if blocks := context.get_current_manifest(step).blocks:
            tables[step.table] = context.scan_table(blocks, step.table).collect()
    with create_directory_atomically(root, store.scratch_directory) as staging_directory:

        def copy_file(source: str | Path, destination: str | Path) -> None:
            _copy_or_reuse(Path(source), Path(destination), root / Path(destination).relative_to(staging_directory))

        for name, fit in metrics.predictions.fits.items():
            for block in context.get_current_manifest(fit).blocks:
                fold = FitArguments.from_plan(block).fold
                fold_directory = staging_directory / name / f"fold-{fold}"
                (fold_directory / "predictions").mkdir(parents=True)
                shutil.copytree(
                    store.get_block_directory(block.fingerprint),
                    fold_directory,
                    copy_function=copy_file,
                    dirs_exist_ok=True,
                )
                fold_blocks = [
                    prediction_block
                    for prediction_block in filter_blocks_by_model(predictions, name)
                    if ModelFoldArguments.from_plan(prediction_block).fold == fold
                ]
                for number, path in enumerate(store.get_table_paths(fold_blocks, "predictions")):
                    copy_file(path, fold_directory / "predictions" / f"part-{number}.parquet")
                for table, rows in tables.items():
                    rows = rows.filter(pl.col("model") == name) if "model" in rows.columns else rows
                    # If the study has a single fold, that fold also gets the scores pooled over all folds.
                    is_pooled = (
                        pl.col("fold").is_null() & (len(read_split_plan(splits).folds) == 1) & (table == "metrics")
                    )
                    if (rows := rows.filter((pl.col("fold") == fold) | is_pooled)).height:
                        rows.write_parquet(fold_directory / f"{table}.parquet")
        (staging_directory / _RECORD_FILE).write_text(
            FitCopyRecord(version=version, files=compute_directory_digests(staging_directory)).model_dump_json(),
            encoding="utf-8",
        )
        remove_directory_atomically(root, store.scratch_directory)


def _copy_or_reuse(source: Path, destination: Path, previous_copy: Path) -> None:
    """Copy `source` to `destination`, or hard-link `previous_copy` if its size and mtime still match.

    `source` is never linked, because an edit to the copy would then corrupt the store.
    """
    with suppress(OSError):
        if len({(stat.st_size, stat.st_mtime_ns) for stat in (source.stat(), previous_copy.stat())}) == 1:
            destination.hardlink_to(previous_copy)
            return
    shutil.copy2(source, destination)
