import shutil

import polars as pl
import pytest

import purgeline
from helpers.builders import build_assets, create_plugin_workspace, parse_utc
from purgeline.warehouse.simulation.market import Market, simulate

MODEL = """
@purgeline.model("mean")
class Mean(purgeline.ArrayModel):
    def fit(self, fit, stop):
        self.state = {"mean": np.nanmean(fit.target, axis=0)}
    def predict(self, inputs):
        return purgeline.Forecast(point=np.tile(self.state["mean"], (len(inputs), 1)))
"""
MARKET = Market(start="2023-10-01", days=170, interval="30m")
STUDY = {"models": ["vol-table", "mean"], "horizons": [1], "regimes": [], "costs_bps": [], "serve": False}


class MaintenanceLab:
    """A workspace with two symbols across a year end, so each table has four blocks. `build` omits the report."""

    def __init__(self, root):
        self.root = root

    def write_bars_until(self, until):
        (self.root / "data").mkdir(parents=True, exist_ok=True)
        for bars in simulate(MARKET):
            bars.filter(pl.col("ts") < parse_utc(until)).write_parquet(
                self.root / "data" / f"{bars[0, 'symbol']}.parquet"
            )

    def configure(self, source=MODEL, **study):
        return create_plugin_workspace(self.root, source, market=MARKET, **STUDY | study)

    def build(self):
        return build_assets(self.workspace, "sim", "lab/metrics")

    def plan_changes(self, **options):
        return {change.key: change for change in self.workspace.dry_run("sim", "lab/metrics", **options)}

    def read_tables(self):
        return {name: self.workspace.table(name).rows() for name in self.workspace.tables()}

    @property
    def workspace(self):
        return purgeline.open(self.root)

    @property
    def graph(self):
        return self.workspace._load_graph()

    @property
    def store(self):
        return self.graph.context.store


@pytest.fixture(scope="session")
def built_lab(tmp_path_factory):
    lab = MaintenanceLab(tmp_path_factory.mktemp("upkeep"))
    lab.write_bars_until("2024-03-01")
    lab.configure()
    lab.build()
    return lab.root


@pytest.fixture
def lab(built_lab, tmp_path):
    """A copy in another directory, so that each test also checks that a workspace can be moved."""
    return MaintenanceLab(shutil.copytree(built_lab, tmp_path / "moved"))
