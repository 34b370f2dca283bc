"""Simulated one-minute returns with a known distribution, for testing the path networks.

There is one origin per hour, and the returns are Student-t. Their scale depends on the time of day, on the magnitude of
the last 20 returns, and on that of the hour before last, which lies outside the fine window. The trailing scale is the
only global statistic provided, so a network must infer the rest from its windows.
"""

from dataclasses import replace

import numpy as np
from scipy import stats

from purgeline.ml.distributions.steps import Steps
from purgeline.ml.models.contract import Examples, Forecast, Inputs, Task
from purgeline.ml.models.paths.inputs import GLOBAL_FEATURE_NAMES
from purgeline.ml.models.sequences import Branch

STEPS = 60
DAY = 360
DF = 4.0
UNIT = 5e-4
TASK = Task("step_return", "step_return", (5, 15, 30, 60), (0.05, 0.5, 0.95), bars_per_day=DAY, device="cpu")
BRANCHES = {"fine": (1, 40), "medium": (5, 24), "coarse": (30, 8)}
COLUMNS = ("return", "volatility", "elapsed", "missing", "range", "relative_volume", "day_sin", "day_cos")
_WARM_UP_HOURS = 8


def simulate_hourly_examples(hour_count, seed, loadings=None, symbol="A"):
    """Return examples whose parent `truth` is the true distribution. `loadings` (steps, rank) add a Gaussian copula."""
    rng = np.random.default_rng(seed)
    total_hours = hour_count + _WARM_UP_HOURS
    loadings = np.zeros((STEPS, 1)) if loadings is None else loadings
    idiosyncratic = np.sqrt(1 - (loadings**2).sum(1)) * rng.standard_normal((total_hours, STEPS))
    shocks = stats.t.ppf(
        stats.norm.cdf(rng.standard_normal((total_hours, loadings.shape[1])) @ loadings.T + idiosyncratic), DF
    )
    minute = np.arange(total_hours * STEPS).reshape(total_hours, STEPS) % DAY
    scale = 1 + np.exp(-minute / 30)
    for hour in range(2, total_hours):
        recent_returns = scale[hour - 1, -20:] * shocks[hour - 1, -20:]
        earlier_returns = scale[hour - 2] * shocks[hour - 2]
        scale[hour] *= np.abs(recent_returns).mean() ** 0.9 / np.abs(earlier_returns).mean() ** 0.6
    returns = UNIT * scale * shocks
    origins = STEPS * np.arange(_WARM_UP_HOURS, total_hours)

    names = (*GLOBAL_FEATURE_NAMES, "bars_since_open", "bars_to_close")
    features = np.zeros((hour_count, len(names)), np.float32)
    features[:, 0] = [np.log(np.mean(returns.ravel()[origin - 390 : origin] ** 2)) / 2 for origin in origins]
    features[:, -2] = origins % DAY
    features[:, -1] = DAY - origins % DAY
    sequences = {name: _build_branch(returns, origins, *shape) for name, shape in BRANCHES.items()}
    truth = Steps(np.zeros((hour_count, STEPS)), UNIT * scale[_WARM_UP_HOURS:], np.full((hour_count, STEPS), DF))
    inputs = Inputs((symbol,), np.zeros(hour_count, int), 60_000_000 * origins, names, features, sequences=sequences)
    return Examples(replace(inputs, parents={"truth": Forecast(steps=truth)}), returns[_WARM_UP_HOURS:])


def _build_branch(returns, origins, bucket, length):
    buckets = returns.reshape(-1, bucket)
    values = np.zeros((len(buckets), len(COLUMNS)), np.float32)
    values[:, 0] = buckets.sum(1)
    values[:, 1] = np.sqrt((buckets**2).sum(1))
    values[:: DAY // bucket, 2] = np.log(1 + (1440 - DAY) / bucket)
    angle = 2 * np.pi * bucket * np.arange(1, len(buckets) + 1) / DAY
    values[:, -2] = np.sin(angle)
    values[:, -1] = np.cos(angle)
    return Branch(COLUMNS, values, origins // bucket, length, bucket)


def compute_mean_nll(steps, target):
    """Return the mean negative log likelihood of `target` under `steps`."""
    return -np.nanmean(stats.t.logpdf(target, steps.df, steps.mu, steps.scale))
