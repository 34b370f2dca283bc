import shutil

import polars as pl
import pytest

from helpers.bar_feed import DAY, SimulatedFeed
from helpers.builders import build_assets
from helpers.daily_prices import PRICES
from helpers.service_processes import serve_mock_webhook
from helpers.vendor_files import get_check_warnings
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market


def create_feed_with_split(root, split_day, top=()):
    """Return a feed of two exchange-traded symbols. SIM1 has an undeclared 4:1 split."""
    market = Market(symbols=2, interval="1d", calendar="XNYS", start="2016-01-04", days=1600, outages=0)
    feed = SimulatedFeed(root, top, days=1500, market=market, horizons=[1], regimes=[])
    path, rows = next(iter(feed.bars.items()))
    ratio = pl.when(pl.col("ts") >= feed.start + split_day * DAY).then(4).otherwise(1)
    feed.bars[path] = rows.with_columns(pl.col(PRICES) / ratio, pl.col("volume") * ratio)
    feed.advance_to_day(1500)
    return feed


def declare_drafted_actions(feed):
    shutil.copy(feed.workspace.root / ".purgeline/actions/sim.csv", feed.workspace.root / "actions.csv")
    feed.config_path.write_text(
        feed.config_path.read_text().replace("    files:", "    actions: actions.csv\n    files:")
    )


def test_possible_split_in_training_rows_stops_the_study_until_declared(tmp_path):
    feed = create_feed_with_split(tmp_path, 400)
    with pytest.raises(DataError, match=r"SIM1 at 2017-02-07.*4:1"):
        build_assets(feed.workspace, "lab/splits")
    declare_drafted_actions(feed)
    build_assets(feed.workspace, "lab/splits")
    assert feed.read_table("labels").filter(target="return")["value"].abs().max() < 0.5


def test_possible_split_in_forward_rows_withholds_forecasts_and_alerts(tmp_path):
    with serve_mock_webhook() as hook:
        feed = create_feed_with_split(tmp_path, 1506, {"alerts": {"webhook": hook.url}})
        build_assets(feed.workspace, "lab/metrics")
        feed.advance_to_day(1509)
        assert feed.workspace.forecast("lab")["symbol"].to_list() == ["SIM2"]
    ((_, _, alert),) = hook.calls
    assert "SIM1" in alert["checks"][0]["message"]

    build_assets(feed.workspace, "lab/forecasts")
    assert "SIM1" in get_check_warnings(feed.workspace)["withheld"]
    assert feed.read_table("forecasts").filter(symbol="SIM1")["origin"].max() < feed.start + 1506 * DAY

    declare_drafted_actions(feed)
    assert feed.workspace.forecast("lab")["symbol"].to_list() == ["SIM1", "SIM2"]
