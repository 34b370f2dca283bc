"""The quantile lab on real bars, compared with reference values from independent scripts."""

import pytest

from helpers.builders import build_assets, configure_workspace


@pytest.mark.slow
def test_bitcoin_skill_scores_match_reference_values(real_data, tmp_path):
    btc = {"files": str(real_data / "crypto/spot_15m/BTCUSDT.parquet"), "interval": "15m", "until": "2026-05-01"}
    btc["funding"] = str(real_data / "crypto/funding/BTCUSDT.parquet")
    lab = {"recipe": "quantile-lab", "dataset": "btc", "models": ["vol-table", "location-scale"]}
    workspace = configure_workspace(tmp_path, datasets={"btc": btc}, studies={"lab": lab})
    build_assets(workspace, "lab/metrics")
    scores = workspace.sql("""
        SELECT model || ' ' || metric, value FROM lab.metrics
        WHERE fold IS NULL AND horizon IS NULL AND slice IS NULL AND coalesce(baseline, 'marginal') = 'marginal'""")
    scores = dict(scores.rows())
    assert scores["marginal pinball"] == pytest.approx(0.1544, abs=0.001)
    assert scores["vol-table pinball_skill"] == pytest.approx(0.0404, abs=0.002)
    assert 0.06 < scores["location-scale pinball_skill"] < 0.08
    target_std_bps = workspace.table("lab.fits").filter(model="marginal")["target_std"] * 1e4
    assert target_std_bps.to_list() == pytest.approx([36, 71, 137], abs=1)
