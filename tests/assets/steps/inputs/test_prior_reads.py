"""Another name for the same bars, or a forecast before a repin, does not evade the seal or the ledger."""

from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import yaml

from helpers.bar_feed import SimulatedFeed
from helpers.builders import build_assets, configure_workspace, create_simulated_workspace, parse_utc
from purgeline.assets.steps.inputs.repin import repin_split
from purgeline.assets.study.trials import build_forward_trials
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.ledger.holdout_access import read_sealed_scopes
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.ledger.symbol_aliases import find_aliases, save_sample
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.timestamps import to_microseconds
from purgeline.workspace.graph import WorkspaceGraph

STUDY = {"market": Market(days=70, interval="1h", symbols=1), "horizons": [1], "regimes": []}


def list_holdout_reads(root):
    return read_ledger(root).describe_holdout_reads(read_sealed_scopes(root)["lab"])


def create_aliased_workspace(root, **study):
    """Return a workspace whose study `other` reads the bars of `lab`, resampled, from a copy under the symbol COPY."""
    create_simulated_workspace(root, **STUDY)
    pl.read_parquet(root / "data" / "SIM1.parquet").with_columns(symbol=pl.lit("COPY")).write_parquet(
        root / "COPY.parquet"
    )
    settings = yaml.safe_load((root / "purgeline.yaml").read_text())
    settings["datasets"]["copy"] = settings["datasets"]["sim"] | {"files": "COPY.parquet", "interval": "2h"}
    settings["studies"]["other"] = settings["studies"]["lab"] | {"dataset": "copy", "stride": 1} | study
    return configure_workspace(root, **settings)


@pytest.mark.parametrize("order", [("lab/splits", "other/predictions"), ("other/predictions", "lab/splits")])
def test_validating_on_the_holdout_under_another_symbol_is_a_read(tmp_path, order):
    workspace = create_aliased_workspace(tmp_path, split={"holdout": 0})
    for key in order:
        build_assets(workspace, key)
    (read,) = list_holdout_reads(tmp_path)
    assert "other scored some of it as validation" in read


def test_only_equal_and_varying_closes_are_aliases(tmp_path):
    rng = np.random.default_rng(0)
    days = [date(2024, 1, 1) + timedelta(days=index) for index in range(100)]
    walk = 100 + rng.normal(size=100).cumsum().round(2)

    def make_closes(**closes):
        frames = [pl.DataFrame({"symbol": name, "day": days, "close": values}) for name, values in closes.items()]
        return pl.concat(frames).cast({"close": pl.Float32})

    def make_pegged_prices():
        return 1 + rng.integers(-2, 3, 100) / 1e4

    split_plan = SimpleNamespace(dataset="a", universe=("A", "PEG", "FLAT"), refit_anchor=parse_utc("2024-05-01"))
    save_sample(tmp_path, split_plan, make_closes(A=walk, PEG=make_pegged_prices(), FLAT=np.ones(100)))
    closes = make_closes(a=walk, B=walk, NEAR=walk + 0.01, PEG2=make_pegged_prices(), FLAT2=np.ones(100))
    assert find_aliases(tmp_path, closes) == {("B", "A")}


def test_a_forecast_is_a_read_once_a_repin_puts_its_outcome_in_the_holdout(tmp_path):
    feed = SimulatedFeed(tmp_path, **STUDY)
    build_assets(feed.workspace, "lab/metrics")
    feed.advance_to_day(62)
    feed.workspace.forecast("lab")
    for day, expected_count in ((62, 0), (64, 1)):
        feed.advance_to_day(day)
        build_assets(feed.workspace, "lab/labels")
        graph = WorkspaceGraph(tmp_path)
        repin_split(graph.context, graph.get_study_steps("lab").tables.splits)
        assert len(list_holdout_reads(tmp_path)) == expected_count


def test_forward_trials_exclude_a_seal_whose_symbol_differs_in_case():
    anchor, seal_start, seal_end = map(parse_utc, ("2024-01-01", "2024-02-01", "2024-03-01"))
    trials = build_forward_trials(
        SimpleNamespace(name="lab"),
        SimpleNamespace(universe=("btc",), refit_anchor=anchor),
        to_microseconds(seal_end) - 1,
        [LedgerScope(symbols=("BTC",), start=seal_start, end=seal_end)],
    )
    assert [trial.scope for trial in trials] == [LedgerScope(symbols=("btc",), start=anchor, end=seal_start)]
