"""The per-symbol fitting of baselines. Against a pooled baseline, each symbol's own constants would show skill."""

from collections.abc import Callable

import numpy as np

from purgeline.ml.arrays import Floats, Ints
from purgeline.ml.models.contract import ArrayModel, Examples, Task

# A symbol with fewer known outcomes than this at any horizon gets the estimate that is pooled over all symbols.
MIN_SYMBOL_OUTCOMES = 50


def group_rows_by_symbol(symbol: Ints, outcomes: Floats) -> dict[int, Ints]:
    """Return the row indices of each `symbol` code with enough known `outcomes` (rows, horizons) for an estimate."""
    order = np.argsort(symbol, kind="stable")
    codes, starts = np.unique(symbol[order], return_index=True)
    return {
        int(code): rows
        for code, rows in zip(codes, np.split(order, starts)[1:], strict=True)
        if (~np.isnan(outcomes[rows])).sum(axis=0).min() >= MIN_SYMBOL_OUTCOMES
    }


def estimate_per_symbol(
    estimate: Callable[[Floats], Floats], symbol: Ints, outcomes: Floats, symbol_count: int
) -> Floats:
    """Return `estimate` of each symbol's `outcomes`, as (`symbol_count`, ...), or of all where it has too few."""
    estimates = np.repeat(estimate(outcomes)[None], symbol_count, axis=0)
    for code, rows in group_rows_by_symbol(symbol, outcomes).items():
        estimates[code] = estimate(outcomes[rows])
    return estimates


class PerSymbolModel(ArrayModel):
    """A baseline whose `state` holds pooled arrays and, for several symbols, `symbol_<name>` arrays by symbol code."""

    behavior_version = 2

    @classmethod
    def get_behavior_version(cls, task: Task, symbol_count: int) -> int:
        # Version 1 pooled the symbols, which is the same for one symbol.
        return cls.behavior_version if symbol_count > 1 else 1

    def fit_symbol_constants(
        self, name: str, estimate: Callable[[Floats], Floats], outcomes: Floats, fit: Examples, stop: Examples
    ) -> None:
        """Store each symbol's `estimate` of `outcomes`, which has the rows of `fit` and then those of `stop`."""
        if (symbol_count := len(fit.inputs.symbols)) > 1:
            symbol = np.concatenate([fit.inputs.symbol, stop.inputs.symbol])
            self.state[f"symbol_{name}"] = estimate_per_symbol(estimate, symbol, outcomes, symbol_count)

    def get_constants(self, name: str, symbol: Ints) -> Floats:
        """Return the array `name` for each of the `symbol` codes, with shape (rows, ...)."""
        if f"symbol_{name}" in self.state:
            return self.state[f"symbol_{name}"][symbol]
        return np.repeat(self.state[name][None], len(symbol), axis=0)
