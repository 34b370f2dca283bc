"""The slices by which metrics are reported. They are assigned after forecasting, and are never model inputs."""

from pathlib import Path

import polars as pl

from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.evaluation.subgroups import TERCILE_NAMES, assign_subgroups
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, align_to_origins
from purgeline.assets.study.trading_days import get_trading_days
from purgeline.warehouse.store.file_names import SLICES_FILE


def assign_slices(loader: ModelDataLoader, origins: pl.DataFrame) -> pl.DataFrame:
    """Return the month, symbol, `instruments:` attributes, regime terciles and subgroups of each of `origins`."""
    study = loader.tables.study
    tables = loader.tables
    days = get_trading_days(study, origins["origin"])
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype("datetime64[D]")
    slices = origins.select("symbol", month=pl.Series(months).dt.to_string("%Y-%m"))
    if held_out := study.settings.split.held_out:
        slices = slices.with_columns(held_out=pl.col("symbol").is_in(held_out).cast(pl.String))
    if tables.instruments:
        slices = slices.join(
            loader.scan_step(tables.instruments).collect(), on="symbol", how="left", maintain_order="left"
        )
    if regimes := study.regimes:
        values = align_to_origins(
            origins, loader.scan_step(tables.features).select(*ORIGIN_KEYS, *regimes)
        ).with_columns(role=origins["role"])
        for name in regimes:
            # Terciles are computed within each role, so that forward rows never change a validation score.
            tercile = (3 * (pl.col(name).rank("min") - 1) // pl.col(name).count()).over("role")
            slices = slices.with_columns(
                values.select(tercile.replace_strict(dict(enumerate(TERCILE_NAMES)), default=None).alias(name))
            )
    return slices.with_columns(assign_subgroups(loader, origins))


def write_slices(origins: pl.DataFrame, slices: pl.DataFrame, block_directory: Path) -> None:
    """Write `origins` and their `slices` to `block_directory`, so that a trace can list the rows of a slice.

    The format is Arrow IPC, because a Parquet file in a block would be exposed as a table.
    """
    origins.with_columns(slices).write_ipc(block_directory / SLICES_FILE, compression="zstd")
