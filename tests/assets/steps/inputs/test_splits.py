import polars as pl
import pytest

from helpers.builders import build_assets, create_simulated_workspace, parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.simulation.market import Market, write_market

BOUNDARY_CROSSINGS_SQL = """
WITH ends AS (SELECT fold, role, max(ends_at) AS ends, min(origin) AS first
              FROM lab.splits JOIN lab.labels USING (symbol, origin)
              WHERE role != 'purged' GROUP BY ALL)
SELECT count(*) FROM ends a JOIN ends b ON a.fold = b.fold AND a.first < b.first AND a.ends >= b.first
"""


@pytest.mark.parametrize("calendar", ["24/7", "XNYS"])
def test_walk_forward_scores_each_origin_once_and_no_label_crosses(tmp_path, calendar):
    labels = {"barrier": {"kind": "triple_barrier"}}
    split = {"scheme": "walk-forward", "folds": 3}
    workspace = create_simulated_workspace(
        tmp_path, Market(days=120, calendar=calendar), labels=labels, horizons=[1, "1d"], split=split
    )
    build_assets(workspace, "lab/metrics")
    assert workspace.sql(BOUNDARY_CROSSINGS_SQL).item() == 0
    rows = workspace.table("lab.predictions").filter(model="marginal", horizon=1)
    assert not rows.select("symbol", "origin").is_duplicated().any()
    counts = workspace.table("lab.metrics").filter(
        pl.col("slice").is_null(), model="marginal", metric="pinball", horizon=1
    )
    assert counts["fold"].to_list() == [None, 0, 1, 2]
    assert counts[0, "n"] == counts[1:, "n"].sum()


def test_stride_stays_aligned_to_calendar_with_missing_bars(tmp_path):
    workspace = create_simulated_workspace(tmp_path, Market(days=60, outages=200), stride="1h")
    build_assets(workspace, "lab/splits")
    assert workspace.table("lab.splits")["origin"].dt.minute().unique().to_list() == [0]


def test_held_out_symbol_is_scored_separately_and_excluded_from_training(tmp_path):
    workspace = create_simulated_workspace(tmp_path, split={"held_out": ["SIM2"]})
    build_assets(workspace, "lab/metrics")
    assert workspace.sql("SELECT DISTINCT symbol FROM lab.splits WHERE role IN ('fit', 'stop')").item() == "SIM1"
    assert {"held_out=true", "held_out=false", "volatility_96=high"} <= set(workspace.table("lab.metrics")["slice"])


def test_per_symbol_split_reports_overlap_as_caveat(tmp_path):
    write_market(Market(symbols=1, days=100, outages=0), tmp_path / "data")
    write_market(Market(symbols=1, first_symbol=2, start="2024-02-20", days=50, outages=0), tmp_path / "data")
    workspace = create_simulated_workspace(tmp_path, split={"scheme": "per-symbol", "validation": 0.2, "holdout": 0})
    build_assets(workspace)
    # Of 30 days of validation, SIM1's first 10 lie before the end of SIM2's training.
    assert workspace.report("lab").leaderboard[0, "caveat"] == "34% of validation overlaps other symbols' training"


def test_unpurged_control_is_flagged_in_all_outputs_and_not_ranked(tmp_path):
    workspace = create_simulated_workspace(tmp_path, split={"scheme": "unpurged"})
    build_assets(workspace)
    assert workspace.sql(BOUNDARY_CROSSINGS_SQL).item() == 2
    for table in ("metrics", "predictions"):
        assert workspace.table(f"lab.{table}")["caveat"].unique().item() == "leaky: unpurged control"
    report = workspace.report("lab")
    assert report.leaderboard["model"].to_list() == ["marginal", "vol-table"]
    assert "leaky control" in report.verdict[0]
    assert report.all_runs.is_empty()
    assert workspace.compare("lab", "vol-table", "marginal").winner is None
    with pytest.raises(DataError, match="leaky control"):
        workspace.holdout("lab", "vol-table", "curious")


def test_coverage_is_computed_on_training_span_only(tmp_path):
    write_market(Market(symbols=3, days=60, outages=0), tmp_path / "data")
    for symbol, is_sparse in (
        ("SIM2", pl.col("ts") < parse_utc("2024-02-10")),
        ("SIM3", pl.col("ts") > parse_utc("2024-02-19")),
    ):
        path = tmp_path / "data" / f"{symbol}.parquet"
        pl.read_parquet(path).filter(~is_sparse | (pl.int_range(pl.len()) // 5 % 4 == 0)).write_parquet(path)
    workspace = create_simulated_workspace(tmp_path, min_coverage=0.8)
    build_assets(workspace)
    assert sorted(workspace.table("lab.splits")["symbol"].unique()) == ["SIM1", "SIM3"]
    report_html = workspace.report("lab").path.read_text()
    assert "survivorship" in report_html
    assert "SIM2 (38%)" in report_html


def test_insufficient_history_raises_and_writes_no_lock_file(tmp_path):
    with pytest.raises(DataError, match=r"Too little history.*Add history"):
        build_assets(create_simulated_workspace(tmp_path, Market(days=2)), "lab/splits")
    assert not (tmp_path / "purgeline.lock").exists()


def test_daily_stride_uses_session_closes_and_partial_session_stride_is_rejected(tmp_path):
    market = Market(symbols=1, calendar="XNYS", start="2024-11-25", days=5, outages=0)
    workspace = create_simulated_workspace(tmp_path, market, stride="1d", horizons=["1d"])
    build_assets(workspace, "lab/features")
    assert workspace.table("lab.features")["origin"].dt.strftime("%d %H").to_list() == [
        "25 21",
        "26 21",
        "27 21",
        "29 18",
    ]
    with pytest.raises(DataError, match="a session has 26 bars"):
        build_assets(create_simulated_workspace(tmp_path, market, stride=40))
