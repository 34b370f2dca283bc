"""Benchmark path scores against scoringrules with Numba, and leaderboard intervals against arch's bootstrap.

python benchmarks/scores.py --paths 1000 --rows 11000 --models 20
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import harness
import numpy as np

STEPS = 60
SAMPLES = 128
ROWS_PER_DAY = 44
# Purgeline's score is called on this many rows at a time, as when a study is scored.
CHUNK_ROWS = 8


def time_call(function: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    output = function()
    return time.perf_counter() - started, output


def simulate_ensemble(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random sample paths (rows, steps, samples) and outcomes (rows, steps)."""
    draws = 2e-4 * np.random.default_rng(0).standard_t(5, (row_count, STEPS, 1 + SAMPLES)).astype(np.float32)
    return draws[..., 1:].copy(), draws[..., 0].copy()


def measure_purgeline_score(name: str, row_count: int) -> tuple[float, np.ndarray]:
    from purgeline.ml.scores import ensembles

    score = getattr(ensembles, name)
    (paths, outcomes) = simulate_ensemble(row_count)
    score(paths[:1], outcomes[:1])
    chunks = [slice(start, start + CHUNK_ROWS) for start in range(0, row_count, CHUNK_ROWS)]
    return time_call(lambda: np.concatenate([score(paths[chunk], outcomes[chunk]) for chunk in chunks]))


def measure_scoringrules(name: str, row_count: int) -> tuple[float, np.ndarray]:
    """Time scoringrules' default estimator, but return its fair one, whose variogram is far slower, to compare."""
    import scoringrules

    score = partial(scoringrules.es_ensemble if name == "energy" else scoringrules.vs_ensemble, backend="numba")
    paths, outcomes = simulate_ensemble(row_count)
    paths = paths.swapaxes(1, 2).copy()
    score(outcomes[:1], paths[:1])
    seconds = time_call(lambda: score(outcomes, paths))[0]
    return seconds, score(outcomes[:4].astype(float), paths[:4].astype(float), estimator="fair")


def simulate_losses(row_count: int, model_count: int) -> np.ndarray:
    """Return losses (rows, 1 + models), the baseline's first. A day's rows share a level and per-model noise."""
    rng = np.random.default_rng(0)
    day = np.arange(row_count) // ROWS_PER_DAY
    noise = rng.normal(0, 0.02, (day[-1] + 1, 1 + model_count))[day] + rng.normal(0, 0.05, (row_count, 1 + model_count))
    return rng.lognormal(0, 0.4, day[-1] + 1)[day, None] * rng.gamma(20, size=(row_count, 1)) * np.exp(noise)


def measure_purgeline_intervals(row_count: int, model_count: int) -> tuple[float, np.ndarray]:
    from purgeline.ml.scores.bootstrap import DayBootstrap, Score

    losses = simulate_losses(row_count, model_count).T.copy()
    day = np.arange(row_count) // ROWS_PER_DAY
    DayBootstrap(day, seed=1)  # Loads SciPy. The timed draws have another seed, so they are not cached.

    def compute_intervals() -> np.ndarray:
        bootstrap = DayBootstrap(day)
        baseline_loss, *model_losses = map(bootstrap.compute_mean, losses)
        return np.array([Score("skill", None, 1 - loss / baseline_loss, row_count).interval for loss in model_losses]).T

    return time_call(compute_intervals)


def measure_arch_intervals(row_count: int, model_count: int) -> tuple[float, np.ndarray]:
    from arch.bootstrap import CircularBlockBootstrap

    def compute_skills(losses: np.ndarray) -> np.ndarray:
        totals = np.ones(len(losses)) @ losses
        return 1 - totals[1:] / totals[0]

    block_length = ROWS_PER_DAY * round((row_count / ROWS_PER_DAY) ** (1 / 3))
    bootstrap = CircularBlockBootstrap(block_length, simulate_losses(row_count, model_count), seed=0)
    return time_call(lambda: bootstrap.conf_int(compute_skills, reps=1000, method="percentile"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=1000, help="Origins whose paths are scored")
    parser.add_argument("--rows", type=int, default=11_000, help="Origins on the leaderboard")
    parser.add_argument("--models", type=int, default=20)
    options = parser.parse_args()
    for name in ("energy", "variogram"):
        measurement, baseline = (
            harness.run_isolated(implementation, name, options.paths)
            for implementation in (measure_purgeline_score, measure_scoringrules)
        )
        error = np.abs(measurement.output[: len(baseline.output)] / baseline.output - 1).max()
        workload = f"{name.capitalize()} score, {options.paths:,} x {STEPS} steps x {SAMPLES} paths"
        harness.report_comparison(
            workload, "scoringrules with Numba", 4, measurement, baseline, f"within {error:.0e}", error < 1e-3
        )

    measurement, baseline = (
        harness.run_isolated(implementation, options.rows, options.models)
        for implementation in (measure_purgeline_intervals, measure_arch_intervals)
    )
    error = (np.abs(measurement.output - baseline.output) / np.diff(baseline.output, axis=0)).max()
    workload = f"Bootstrap intervals, {options.models} models x {options.rows:,} rows"
    harness.report_comparison(
        workload, "arch, on the rows", 10, measurement, baseline, f"ends within {error:.0%} of the width", error < 0.2
    )


if __name__ == "__main__":
    main()
