"""A served study whose source files are extended on demand, to simulate a live data feed."""

from datetime import timedelta

import polars as pl
import yaml

from helpers.builders import build_assets, create_plugin_workspace, create_simulated_workspace
from purgeline.warehouse.simulation.market import Market

QUANTILES = ["q05", "q25", "q50", "q75", "q95"]
KEYS = ["symbol", "origin", "horizon"]
DAY = timedelta(days=1)
WEEKLY = {"schedule": {"refit": "7d"}}


class SimulatedFeed:
    """A workspace whose source files initially hold the first `days` days of a simulated market."""

    def __init__(self, root, top=(), source=None, days=60, **study):
        study = {"market": Market(days=100), "costs_bps": [], "serve": "vol-table"} | study
        self.workspace = (
            create_plugin_workspace(root, source, **study) if source else create_simulated_workspace(root, **study)
        )
        self.bars = {path: pl.read_parquet(path) for path in sorted((root / "data").glob("*.parquet"))}
        self.start = min(rows["ts"].min() for rows in self.bars.values())
        self.config_path = root / "purgeline.yaml"
        self.config_path.write_text(yaml.safe_dump(yaml.safe_load(self.config_path.read_text()) | dict(top)))
        self.anchor = self.advance_to_day(days)

    def advance_to_day(self, days):
        """Rewrite the source files with the first `days` days of bars, and return the cutoff time."""
        for path, rows in self.bars.items():
            rows.filter(pl.col("ts") < self.start + days * DAY).write_parquet(path)
        return self.start + days * DAY

    def run_nightly(self, days, refit=False):
        """Advance the feed to `days` and build monitoring, and also promotions if `refit` is true."""
        self.advance_to_day(days)
        names = ["lab/promotions", "lab/monitoring"] if refit else ["lab/monitoring"]
        return build_assets(self.workspace, *names)

    def update_study(self, **study):
        settings = yaml.safe_load(self.config_path.read_text())
        settings["studies"]["lab"] |= study
        self.config_path.write_text(yaml.safe_dump(settings))

    def read_table(self, name):
        return self.workspace.table(f"lab.{name}")
