import polars as pl

from helpers.builders import build_assets, create_simulated_workspace
from helpers.daily_prices import scale_rows
from purgeline.warehouse.simulation.market import Market


def test_row_after_a_distribution_a_roll_and_a_bad_price_verifies(tmp_path):
    market = Market(symbols=1, interval="1d", calendar="XNYS", start="2016-01-04", days=1500, outages=0)
    workspace = create_simulated_workspace(tmp_path, market, horizons=[1], regimes=[])
    path = tmp_path / "data/SIM1.parquet"
    rows = pl.read_parquet(path).with_columns(
        adj_close="close", contract=(pl.int_range(pl.len()) > 303).cast(pl.String)
    )
    scale_rows(scale_rows(rows, 300, rows.height, prices=0.9), 306, 307, high=100, close=100).write_parquet(path)
    build_assets(workspace, "lab/predictions")
    assert workspace.table("sim.rejects")["reason"].to_list() == ["price outlier"]
    origin = workspace.table("lab.features")["origin"][310]
    assert workspace.trace("lab", origin=origin, table="features", verify=True).verification.agrees
