"""The baseline of the minute study: plain pandas and LightGBM, without checks, caching or a report.

    python benchmarks/minute_plain.py PARQUET_DIRECTORY

It works on one symbol at a time, shares its rolling windows, and keeps only the stride's rows, as float32.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

MINUTE = pd.Timedelta("1min")
HORIZON = 15
BAND = 10e-4
LIGHTGBM_PARAMS = {
    "objective": "binary",
    "learning_rate": 0.03,
    "num_leaves": 31,
    "max_depth": 6,
    "min_child_samples": 200,
    "subsample": 0.85,
    "subsample_freq": 1,
    "colsample_bytree": 0.85,
    "reg_alpha": 0.5,
    "reg_lambda": 1.0,
    "seed": 42,
    "force_col_wise": True,
    "verbosity": -1,
}


def compute_rolling_mean(series: pd.Series, window: int) -> pd.Series:
    return series if window == 1 else series.rolling(window, min_periods=(window + 1) // 2).mean()


def compute_features(bars: pd.DataFrame) -> dict[str, pd.Series]:
    open_price, high, low, close, volume = (bars[name] for name in ("open", "high", "low", "close", "volume"))
    log_price = np.log(close)
    returns = log_price.diff()
    bar_range = (high - low).replace(0, np.inf)
    squares = returns**2
    abs_returns = returns.abs()
    signs = np.sign(returns)
    log_returns = {n: log_price.diff(n) for n in (1, 3, 5, 15, 30, 60, 120, 240)}
    variance = {n: compute_rolling_mean(squares, n) for n in (5, 15, 60, 240)}
    mean_volume = {n: compute_rolling_mean(volume, n) for n in (5, 15, 60, 240)}
    mean_abs_return = {n: compute_rolling_mean(abs_returns, n) for n in (15, 60, 240)}
    ranges = (high - low) / close
    location = (2 * close - high - low) / bar_range
    wicks = (high - close - open_price + low) / bar_range
    signed_volume = np.sign(close - open_price) * volume
    weighted = (high + low + close) / 3 * volume
    mean_squared_volume = compute_rolling_mean(volume**2, 240)

    columns = {f"return_{n}m": 1e4 * log_returns[n] for n in log_returns}
    columns |= {f"volatility_{n}m": np.log1p(1e4 * np.sqrt(variance[n])) for n in variance}
    columns |= {f"range_{n}m": np.log1p(1e4 * compute_rolling_mean(ranges, n)) for n in (1, 15, 60)}
    columns |= {f"close_location_{n}m": compute_rolling_mean(location, n) for n in (1, 5, 15)}
    for n in (15, 60, 240):
        top = high.rolling(n, min_periods=1).max()
        bottom = low.rolling(n, min_periods=1).min()
        columns[f"range_position_{n}m"] = 2 * (close - bottom) / (top - bottom) - 1
    columns |= {f"wick_balance_{n}m": compute_rolling_mean(wicks, n) for n in (5, 15)}
    columns["body_15m"] = compute_rolling_mean((close - open_price).abs() / bar_range, 15)
    columns["z_return_30m"] = log_returns[30] / np.sqrt(30 * variance[240])
    columns |= {f"volatility_ratio_{n}m": np.sqrt(variance[n] / variance[240]) for n in (15, 60)}
    columns |= {f"efficiency_{n}m": log_returns[n] / (n * mean_abs_return[n]) for n in (15, 60)}
    columns |= {f"tick_balance_{n}m": compute_rolling_mean(signs, n) for n in (15, 60)}
    columns["variance_balance_60m"] = compute_rolling_mean(returns * abs_returns, 60) / variance[60]
    columns["autocorrelation_60m"] = compute_rolling_mean(returns * returns.shift(), 60) / variance[60]
    columns |= {
        f"price_vs_vwap_{n}m": 1e4 * (close * mean_volume[n] / compute_rolling_mean(weighted, n) - 1)
        for n in mean_volume
    }
    columns |= {
        f"z_effort_{n}m": compute_rolling_mean(signed_volume, n) * np.sqrt(n / mean_squared_volume) for n in (5, 15, 60)
    }
    columns |= {f"relative_volume_{n}m": np.log(mean_volume[n] / mean_volume[240]) for n in (5, 15, 60)}
    columns["illiquidity_15m"] = np.log(mean_abs_return[15] / mean_abs_return[240]) - columns["relative_volume_15m"]
    return columns


def compute_examples(bars: pd.DataFrame) -> pd.DataFrame:
    """Return the 46 features and the forward return of `bars` every 15 minutes, indexed by origin."""
    bars = bars.set_index("ts").asfreq(MINUTE)
    stride_slice = slice((-1 - bars.index[0].minute) % HORIZON, None, HORIZON)
    rows = pd.DataFrame(
        {name: column.iloc[stride_slice].astype("float32") for name, column in compute_features(bars).items()}
    )
    rows["session_gone"] = ((rows.index.hour * 60 + rows.index.minute + 1) / 1440).astype("float32")
    rows["session_weekday"] = rows.index.day_of_week.astype("float32")
    close = bars["close"].iloc[stride_slice]
    rows["forward"] = np.log(close.shift(-1) / close)
    return rows[close.notna()].shift(freq=MINUTE)


def run_study(directory: Path) -> dict[str, float]:
    import lightgbm
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score

    files = sorted(directory.glob("*.parquet"))
    rows = pd.concat(compute_examples(pd.read_parquet(path).drop(columns="symbol")) for path in files)
    first = rows.index.min()
    last = rows.index.max()
    purge = HORIZON * MINUTE
    validation_start = first + 0.85 * (last - first)
    stop_start = first + 0.85 * (validation_start - first)
    rows = rows[rows["forward"].abs() > BAND]
    up = rows.pop("forward") > 0
    is_fit = rows.index < stop_start - purge
    is_validation = rows.index >= validation_start
    is_stop = (rows.index >= stop_start) & (rows.index < validation_start - purge)

    started = time.perf_counter()
    training_set = lightgbm.Dataset(rows[is_fit], up[is_fit])
    booster = lightgbm.train(
        LIGHTGBM_PARAMS | {"scale_pos_weight": (~up[is_fit]).sum() / up[is_fit].sum(), "early_stopping_rounds": 100},
        training_set,
        2000,
        valid_sets=[training_set.create_valid(rows[is_stop], up[is_stop])],
    )
    fit_seconds = time.perf_counter() - started
    p_up = booster.predict(rows[is_validation])
    labels = up[is_validation]
    return {
        "accuracy": ((p_up > 0.5) == labels).mean(),
        "balanced_accuracy": balanced_accuracy_score(labels, p_up > 0.5),
        "auc": roc_auc_score(labels, p_up),
        "rows": len(labels),
        "trees": booster.num_trees(),
        "fit_seconds": fit_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(run_study(Path(sys.argv[1]))))
