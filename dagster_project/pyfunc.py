"""The MLflow pyfunc of a registered version: maps a frame of `symbol` and `origin` to rows of `predictions`."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from pydantic import JsonValue, TypeAdapter

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.model_io.forecast_tables import forecast_to_rows
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.serving.forward_origins import exclude_sealed_origins
from purgeline.assets.steps.training.predictions import predict_tables
from purgeline.ml.models.contract import Inputs, Model, Task
from purgeline.ml.models.registry import MODELS
from purgeline.warehouse.arrays import TIME, to_epoch_microseconds
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, read_sealed_scopes
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.entries import ServedVersion
from purgeline.warehouse.store.atomic import read_file
from purgeline.workspace.config import CONFIG_FILENAME, resolve_workspace_root
from purgeline.workspace.graph import WorkspaceGraph
from purgeline.workspace.record_loss import require_intact_records

_KEY_COLUMNS = ["symbol", "origin"]


class RegisteredPyfuncModel:
    """A registered version of a study's model.

    A built-in model that reads only features, and is not a path model, takes them from the input frame. Any other
    model, or a frame without features, reads its inputs from the workspace in `PURGELINE_WORKSPACE`.
    """

    def __init__(self, fit_directory: Path) -> None:
        self.fit_directory = fit_directory
        self.study = (fit_directory.parent / "study.txt").read_text(encoding="utf-8")
        self.version = ServedVersion.model_validate_json((fit_directory.parent / "version.json").read_bytes())

    def predict(self, model_input: pd.DataFrame) -> pd.DataFrame:
        """Return the forecasts for the `symbol` and `origin` of each row of `model_input`."""
        rows = pl.DataFrame(model_input)
        feature_names = list(self.version.features)
        provided_features = [name for name in feature_names if name in rows.columns]
        if missing := [
            name for name in [*_KEY_COLUMNS, *(feature_names if provided_features else ())] if name not in rows.columns
        ]:
            raise DataError(f"`model_input` lacks {', '.join(missing)}. Pass rows of {self.study}.features.")
        if unknown_symbols := set(rows["symbol"]) - set(self.version.universe):
            raise DataError(f"{self.study} was not fitted for {min(unknown_symbols)}.")
        origin = (
            pl.col("origin").str.to_datetime(time_zone="UTC") if rows["origin"].dtype == pl.String else pl.col("origin")
        )
        rows = rows.with_columns(origin.cast(TIME)).sort(_KEY_COLUMNS)
        keys = rows.select(*_KEY_COLUMNS, role=pl.lit(Role.FORWARD))
        if sealed_count := keys.filter(build_sealed_mask(keys["origin"], self._read_sealed_scopes())).height:
            raise _create_seal_error(sealed_count, rows.height)
        model = self._create_standalone_model()
        table = (
            self._predict_from_frame(model, rows)
            if model and provided_features == feature_names
            else self._predict_from_workspace(rows, provided_features)
        )
        return table.drop("model", "fold", "role", strict=False).to_pandas()

    def _read_sealed_scopes(self) -> list[LedgerScope]:
        """Return the holdouts of the version's own fold, of its workspace at registration, and of the current one."""
        scopes = [
            LedgerScope(symbols=self.version.universe, start=period.start, end=period.end)
            for period in self.version.fold.periods
            if period.role == Role.HOLDOUT and period.end
        ]
        if content := read_file(self.fit_directory.parent / "sealed.json"):
            scopes += TypeAdapter(list[LedgerScope]).validate_json(content)
        for root in {resolve_workspace_root(None), *self.fit_directory.resolve().parents}:
            if (root / CONFIG_FILENAME).is_file():
                require_intact_records(root)
                scopes += read_sealed_scopes(root).values()
        return scopes

    def _create_standalone_model(self) -> Model | None:
        """Return an instance of the model if it can predict without the workspace, else None."""
        settings = TypeAdapter(dict[str, JsonValue]).validate_python(self.version.configuration)
        if not (
            model_class := next(
                (model_class for model_class in MODELS.values() if model_class.type_id == self.version.type), None
            )
        ):
            return None
        model = model_class(
            model_class.params_type.model_validate(settings["params"]),
            TypeAdapter(Task).validate_python(settings["task"]),
        )
        needs = model.needs()
        reads_workspace = needs.tokens or needs.history or needs.sequences or needs.parents
        return model if get_forecast_kind(model.task.kind).is_standalone and not reads_workspace else None

    def _predict_from_frame(self, model: Model, rows: pl.DataFrame) -> pl.DataFrame:
        feature_names = tuple(self.version.features)
        universe = self.version.universe
        values = rows.select(feature_names).to_numpy().astype(np.float32).reshape(rows.height, len(feature_names))
        inputs = Inputs(
            universe,
            np.searchsorted(universe, rows["symbol"].to_list()),
            to_epoch_microseconds(rows["origin"]),
            feature_names,
            values,
        )
        model.load(self.fit_directory)
        return forecast_to_rows(rows.select(_KEY_COLUMNS), model.predict(inputs), model.task, self.version.model)[0]

    def _predict_from_workspace(self, rows: pl.DataFrame, provided_features: list[str]) -> pl.DataFrame:
        graph = WorkspaceGraph(resolve_workspace_root(None))
        version = self.version
        served = graph.get_serving_model(self.study)
        context = graph.context
        fit = served.metrics.predictions.fits.get(version.model)
        if not fit or served.compute_signature(context, fit) != version.signature:
            raise DataError(f"{graph.root} no longer has the settings and code of version {version.number}.")
        origins = exclude_sealed_origins(served, rows, list(read_sealed_scopes(graph.root).values()))
        origin_times = to_epoch_microseconds(rows["origin"])
        span = served.study.calendar.get_origin_bar_span(int(origin_times.min()), int(origin_times.max()) + 1)
        manifests = {step: context.get_current_manifest(step) for step in served.parents if step.time_column_name}
        loader = ModelDataLoader(
            served.tables,
            context,
            served.tables.select_prediction_blocks(manifests, fit.model, version.universe, *span),
        )
        if origins.height < rows.height:
            raise _create_seal_error(rows.height - origins.height, rows.height)
        if provided_features and not np.array_equal(
            loader.load_inputs(origins, fit.model).features, rows.select(provided_features).to_numpy(), equal_nan=True
        ):
            raise DataError(
                f"{version.model} reads its inputs from the workspace, whose features differ from the frame's."
            )
        return predict_tables(
            loader, fit.model, fit.load_model_from(context, self.fit_directory), origins, version.fold.number
        )[0]["predictions"]


def _create_seal_error(sealed_count: int, row_count: int) -> DataError:
    return DataError(
        f"{sealed_count:,} of the {row_count:,} rows of `model_input` lie in a sealed holdout, which only "
        "`purgeline holdout` scores. Pass rows whose role is `validation` or `forward`."
    )


def _load_pyfunc(data_path: str) -> RegisteredPyfuncModel:
    """Load the model in `data_path`. MLflow calls this function by name."""
    return RegisteredPyfuncModel(Path(data_path))
