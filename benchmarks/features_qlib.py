"""The minute study's features and label in Qlib's expression engine. It runs in Qlib's own environment.

    python benchmarks/features_qlib.py PARQUET_DIRECTORY OUTPUT.parquet

Writing Qlib's binary files is not timed. It has no expression for the time of day or the weekday.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import qlib
from qlib.data import D

STRIDE = 15


def build_expressions() -> dict[str, str]:
    def format_mean(expression: str, bars: int) -> str:
        return expression if bars == 1 else f"Mean({expression},{bars})"

    def format_log_return(bars: int) -> str:
        return f"Log($close/Ref($close,{bars}))"

    def divide_by_range(length: str) -> str:
        return f"(({length})/($high-$low+1e-30))"

    change = format_log_return(1)
    signed_volume = "(Sign($close-$open)*$volume)"
    variance = {n: format_mean(f"({change}*{change})", n) for n in (5, 15, 60, 240)}
    mean_volume = {n: format_mean("$volume", n) for n in (5, 15, 60, 240)}
    mean_abs_return = {n: format_mean(f"Abs({change})", n) for n in (15, 60, 240)}
    columns = {f"return_{n}m": f"1e4*{format_log_return(n)}" for n in (1, 3, 5, 15, 30, 60, 120, 240)}
    columns |= {f"volatility_{n}m": f"Log(1+1e4*Power({variance[n]},0.5))" for n in variance}
    columns |= {f"range_{n}m": f"Log(1+1e4*{format_mean('(($high-$low)/$close)', n)})" for n in (1, 15, 60)}
    columns |= {
        f"close_location_{n}m": format_mean(divide_by_range("($close-$high)+($close-$low)"), n) for n in (1, 5, 15)
    }
    for n in (15, 60, 240):
        columns[f"range_position_{n}m"] = f"2*($close-Min($low,{n}))/(Max($high,{n})-Min($low,{n}))-1"
    columns |= {f"wick_balance_{n}m": format_mean(divide_by_range("($high-$close)-($open-$low)"), n) for n in (5, 15)}
    columns["body_15m"] = format_mean(divide_by_range("Abs($close-$open)"), 15)
    columns["z_return_30m"] = f"{format_log_return(30)}/Power(30*{variance[240]},0.5)"
    columns |= {f"volatility_ratio_{n}m": f"Power({variance[n]}/{variance[240]},0.5)" for n in (15, 60)}
    columns |= {f"efficiency_{n}m": f"{format_log_return(n)}/({n}*{mean_abs_return[n]})" for n in (15, 60)}
    columns |= {f"tick_balance_{n}m": format_mean(f"Sign({change})", n) for n in (15, 60)}
    columns["variance_balance_60m"] = f"{format_mean(f'({change}*Abs({change}))', 60)}/{variance[60]}"
    columns["autocorrelation_60m"] = f"{format_mean(f'({change}*Ref({change},1))', 60)}/{variance[60]}"
    weighted = "(($high+$low+$close)/3*$volume)"
    columns |= {
        f"price_vs_vwap_{n}m": f"1e4*($close*{mean_volume[n]}/{format_mean(weighted, n)}-1)" for n in mean_volume
    }
    columns |= {
        f"z_effort_{n}m": f"{format_mean(signed_volume, n)}*Power({n}/Mean($volume*$volume,240),0.5)"
        for n in (5, 15, 60)
    }
    columns |= {f"relative_volume_{n}m": f"Log({mean_volume[n]}/{mean_volume[240]})" for n in (5, 15, 60)}
    columns["illiquidity_15m"] = (
        f"Log({mean_abs_return[15]}/{mean_abs_return[240]})-Log({mean_volume[15]}/{mean_volume[240]})"
    )
    return columns | {"forward": f"Log(Ref($close,-{STRIDE})/$close)"}


def write_qlib_data(files: list[Path], root: Path) -> None:
    """Write the bars in `files` to `root` in Qlib's binary format."""
    time_ranges = [pd.read_parquet(path, columns=["ts"])["ts"].iloc[[0, -1]] for path in files]
    timestamps = pd.date_range(
        min(time_range.iloc[0] for time_range in time_ranges),
        max(time_range.iloc[1] for time_range in time_ranges),
        freq="1min",
    )
    for directory in ("calendars", "instruments"):
        (root / directory).mkdir()
    np.savetxt(root / "calendars" / "1min.txt", timestamps.tz_localize(None).astype(str), fmt="%s")
    for path in files:
        bars = pd.read_parquet(path).set_index("ts").reindex(timestamps)
        directory = root / "features" / path.stem.lower()
        directory.mkdir(parents=True)
        for name in ("open", "high", "low", "close", "volume"):
            np.hstack([0, bars[name]]).astype("<f").tofile(directory / f"{name}.1min.bin")


def main(data_directory: Path, output_path: Path) -> None:
    files = sorted(data_directory.glob("*.parquet"))
    columns = build_expressions()
    seconds = 0.0
    with tempfile.TemporaryDirectory() as root:
        write_qlib_data(files, Path(root))
        qlib.init(provider_uri={"1min": root}, kernels=1, expression_cache=None, dataset_cache=None)
        D.calendar(freq="1min")
        for path in reversed(files):
            started = time.process_time()
            rows = D.features([path.stem], list(columns.values()), freq="1min").iloc[STRIDE - 1 :: STRIDE]
            seconds += time.process_time() - started
    rows.set_axis(list(columns), axis=1).reset_index("datetime").to_parquet(output_path, index=False)
    print(json.dumps([seconds, len(columns) - 1]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
