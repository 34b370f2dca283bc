"""Encodes a block's windows with a backbone, with token reuse, checkpoints and a cost estimate."""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from xxhash import xxh3_64_intdigest

from purgeline.ml.backbones.backbone import Backbone
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.backbones.registry import detect_backbone_class
from purgeline.ml.backbones.tokens import (
    FORECAST_ARRAY,
    TOKENS_ARRAY,
    estimate_window_bytes,
    open_token_array,
    write_tokens,
)
from purgeline.ml.hardware import Precision
from purgeline.ml.memory import retain_freed_memory
from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.features.windows import WINDOW_POINTS
from purgeline.warehouse.store.disk_space import format_bytes
from purgeline.warehouse.store.hashing import compute_array_digest, compute_digest

_DIGESTS_FILE = "digests.npy"
_BATCHES_PER_CHUNK = 8
_MIN_CHECKPOINT_SECONDS = 0.5
# Disk space reserved for the fits and tables that are built after the embedding store.
_RESERVED_BYTES = 2**29
_log = logging.getLogger("purgeline")


@dataclass(frozen=True)
class WindowEncoder:
    """A backbone at one revision and precision, loaded once per process."""

    hub: BackboneHub
    name: str
    revision: str
    precision: Precision
    device: str

    @property
    def backbone(self) -> Backbone:
        return _load_backbone(self)

    def compute_digests(self, windows: Floats) -> Ints:
        """Return a digest of each of `windows`.

        It covers only the window's values and the backbone's `behavior_id`, revision and precision.
        """
        seed = int(compute_digest(self.backbone.behavior_id, self.revision, self.precision)[:16], 16)
        return np.array([xxh3_64_intdigest(window.tobytes(), seed) for window in windows], np.uint64).view(np.int64)

    def write_block(
        self,
        block_directory: Path,
        windows: Floats,
        digests: Ints,
        previous_directory: Path | None,
        checkpoint_directory: Path,
    ) -> int:
        """Write the tokens of `windows` to `block_directory`, and return the number that had to be encoded.

        The tokens of windows whose `digests` are in `previous_directory` are copied from there.
        """
        previous_rows = _find_stored_rows(previous_directory, digests)
        with retain_freed_memory():
            write_tokens(
                block_directory,
                len(windows),
                self.backbone.levels,
                self._iter_chunks(windows, previous_rows, previous_directory, checkpoint_directory),
            )
        np.save(block_directory / _DIGESTS_FILE, digests)
        return int((previous_rows < 0).sum())

    def _iter_chunks(
        self, windows: Floats, previous_rows: Ints, previous_directory: Path | None, checkpoint_directory: Path
    ) -> Iterator[tuple[Floats, Floats]]:
        chunk_size = _BATCHES_PER_CHUNK * self.backbone.batch_size
        for start in range(0, max(len(windows), 1), chunk_size):
            rows = previous_rows[start : start + chunk_size]
            is_new = rows < 0
            tokens, quantiles = self._embed_with_checkpoint(
                windows[start : start + chunk_size][is_new], checkpoint_directory
            )
            if previous_directory and not is_new.all():
                merged = (
                    open_token_array(previous_directory, TOKENS_ARRAY)[rows],
                    open_token_array(previous_directory, FORECAST_ARRAY)[rows],
                )
                merged[0][is_new] = tokens
                merged[1][is_new] = quantiles
                tokens, quantiles = merged
            yield tokens, quantiles

    def _embed_with_checkpoint(self, windows: Floats, checkpoint_directory: Path) -> tuple[Floats, Floats]:
        """Return the tokens and quantiles of `windows`.

        A slow chunk is checkpointed until its block is stored, so a crash loses at most one chunk.
        """
        checkpoint_path = checkpoint_directory / f"{compute_array_digest(windows)}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(checkpoint_path) as arrays:
            return arrays[TOKENS_ARRAY], arrays[FORECAST_ARRAY]
        start_time = time.perf_counter()
        tokens, quantiles = self.backbone.embed(windows)
        if time.perf_counter() - start_time > _MIN_CHECKPOINT_SECONDS:
            # No fsync is needed: a truncated checkpoint fails its checksum, and the chunk is encoded again.
            checkpoint_directory.mkdir(parents=True, exist_ok=True)
            np.savez(checkpoint_path, allow_pickle=False, **{TOKENS_ARRAY: tokens, FORECAST_ARRAY: quantiles})
        return tokens, quantiles

    def log_cost_estimate(self, key: str, blocks: Iterable[tuple[Floats, Ints, Path | None]], store_root: Path) -> None:
        """Log the time and disk space that `blocks` of the asset `key` need, estimated by timing one batch.

        Raises `DataError` if `store_root` has too little free space.
        """
        backbone = self.backbone
        total_count = 0
        new_count = 0
        sample = None
        for windows, digests, previous_directory in blocks:
            total_count += len(windows)
            new_count += int((_find_stored_rows(previous_directory, digests) < 0).sum())
            sample = windows[-backbone.batch_size :].copy() if len(windows) else sample
        required_bytes = total_count * estimate_window_bytes(
            WINDOW_POINTS // backbone.patch_size, backbone.width, len(backbone.levels)
        )
        if (free_bytes := shutil.disk_usage(store_root).free) < required_bytes + _RESERVED_BYTES:
            raise DataError(
                f"The embedding store needs {format_bytes(required_bytes)} plus a reserve of "
                f"{format_bytes(_RESERVED_BYTES)}, and {store_root} has {format_bytes(free_bytes)} free. "
                "Free some space, raise `stride`, set `since:`, or choose a narrower `backbone`."
            )
        batch_count = -(-new_count // backbone.batch_size)
        seconds = 0.0
        if batch_count and sample is not None:
            # The first batch includes kernel selection, which would inflate a long estimate.
            seconds = min(self._time_batch(sample) for _ in range(1 + (batch_count > _BATCHES_PER_CHUNK))) * batch_count
        _log.info(
            f"{key}: {new_count:,} windows to encode with {self.name} and {total_count - new_count:,} to reuse: about "
            f"{_format_duration(seconds)} on the {self.device}, "
            f"and {format_bytes(required_bytes)} of the {format_bytes(free_bytes)} free."
        )

    def _time_batch(self, batch: Floats) -> float:
        start = time.perf_counter()
        self.backbone.embed(batch)
        return time.perf_counter() - start


@lru_cache(maxsize=1)
def _load_backbone(encoder: WindowEncoder) -> Backbone:
    from safetensors import SafetensorError

    weights_directory = encoder.hub.folder(encoder.name, encoder.revision)
    try:
        return detect_backbone_class(weights_directory)(weights_directory, encoder.device, encoder.precision)
    except (OSError, SafetensorError) as error:
        raise DataError(f"The weights in {weights_directory} cannot be read ({error}). Fetch them again.") from error


def _find_stored_rows(block_directory: Path | None, digests: Ints) -> Ints:
    """Return the row of each of `digests` in `block_directory`, or -1 if it is absent."""
    stored_digests = np.load(block_directory / _DIGESTS_FILE).tolist() if block_directory else []
    rows = {key: row for row, key in enumerate(stored_digests)}
    return np.array([rows.get(key, -1) for key in digests.tolist()], np.int64)


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
