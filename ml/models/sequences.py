"""Sequences of past bars at several resolutions. Each is stored once, and a row's window is an index into it."""

from dataclasses import dataclass, replace

import numpy as np

from purgeline.ml.arrays import Bools, Floats, Ints

# For each branch: (bars per bucket, buckets per window).
BRANCHES = {"fine": (1, 390), "medium": (5, 390), "coarse": (30, 260)}
# The columns in units of log return. The others are dimensionless and of order 1.
LOG_RETURN_COLUMNS = ("return", "gap", "range", "upper_wick", "lower_wick", "volatility")


@dataclass(frozen=True)
class Branch:
    """One resolution's sequence. `values` (positions, names) is float32, and NaN for a missing bar or bucket.

    Row i may read `values[end[i] - length : end[i]]`, oldest first: its symbol's buckets of `bucket` bars that were
    complete at its origin. That slice is never out of range. The causality audit rejects a model that reads past it.
    """

    names: tuple[str, ...]
    values: Floats
    end: Ints
    length: int
    bucket: int

    def __getitem__(self, rows: Ints | Bools | slice) -> "Branch":
        return replace(self, end=self.end[rows])

    def windows(self, name: str, length: int | None = None) -> Floats:
        """Return the last `length` values of the column `name` for each row, with shape (rows, length)."""
        positions = self.end[:, None] + np.arange(-(length or self.length), 0)
        return np.asarray(self.values[positions, self.names.index(name)])
