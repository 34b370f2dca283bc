"""The on-disk embedding store: writing and reading token arrays and their pooled readouts."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib.format import write_array_header_1_0

from purgeline.ml.arrays import Bools, Floats, Ints

TOKENS_ARRAY = "tokens"
FORECAST_ARRAY = "forecast"
_LEVELS_ARRAY = "levels"
_HALF_LIFE_PATCHES = 4

Readout = Literal["mean", "max", "std", "recency"]


def _compute_recency_mean(tokens: Floats) -> Floats:
    """Return the mean of `tokens` over patches, with weights that halve every `_HALF_LIFE_PATCHES` of age."""
    weights = 0.5 ** (np.arange(tokens.shape[1], dtype=np.float32)[::-1] / _HALF_LIFE_PATCHES)
    return np.asarray((tokens * (weights / weights.sum())[:, None]).sum(axis=1))


# Each readout reduces (windows, patches, width) to (windows, width).
READOUTS: dict[str, Callable[[Floats], Floats]] = {
    "mean": lambda tokens: tokens.mean(axis=1),
    "max": lambda tokens: tokens.max(axis=1),
    "std": lambda tokens: tokens.std(axis=1),
    "recency": _compute_recency_mean,
}


@dataclass(frozen=True)
class Tokens:
    """A lazy view of each row's tokens in the store. It holds paths, so it can be sent to a spawned worker.

    Each directory stores a distinct window once. `directory_indices` (rows,) selects each row's directory,
    `window_indices` (rows, scales) selects its windows there, and `digests` identifies those windows. `statistics`
    (rows, scales, 2) holds each window's mean and standard deviation in basis points, both of which the backbone
    removes before encoding. `scales` is the number of bars per point at each scale.
    """

    directories: tuple[Path, ...]
    directory_indices: Ints
    window_indices: Ints
    digests: Ints
    statistics: Floats
    scales: tuple[int, ...]

    def __getitem__(self, rows: Ints | Bools | slice) -> "Tokens":
        row_arrays = self.directory_indices[rows], self.window_indices[rows], self.digests[rows], self.statistics[rows]
        return Tokens(self.directories, *row_arrays, self.scales)

    def load_tokens(self) -> Floats:
        """Return all tokens as float16 (rows, scales x patches, width), scale-major with the finest scale first."""
        tokens = self._gather_array(TOKENS_ARRAY)
        return tokens.reshape(len(tokens), tokens.shape[1] * tokens.shape[2], tokens.shape[3])

    def load_readout(self, name: Readout = "mean") -> Floats:
        """Return the readout `name`, a reduction over patches computed at export, as float16 (rows, scales, width)."""
        return self._gather_array(name)

    def load_forecast(self) -> tuple[Floats, Floats]:
        """Return the backbone's quantile levels, and its next-point quantiles (rows, scales, levels) in bps."""
        return self._open_array(0, _LEVELS_ARRAY), self._gather_array(FORECAST_ARRAY)

    def deduplicate_windows(self) -> tuple["Tokens", Ints]:
        """Return the distinct windows as single-scale rows, and each row's indices (rows, scales) into them."""
        keys = (self.directory_indices[:, None].astype(np.int64) << 32) + self.window_indices
        _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
        row, scale = np.divmod(first_indices, keys.shape[1])
        index = row, scale, None
        unique_windows = Tokens(
            self.directories,
            self.directory_indices[row],
            self.window_indices[index],
            self.digests[index],
            self.statistics[index],
            (),
        )
        return unique_windows, inverse_indices.reshape(keys.shape)

    def _open_array(self, directory_index: int, name: str) -> Floats:
        return open_token_array(self.directories[directory_index], name)

    def _gather_array(self, name: str) -> Floats:
        template = self._open_array(0, name)
        gathered = np.empty((*self.window_indices.shape, *template.shape[1:]), template.dtype)
        for directory_index in np.unique(self.directory_indices):
            rows = self.directory_indices == directory_index
            gathered[rows] = self._open_array(directory_index, name)[self.window_indices[rows]]
        return gathered


def open_token_array(directory: Path, name: str) -> Floats:
    """Memory-map the array `name` in `directory`, read-only."""
    values: Floats = np.load(directory / f"{name}.npy", mmap_mode="r")
    return values


def estimate_window_bytes(patch_count: int, width: int, level_count: int) -> int:
    """Return the stored size of one window: its float16 tokens and readouts, and its float32 quantiles."""
    return 2 * width * (patch_count + len(READOUTS)) + 4 * level_count


def write_tokens(
    directory: Path, window_count: int, levels: Sequence[float], chunks: Iterable[tuple[Floats, Floats]]
) -> None:
    """Write `window_count` windows and their readouts to `directory`.

    `chunks` yields at least one pair of tokens and quantiles. Each is written as it arrives, so memory use does not
    grow with the block.
    """
    np.save(directory / f"{_LEVELS_ARRAY}.npy", np.array(levels, np.float64))
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for tokens, quantiles in chunks:
            float32_tokens = tokens.astype(np.float32)
            readouts = {name: reduce(float32_tokens).astype(np.float16) for name, reduce in READOUTS.items()}
            for name, values in {TOKENS_ARRAY: tokens, FORECAST_ARRAY: quantiles, **readouts}.items():
                if name not in files:
                    files[name] = stack.enter_context((directory / f"{name}.npy").open("wb"))
                    header = {
                        "descr": values.dtype.str,
                        "fortran_order": False,
                        "shape": (window_count, *values.shape[1:]),
                    }
                    write_array_header_1_0(files[name], header)
                files[name].write(values.tobytes())
