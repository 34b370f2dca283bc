"""The digest of the exact training data that a fit receives."""

from collections.abc import Iterator

from purgeline.ml.models.contract import Examples, Inputs
from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.store.hashing import compute_array_digest, compute_digest


def compute_examples_digest(examples: Examples) -> str:
    """Return a digest of every array in `examples`, including those of parent models."""
    inputs = examples.inputs
    arrays = [inputs.symbol, inputs.origin, inputs.features, examples.target, *examples.labels.values()]
    digests = [
        *map(compute_array_digest, [*arrays, *_iter_auxiliary_arrays(inputs)]),
        *map(compute_examples_digest, examples.parents.values()),
    ]
    return compute_digest(inputs.symbols, digests)


def _iter_auxiliary_arrays(inputs: Inputs) -> Iterator[Floats | Ints]:
    """Yield every array of `inputs` other than its keys and its own features."""
    if inputs.tokens is not None:
        yield inputs.tokens.digests
    for branch in inputs.sequences.values():
        yield from (branch.values, branch.end)
    if history := inputs.history:
        yield from (history.target, history.first, history.stop)
    for nested in (*inputs.for_parents.values(), *([history.inputs] if history else [])):
        yield from (nested.features, *_iter_auxiliary_arrays(nested))
