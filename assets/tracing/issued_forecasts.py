"""Lookup of issued forecasts. Everything except the outcome is read from `records/`."""

from functools import cached_property
from pathlib import Path

import polars as pl

from purgeline.assets.tracing.missing_rows import describe_nearest_origins
from purgeline.assets.tracing.row_finder import RowFinder
from purgeline.assets.tracing.study_reader import StudyReader, build_origin_predicate
from purgeline.assets.tracing.traced_row import TracedRow, get_feature_values
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.archived_lineage import FEATURES_FILE, read_archived_input_lineage
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.lineage.store_reader import read_parquet_rows
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.file_names import FORECASTS_TABLE
from purgeline.warehouse.timestamps import format_timestamp, to_datetime


def list_studies_with_forecasts(root: Path) -> set[str]:
    """Return the names of the studies in workspace `root` that have issued forecasts."""
    directories = ServingArchive(root, "").study_directory.glob("*")
    return {
        directory.name for directory in directories if ServingArchive(root, directory.name).list_batch_directories()
    }


class IssuedForecastReader:
    """Reads the archived forecast batches of one study."""

    def __init__(self, root: Path, study: StudyReader) -> None:
        self.study = study
        self.archive = ServingArchive(root, study.name)

    @cached_property
    def symbols(self) -> list[str]:
        return sorted(
            {symbol for version in self.archive.read_promotions().versions.values() for symbol in version.universe}
        )

    def read_forecast_keys(self, *predicates: pl.Expr) -> pl.DataFrame:
        """Return the key columns of the forecasts that match `predicates`, in order of issue.

        The `issue` column holds the path of the forecast file in the batch's directory.
        """
        paths = [str(self.archive.get_forecasts_path(directory)) for directory in self.archive.list_batch_directories()]
        keys = "model", "fold", "role", "symbol", "origin", "horizon", "version", "issued_at"
        scan = pl.scan_parquet(
            paths, glob=False, include_file_paths="issue", extra_columns="ignore", missing_columns="insert"
        )
        return scan.filter(*predicates).select(*keys, "issue").collect() if paths else pl.DataFrame()

    def get_latest_origin(self, symbol: str, as_of: int | None) -> int:
        """Return the latest origin of `symbol` forecast by time `as_of`. Raise `DataError` if there is none."""
        if (rows := self.read_forecast_keys(pl.col("symbol") == symbol, _build_as_of_predicate(as_of))).is_empty():
            suffix = "" if as_of is None else " by then"
            raise DataError(f"{self.study.name} had issued no forecast for {symbol}{suffix}.")
        return int(to_epoch_microseconds(rows["origin"]).max())

    def find_forecast(self, finder: RowFinder, model: str | None, as_of: int | None) -> TracedRow:
        """Return the last forecast for the row of `finder` that had been issued by `as_of`."""
        symbol_rows = self.read_forecast_keys(pl.col("symbol") == finder.symbol)
        batches = symbol_rows.filter(
            pl.col("origin") == to_datetime(finder.origin),
            *(pl.col(name) == value for name, value in (("model", model), ("fold", finder.fold)) if value is not None),
        ).unique("issue", maintain_order=True)
        if (eligible_batches := batches.filter(_build_as_of_predicate(as_of))).is_empty():
            raise DataError(self._explain_missing_forecast(finder, model, symbol_rows, batches))
        other_times = [
            f"{issued_at:%Y-%m-%d %H:%M:%S}"
            for issued_at in batches["issued_at"]
            if issued_at != eligible_batches[-1, "issued_at"]
        ]
        notes = [f"This origin was also forecast at {', '.join(other_times)}. --as-of chooses."] if other_times else []
        return self._create_traced_row(finder, Path(eligible_batches[-1, "issue"]).parent, notes)

    def _create_traced_row(self, finder: RowFinder, directory: Path, notes: list[str]) -> TracedRow:
        study = self.study
        batch = self.archive.read_verified_batch(directory)
        predicate = build_origin_predicate(finder.symbol, finder.origin)
        version = self.archive.read_promotions().require_version(batch.version)
        stored_fit = StoredFit(self.archive.get_fit_directory(version.content), version.content, {})
        runs = (
            study.links.create_asset_run(study.get_asset_key(FORECASTS_TABLE), batch.dagster_run_id, None),
            study.links.create_asset_run(
                study.get_fit_key(version.model), version.dagster_run_id, version.mlflow_run_id
            ),
        )
        traced_row = TracedRow(
            study.name,
            "forecasts",
            finder.symbol,
            finder.origin,
            read_archived_input_lineage(directory, self.archive.get_segment_path),
            runs,
            get_feature_values(pl.read_ipc((directory / FEATURES_FILE).read_bytes()).filter(predicate), stored_fit),
            stored_fit=stored_fit,
            fold=version.fold,
            issued_at=batch.at,
            notes=(
                f"Version {version.number} issued it. The inputs are as they were then, and any outcome is today's.",
                *notes,
            ),
        )
        rows, steps = (
            read_parquet_rows(directory.glob(f"{name}.parquet"), predicate)
            for name in (FORECASTS_TABLE, "issued_steps")
        )
        return finder.attach_forecast(
            traced_row, rows, steps, study.store_reader.get_blocks(study.get_asset_key("labels"))
        )

    def _explain_missing_forecast(
        self, finder: RowFinder, model: str | None, symbol_rows: pl.DataFrame, batches: pl.DataFrame
    ) -> str:
        source = f" from {model}" if model else ""
        message = (
            f"{self.study.name} had issued no forecast{source} for {finder.symbol} at {format_timestamp(finder.origin)}"
        )
        if batches.height:
            return f"{message} by then. Its first came at {batches[0, 'issued_at']:%Y-%m-%d %H:%M:%S}."
        return (
            f"{message}. {describe_nearest_origins(to_epoch_microseconds(symbol_rows['origin']), finder.origin)}"
        ).strip()


def _build_as_of_predicate(as_of: int | None) -> pl.Expr:
    """Return a predicate for the forecasts issued by `as_of`.

    Issue times are displayed in whole seconds, so a whole-second `as_of` is compared with truncated times.
    """
    if as_of is None:
        return pl.lit(True)
    cutoff = to_datetime(as_of)
    issued_at = pl.col("issued_at") if cutoff.microsecond else pl.col("issued_at").dt.truncate("1s")
    return issued_at <= cutoff
