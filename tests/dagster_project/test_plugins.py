from pathlib import Path

import polars as pl
import pytest

from helpers.builders import build_assets, create_plugin_workspace, edit_bars, parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, write_market

EXAMPLE = (Path(__file__).parents[2] / "docs" / "examples" / "mine.py").read_text()


def test_the_documented_plugin_appears_on_the_leaderboard(tmp_path):
    assert len(EXAMPLE.splitlines()) < 40
    models = ["linear-quantiles", {"name": "plain", "type": "linear-quantiles", "without": ["momentum"]}]
    study = {"models": models, "extra_features": ["momentum"], "horizons": [1], "levels": [0.1, 0.5, 0.9]}
    workspace = create_plugin_workspace(
        tmp_path, EXAMPLE, market=Market(days=120, symbols=1), split={"validation": 0.3}, **study
    )
    build_assets(workspace)
    leaderboard = workspace.report("lab").leaderboard
    assert leaderboard.filter(model="linear-quantiles")["pinball_skill"].item() > 0.01
    comparison = workspace.compare("lab", "linear-quantiles", "plain")
    assert comparison.loss == "pinball"
    assert comparison.winner != "linear-quantiles"


def test_a_shift_counts_calendar_slots_across_missing_bars(tmp_path):
    source = "@purgeline.feature(lookback=4)\ndef earlier(bars): return bars['close'].shift(4)"
    workspace = create_plugin_workspace(
        tmp_path, source, market=Market(days=10, outages=500), extra_features=["earlier"]
    )
    build_assets(workspace, "lab/features")
    rows = workspace.sql("""
        SELECT earlier, close::FLOAT AS close FROM lab.features f
        LEFT JOIN sim.bars b ON f.symbol = b.symbol AND b.ts = origin - INTERVAL 75 MINUTE""")
    assert rows["earlier"].null_count() > 20
    assert rows["earlier"].equals(rows["close"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "@purgeline.feature(lookback=1)\ndef mine(bars): return bars['clsoe']",
            "mine.py, line 5: ColumnNotFoundError",
        ),
        (
            "@purgeline.feature(lookback=1)\ndef mine(bars): return bars['close'].drop_nulls()",
            "Return one value per row",
        ),
        ("@purgeline.feature\ndef mine(bars): ...", r"feature\(lookback=N\)"),
        ("def mine(:", "mine.py.*SyntaxError"),
        ("@purgeline.feature(lookback=1)\ndef trend_16(bars): ...", "is Purgeline's own"),
        ("@purgeline.model('half')\nclass Half:\n    def fit(self, fit, stop): ...", "lacks load, predict, save"),
    ],
)
def test_a_plugin_error_reports_its_cause_and_line(tmp_path, source, message):
    with pytest.raises(DataError, match=message):
        build_assets(create_plugin_workspace(tmp_path, source, extra_features=["mine"]), "lab/features")


@pytest.mark.parametrize("declared", [True, False])
def test_a_stock_split_affects_no_return_and_no_level_if_declared(tmp_path, declared):
    market = Market(symbols=1, interval="1d", calendar="XNYS", start="2018-01-01", days=2200, outages=0)
    write_market(market, tmp_path / "data")
    path = tmp_path / "data" / "SIM1.parquet"
    closes = pl.read_parquet(path)["close"]
    edit_bars(
        path,
        pl.col("ts") > parse_utc("2019-06-10"),
        **{name: pl.col(name) / 4 for name in ("open", "high", "low", "close")},
    )
    (tmp_path / "actions.csv").write_text("symbol,date,split\nSIM1,2019-06-10,4:1\n")
    source = """
        @purgeline.feature(lookback=0)
        def level(bars): return bars["close"]
        @purgeline.feature(lookback=5)
        def week(bars): return bars["close"] / bars["close"].shift(5)
    """
    dataset = {"actions": "actions.csv"} if declared else {}
    workspace = create_plugin_workspace(
        tmp_path, source, market=market, dataset=dataset, features=["level", "week"], regimes=[]
    )
    build_assets(workspace, "lab/features")
    features = workspace.table("lab.features")
    assert features["week"].null_count() == (5 if declared else 10)
    assert (features["week"] / (closes / closes.shift(5)) - 1).abs().max() < 1e-6
    assert ((features["level"] / closes - 1).abs().max() < 1e-6) == declared
