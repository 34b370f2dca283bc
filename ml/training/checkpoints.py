"""Training checkpoints: safetensors files that are replaced atomically and verified by checksum."""

import json
import logging
import os
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

LAST_CHECKPOINT = "last"
BEST_CHECKPOINT = "best"
# The interval between two writes of a checkpoint is at least this long, and at least `_INTERVAL_PER_WRITE_TIME` times
# the duration of the earlier write.
_MIN_INTERVAL_SECONDS = {LAST_CHECKPOINT: 2.0, BEST_CHECKPOINT: 0.0}
_INTERVAL_PER_WRITE_TIME = 100
_log = logging.getLogger("purgeline")


@dataclass(frozen=True)
class TrainingCheckpoint:
    """The state needed to resume after `step_count` updates. `epochs` has one entry per finished epoch."""

    step_count: int
    epochs: list[dict[str, float]]
    tensors: Mapping[str, Tensor]


class CheckpointStore:
    """The `last` and `best` checkpoints of one fit. Training can resume from either.

    `fit_signature` identifies the fit, and a checkpoint with a different signature is ignored.
    """

    def __init__(self, directory: Path, fit_signature: str) -> None:
        self.directory = directory
        self.fit_signature = fit_signature
        self.next_write_times = {
            LAST_CHECKPOINT: time.monotonic() + _MIN_INTERVAL_SECONDS[LAST_CHECKPOINT],
            BEST_CHECKPOINT: 0.0,
        }

    def is_due(self, name: str) -> bool:
        """Return whether the minimum interval since the previous write of the checkpoint `name` has elapsed."""
        return time.monotonic() >= self.next_write_times[name]

    def write_checkpoint(self, name: str, checkpoint: TrainingCheckpoint) -> None:
        """Atomically replace the checkpoint `name` with `checkpoint`."""
        start = time.monotonic()
        temporary_path = self.directory / f"{name}.{os.getpid()}.partial"
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in checkpoint.tensors.items()}
        record = json.dumps([self.fit_signature, checkpoint.step_count, checkpoint.epochs])
        self.directory.mkdir(parents=True, exist_ok=True)
        save_file(tensors, temporary_path, {"record": record, "checksum": _compute_checksum(record, tensors)})
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(self.directory / f"{name}.safetensors")
        now = time.monotonic()
        self.next_write_times[name] = now + max(_MIN_INTERVAL_SECONDS[name], _INTERVAL_PER_WRITE_TIME * (now - start))

    def load_latest_checkpoint(self) -> TrainingCheckpoint | None:
        """Return the valid checkpoint with the most steps, or None if there is none."""
        valid_checkpoints = filter(
            None,
            (
                self._read_checkpoint(self.directory / f"{name}.safetensors")
                for name in (LAST_CHECKPOINT, BEST_CHECKPOINT)
            ),
        )
        return max(valid_checkpoints, key=lambda checkpoint: checkpoint.step_count, default=None)

    def _read_checkpoint(self, path: Path) -> TrainingCheckpoint | None:
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                names = file.keys()
                tensors = {key: file.get_tensor(key).clone() for key in names}
        except (OSError, SafetensorError):
            metadata = {}
            tensors = {}
        if metadata.get("checksum") != _compute_checksum(metadata.get("record", ""), tensors):
            _log.warning(f"The checkpoint {path} is corrupt. Training continues without it.")
            return None
        fit_signature, step_count, epochs = json.loads(metadata["record"])
        return TrainingCheckpoint(step_count, epochs, tensors) if fit_signature == self.fit_signature else None


def _compute_checksum(record: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(record.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)
