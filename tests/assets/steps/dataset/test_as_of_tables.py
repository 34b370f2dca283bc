from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from helpers.builders import START, build_assets, create_simulated_workspace
from purgeline.assets.pipeline.dataset import build_dataset_steps
from purgeline.warehouse.arrays import TIME, to_epoch_microseconds
from purgeline.warehouse.as_of import registry
from purgeline.warehouse.as_of.table import AsOfTable, select_as_of_table_names
from purgeline.warehouse.contracts.contract import TableContract
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.features.feature import Feature
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.simulation.market import Market, simulate_funding
from purgeline.warehouse.timestamps import DAY

MARKET = Market(symbols=1, days=60)
RELEASE_DELAY = timedelta(hours=30)


def read_inventory(root, file, dataset):
    rows = pl.read_parquet(root / file).with_row_index("row", 1)
    return rows.with_columns(pl.col("row").cast(pl.Int64), file=pl.lit(file))


INVENTORY = AsOfTable(
    "inventory",
    available_at="released",
    value_columns=("stock",),
    description="Daily inventory, released after a delay.",
    file_patterns=("inventory.parquet",),
    read_file=read_inventory,
    contract=TableContract({"symbol": pl.String, "ts": TIME, "stock": pl.Float64}, keys=("symbol", "ts")),
)


def get_last_stock(windows):
    return windows.bar_series.get_values_as_of("inventory", "stock", windows.indices, max_age=DAY)


def get_next_stock(windows):
    rows = windows.bar_series.as_of_tables["inventory"]
    origins = windows.bar_series.get_close_times(windows.indices)
    return np.append(rows["stock"], np.nan)[np.searchsorted(to_epoch_microseconds(rows["ts"]), origins, side="right")]


def create_inventory_workspace(root, monkeypatch, compute_feature, **study):
    """Return a workspace with funding and inventory. The stock of day N is N, released `RELEASE_DELAY` later."""
    declarations = [*registry.AS_OF_TABLE_DECLARATIONS, lambda dataset: [INVENTORY]]
    monkeypatch.setattr(registry, "AS_OF_TABLE_DECLARATIONS", declarations)
    feature = Feature("stock", "The last released stock", "units", 97, compute_feature, reads=("inventory",))
    monkeypatch.setitem(FEATURE_SETS, "inventory", lambda calendar: [feature])
    periods = [START + timedelta(days=day) for day in range(MARKET.days)]
    inventory = pl.DataFrame({"symbol": "SIM1", "period": periods, "stock": np.arange(float(MARKET.days))})
    inventory.with_columns(released=pl.col("period") + RELEASE_DELAY).write_parquet(root / "inventory.parquet")
    simulate_funding(MARKET).write_parquet(root / "funding.parquet")
    study = {"extra_features": ["stock", "funding_rate"], "stride": 1} | study
    return create_simulated_workspace(root, MARKET, {"funding": "funding.parquet"}, **study)


def test_feature_reads_second_as_of_table_from_its_release_and_is_traced(tmp_path, monkeypatch):
    workspace = create_inventory_workspace(tmp_path, monkeypatch, get_last_stock)
    build_assets(workspace, "lab/features", "lab/labels")
    features = workspace.table("lab.features")
    released_days = [(origin - START - RELEASE_DELAY).days for origin in features["origin"]]
    assert features["stock"].to_list() == [day if day >= 0 else None for day in released_days]

    release_time = START + timedelta(days=40) + RELEASE_DELAY
    trace = workspace.trace("lab", table="features", origin=release_time, verify=True)
    assert trace.verification.agrees
    assert {"inventory.parquet", "funding.parquet"} <= set(trace.verification.files)
    assert [(feature.value, feature.reads) for feature in trace.inputs if feature.name == "stock"] == [
        (40, ("inventory",))
    ]
    (source,) = (source for source in trace.sources if source.table == "sim.inventory")
    assert (source.file, source.first_row, source.last_row) == ("inventory.parquet", 40, 41)
    parents = {node.id: node.parents for node in workspace.tracer.columns("lab")}
    assert "inventory/stock" in parents["features/stock"]
    assert parents["inventory/stock"] == ("file/stock",)


def test_issued_forecast_verifies_from_its_lineage_snapshot_after_the_file_is_removed(tmp_path, monkeypatch):
    study = {"models": ["vol-table", "lightgbm"], "serve": "lightgbm", "horizons": [1], "stride": 8, "costs_bps": []}
    workspace = create_inventory_workspace(tmp_path, monkeypatch, get_last_stock, **study)
    build_assets(workspace, "lab/forecasts")
    origin = workspace.forecast("lab")["origin"].max()
    (tmp_path / "inventory.parquet").unlink()
    trace = workspace.trace("lab", table="forecasts", origin=origin, verify=True)
    assert (trace.verification.agrees, trace.verification.retained) == (True, ("inventory.parquet",))
    assert trace.features["stock"] == (origin - START - RELEASE_DELAY).days


def test_feature_that_reads_an_unreleased_row_fails_the_causality_audit(tmp_path, monkeypatch):
    workspace = create_inventory_workspace(tmp_path, monkeypatch, get_next_stock)
    with pytest.raises(DataError, match="stock reads the future"):
        build_assets(workspace, "lab/features")


def test_other_dataset_assets_have_reserved_names():
    dataset = Dataset(files="bars.csv", interval="1h", funding="a.csv", actions="b.csv", instruments="c.csv")
    asset_names = [step.key.removeprefix("d/") for step in build_dataset_steps("d", dataset).all_steps]
    assert select_as_of_table_names(asset_names) == ["funding"]
    with pytest.raises(DataError, match="'bars' is a reserved name"):
        replace(INVENTORY, name="bars")
