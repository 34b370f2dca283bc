"""The joint distribution of a path of one-bar returns."""

from dataclasses import dataclass

from purgeline.ml.arrays import Bools, Floats, Ints

STEP_LEVELS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95, 0.975, 0.99)


@dataclass(frozen=True)
class Steps:
    """A path forecast in which each step's log return is `mu + scale * t(df)`, all (rows, steps).

    An infinite `df` is the normal distribution. A model that predicts only quantiles also sets `knots` (rows, steps,
    STEP_LEVELS), and is scored on those. Steps are independent unless `loadings` (rows, steps, rank) define a Gaussian
    copula. The correlation of two steps is then the dot product of their loading vectors, each of which has a norm
    below 1.
    """

    mu: Floats
    scale: Floats
    df: Floats
    knots: Floats | None = None
    loadings: Floats | None = None

    def __getitem__(self, rows: Ints | Bools | slice) -> "Steps":
        return Steps(**{name: array[rows] for name, array in vars(self).items() if array is not None})
