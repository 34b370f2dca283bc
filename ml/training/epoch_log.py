"""The epoch log of a fit: one JSON line per epoch, with its losses and performance metrics."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

EPOCH_LOG_NAME = "training.jsonl"
# A block's `log` directory is excluded from its content hash.
SAVED_EPOCH_LOG_PATH = Path("log", EPOCH_LOG_NAME)
# These metrics differ between two runs of the same fit, so they are not written to any table.
PERFORMANCE_METRICS = ("rows_per_second", "loader_share", "memory_bytes")


def write_epoch_log(path: Path, epochs: Iterable[Mapping[str, float]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(epoch) + "\n" for epoch in epochs), encoding="utf-8")


def drop_performance_metrics(epoch: Mapping[str, float]) -> dict[str, float]:
    """Return the entries of `epoch` that are reproducible between runs."""
    return {name: value for name, value in epoch.items() if name not in PERFORMANCE_METRICS}


def read_training_metrics(model_directory: Path) -> dict[str, list[tuple[int, float]]]:
    """Return the (epoch, value) pairs of each performance metric of the model saved in `model_directory`.

    The result is empty for a model that is not a neural network.
    """
    lines = (
        (model_directory / SAVED_EPOCH_LOG_PATH).read_text(encoding="utf-8").splitlines()
        if (model_directory / SAVED_EPOCH_LOG_PATH).exists()
        else []
    )
    epochs = [json.loads(line) for line in lines]
    curves = {name: [(epoch["step"], epoch[name]) for epoch in epochs if name in epoch] for name in PERFORMANCE_METRICS}
    return {name: curve for name, curve in curves.items() if curve}
