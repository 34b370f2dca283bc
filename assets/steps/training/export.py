"""Exports a fitted model to a directory that a runtime without Python can load."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic_core import to_json

from purgeline.assets.engine.lifecycle import require_current
from purgeline.assets.engine.step import Context
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.step_records import FitArguments
from purgeline.ml.export.bundle import write_export_bundle
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.warehouse.arrays import Floats
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.role import Role
from purgeline.warehouse.timestamps import format_duration

_FORMAT_VERSION = 1
_PARITY_ROWS = 16


def export_model(context: Context, fit: FitStep, output_directory: Path) -> list[Path]:
    """Write the last fold of `fit` to `output_directory`, which must be new or empty, and return the file paths.

    The parity batch comes from that fold's `stop` rows, so an export reveals nothing about the holdout.
    """
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise DataError(f"{output_directory} is not empty. Specify a new or empty directory.")
    if fit.model.needs.sequences or fit.model.parents or not fit.forecast_kind.is_standalone:
        raise DataError(
            f"{fit.model.name} cannot be exported: export does not support path models, or models that read "
            "sequences or other models. Its weights are in `.purgeline/fits/`, and `purgeline forecast` runs it."
        )
    require_current(context, [fit])
    study = fit.study
    model = fit.model
    block = context.get_current_manifest(fit).blocks[-1]
    fold = FitArguments.from_plan(block).fold
    fitted_model = fit.load_model(context, block)
    loader = ModelDataLoader(fit.tables, context, context.get_inputs_by_parent(block, fit))
    stop_origins = loader.load_origins(fold, [Role.STOP])
    origins = stop_origins.gather_every(max(1, stop_origins.height // _PARITY_ROWS)).tail(_PARITY_ROWS)
    inputs = loader.load_inputs(origins, replace(model, needs=replace(model.needs, history=0)))
    embeddings_step = fit.tables.embeddings if model.needs.tokens else None
    with tempfile.TemporaryDirectory() as scratch_directory:
        bundle = write_export_bundle(fitted_model, inputs, Path(scratch_directory))
        metadata = {
            "format": _FORMAT_VERSION,
            "study": study.name,
            "model": model.name,
            "version": block.content,
            "fold": fold,
            "usage": bundle.usage,
            "interval": format_duration(study.calendar.interval),
            "calendar": study.dataset.calendar_name,
            "target": {"name": model.task.target} | study.labels[model.task.target].get_metadata(study.horizons),
            "symbols": inputs.symbols,
            "horizons": model.task.horizons,
            "levels": model.task.levels,
            "params": model.params,
            "features": [
                {
                    "name": feature.name,
                    "definition": feature.definition,
                    "unit": feature.unit,
                    "lookback": feature.lookback,
                }
                for feature in model.features
            ],
            "feature_columns": fitted_model.select_feature_columns(inputs.names)
            if isinstance(fitted_model, QuantileHeadModel)
            else inputs.names,
            "backbone": embeddings_step
            and {**embeddings_step.settings, **context.get_current_manifest(embeddings_step).notes},
            "inputs": {name: ["rows", *values.shape[1:]] for name, values in bundle.inputs.items()},
            "outputs": {name: ["rows", *values.shape[1:]] for name, values in bundle.outputs.items()},
            "state": _to_lists(bundle.state),
        }
        parity = {
            "rows": origins.select("symbol", "origin").to_dicts(),
            "inputs": _to_lists(bundle.inputs),
            "outputs": _to_lists(bundle.outputs),
            "features": bundle.features.tolist(),
            "forecast": _to_lists(bundle.forecast),
        }
        Path(scratch_directory, "model.json").write_bytes(to_json(metadata, indent=2, inf_nan_mode="null"))
        Path(scratch_directory, "parity.json").write_bytes(to_json(parity, inf_nan_mode="null"))
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            for path in Path(scratch_directory).iterdir():
                shutil.move(path, output_directory)
        except OSError as error:
            raise DataError(f"{output_directory} cannot be written: {error.strerror}.") from error
    return sorted(output_directory.iterdir())


def _to_lists(arrays: Mapping[str, Floats]) -> dict[str, object]:
    return {name: values.tolist() for name, values in arrays.items()}
