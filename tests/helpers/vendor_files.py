"""Test helpers that write CSV files of bars and load them as datasets."""

from datetime import datetime, timedelta

import polars as pl

from helpers.builders import build_assets, configure_workspace
from purgeline.warehouse.ingest.bar_file_loader import BarFileLoader
from purgeline.warehouse.ingest.settings import Dataset
from purgeline.warehouse.store.store import BlockStore

HEADER = "ts,open,high,low,close,volume"
NEW_YORK = {"calendar": "XNYS", "timezone": "America/New_York"}


def make_timestamps(first, count, minutes=15):
    """Return `count` timestamp strings, `minutes` apart, starting at `first`."""
    return [str(datetime.fromisoformat(first) + timedelta(minutes=minutes * index)) for index in range(count)]


def make_csv_rows(timestamps, close=100, volume=5):
    """Return a CSV row of a flat bar for each of `timestamps`."""
    return [f"{timestamp},{close},{close},{close},{close},{volume}" for timestamp in timestamps]


def write_csv_file(root, name, *rows, header=HEADER):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows] if header else rows) + "\n", encoding="utf-8")
    return path


def load_bar_file(path, **settings):
    """Return the accepted rows of the file at `path`, and its exhausted `BarFileLoader`."""
    loader = BarFileLoader(path.parent, path.name, Dataset.model_validate({"files": (), "interval": "15m"} | settings))
    batches = list(loader.read_batches())
    return pl.concat(batches) if batches else pl.DataFrame(), loader


def configure_dataset(root, **settings):
    """Return a workspace whose dataset `d` reads `data/*`, with `settings` as overrides."""
    return configure_workspace(root, datasets={"d": {"files": "data/*", "interval": "15m"} | settings})


def build_dataset(root, **settings):
    workspace = configure_dataset(root, **settings)
    build_assets(workspace)
    return workspace


def get_check_warnings(workspace):
    """Return the messages of the failed checks of `workspace`, by check name."""
    manifests = BlockStore(workspace.root).iter_manifests()
    return {
        name: result.message
        for manifest in manifests
        for name, result in manifest.verdicts.items()
        if not result.passed
    }
