"""Benchmark the minute study's 46 features and its labels, at a stride of 15, against pandas and Qlib.

    python benchmarks/features.py --bars 36000000

Each implementation processes the symbols on one thread, and is timed in CPU seconds. Reading Parquet is not timed.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import harness
import minute_plain
import numpy as np
import pandas as pd
import polars as pl
from minute_study import build_market

from purgeline.warehouse.arrays import TIME, to_epoch_microseconds
from purgeline.warehouse.bar_series import iter_bar_series
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.features.feature import build_feature_table
from purgeline.warehouse.features.registry import FEATURE_SETS
from purgeline.warehouse.labels.label import build_label_table
from purgeline.warehouse.labels.returns import ReturnLabel, SignLabel
from purgeline.warehouse.simulation.market import write_market
from purgeline.warehouse.store.layout import BlockLayout
from purgeline.warehouse.timestamps import MINUTE


def compute_block_examples(bars: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Compute the features and labels of `bars` in the pipeline's blocks, each with its own warm-up."""
    calendar = ContinuousCalendar(MINUTE)
    open_times = to_epoch_microseconds(bars["ts"])
    horizon = minute_plain.HORIZON
    features = FEATURE_SETS["microstructure"](calendar)
    labels = [ReturnLabel(name="return"), SignLabel(name="sign", band_bps=10)]
    lookback = max(feature.lookback for feature in features)
    inputs = []
    outcomes = []
    for span in BlockLayout(MINUTE).get_block_spans(open_times[0], open_times[-1]):
        block_slots = calendar.get_slot_range(*span)
        slots = range(block_slots.start - lookback, block_slots.stop + horizon)
        start, end = np.searchsorted(open_times, calendar.get_time_span(slots))
        for series in iter_bar_series(bars[start:end], calendar, slots, block_slots):
            inputs.append(build_feature_table(series, features, horizon))
            outcomes.append(build_label_table(series, labels, [horizon], horizon))
    return pl.concat(inputs), pl.concat(outcomes)


def measure_purgeline(files: list[Path]) -> tuple[float, pl.DataFrame]:
    """Return the CPU seconds for all `files`, and the first symbol's rows as the output to compare."""
    seconds = 0.0
    for path in reversed(files):
        bars = pl.read_parquet(path)
        started = time.process_time()
        features, labels = compute_block_examples(bars)
        seconds += time.process_time() - started
    return seconds, features.drop("symbol").with_columns(forward=labels.filter(target="return")["value"])


def measure_pandas(files: list[Path]) -> tuple[float, pl.DataFrame]:
    seconds = 0.0
    for path in reversed(files):
        bars = pd.read_parquet(path).drop(columns="symbol")
        started = time.process_time()
        rows = minute_plain.compute_examples(bars)
        seconds += time.process_time() - started
    return seconds, pl.from_pandas(rows.rename_axis("origin").reset_index()).cast({"origin": TIME})


def find_differing_columns(
    actual: pl.DataFrame, expected: pl.DataFrame, tolerance: float, min_fraction: float = 1
) -> list[str]:
    """Return the columns in which under `min_fraction` of the rows agree to `tolerance`, or 1% or more are null.

    Nulls in `actual` count as agreeing: Purgeline gives null if a window's first bar is missing, unlike the baselines.
    """
    expected = actual.select("origin").join(expected, on="origin", how="left", maintain_order="left").drop("origin")
    values = actual.select(expected.columns).to_numpy()
    is_null = np.isnan(values)
    is_close = np.isclose(values, expected.to_numpy(), tolerance, tolerance / 10)
    matches = ((is_close | is_null).mean(axis=0) >= min_fraction) & (is_null.mean(axis=0) < 0.01)
    return [name for name, is_match in zip(expected.columns, matches, strict=True) if not is_match]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bars", type=int, default=36_000_000)
    bar_count = parser.parse_args().bars
    workload = f"46 features and labels, {bar_count / 1e6:g}M bars"
    os.environ["POLARS_MAX_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        qlib_output_path = Path(directory, "qlib.parquet")
        write_market(build_market(bar_count), data_directory)
        measurement, baseline = (
            harness.run_isolated(implementation, sorted(data_directory.glob("*.parquet")))
            for implementation in (measure_purgeline, measure_pandas)
        )
        differing = find_differing_columns(measurement.output, baseline.output, 1e-4)
        harness.report_comparison(
            workload,
            "pandas rolling",
            8,
            measurement,
            baseline,
            ", ".join(differing) or "every value, to 1e-4",
            not differing,
        )
        if not (
            qlib := harness.run_peer_script(
                "qlib", Path(__file__).with_name("features_qlib.py"), data_directory, qlib_output_path
            )
        ):
            return harness.report_not_measured(workload, "Qlib", 8, "it is not installed")
        rows = pl.read_parquet(qlib_output_path).with_columns(
            origin=pl.col("datetime").cast(TIME) + pl.duration(minutes=1)
        )
        # Qlib stores prices as float32, which loses precision in a one-minute return.
        differing = find_differing_columns(measurement.output, rows.drop("datetime"), 0.02, 0.99)
        comparison = ", ".join(differing) or "99% of each column, to 2%"
        return harness.report_comparison(
            workload, f"Qlib, on {qlib.output} of them", 8, measurement, qlib, comparison, not differing
        )


if __name__ == "__main__":
    main()
