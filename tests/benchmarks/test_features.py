import importlib
from pathlib import Path

import polars as pl

from purgeline.warehouse.simulation.market import simulate


def test_features_match_pandas_and_comparison_detects_changed_input(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("features")
    bars = next(simulate(benchmark.build_market(120_000)))
    files = [tmp_path / "bars.parquet"]
    bars.write_parquet(files[0])
    actual = benchmark.measure_purgeline(files)[1]
    assert benchmark.find_differing_columns(actual, benchmark.measure_pandas(files)[1], 1e-4) == []
    bars.with_columns(pl.col("volume") + 1000).write_parquet(files[0])
    assert "z_effort_15m" in benchmark.find_differing_columns(actual, benchmark.measure_pandas(files)[1], 1e-4)
