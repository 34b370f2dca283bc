"""Placement of a fit's tokens: on the training device if they fit, else in RAM, else streamed from disk."""

import logging
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from purgeline.ml.backbones.tokens import Tokens
from purgeline.ml.training.network import Batch, BatchSource

TokenLocation = Literal["device", "ram", "disk"]

# Tokens may use this fraction of the free memory. The rest is reserved for activations and the `stop` rows.
_MAX_MEMORY_FRACTION = 0.7
_WINDOWS_PER_COPY = 1024
_log = logging.getLogger("purgeline")


def get_free_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    import psutil

    return int(psutil.virtual_memory().available)


def choose_token_location(size_bytes: int, device: str) -> TokenLocation:
    """Return the fastest location that has room for `size_bytes` of tokens when training on `device`."""
    if device == "cuda" and size_bytes < _MAX_MEMORY_FRACTION * get_free_bytes(device):
        return "device"
    if size_bytes < _MAX_MEMORY_FRACTION * get_free_bytes("cpu"):
        return "ram"
    _log.info(
        f"{size_bytes / 1e9:.1f} GB of tokens do not fit in memory, and are streamed from disk. "
        "Set `memory_budget` to subsample them."
    )
    return "disk"


class TokenBatchSource:
    """Adds float16 `tokens` (rows, scales, patches, width) to each batch. A shared window is cached only once."""

    def __init__(self, rows: BatchSource, tokens: Tokens, device: str, location: TokenLocation | None = None) -> None:
        self.rows = rows
        self.tokens = tokens
        self.device = device
        windows, window_indices = tokens.deduplicate_windows()
        window_count = len(windows.directory_indices)
        first_window = windows[:1].load_tokens()[0]
        self.location = location or choose_token_location(window_count * first_window.nbytes, device)
        if self.location != "disk":
            storage_device = device if self.location == "device" else "cpu"
            self.window_indices = torch.from_numpy(window_indices).to(storage_device)
            self.cached_windows = torch.empty(
                (window_count, *first_window.shape), dtype=torch.float16, device=storage_device
            )
            for start in range(0, window_count, _WINDOWS_PER_COPY):
                chunk = slice(start, start + _WINDOWS_PER_COPY)
                self.cached_windows[chunk] = torch.from_numpy(windows[chunk].load_tokens())

    def __len__(self) -> int:
        return len(self.tokens.directory_indices)

    def __getitem__(self, row_indices: Tensor) -> Batch:
        if self.location == "disk":
            streamed = torch.from_numpy(self.tokens[np.asarray(row_indices.cpu())].load_tokens())
            tokens = streamed.unflatten(1, (len(self.tokens.scales), -1))
        else:
            window_indices = self.window_indices[row_indices.to(self.window_indices.device)]
            tokens = self.cached_windows.index_select(0, window_indices.flatten()).unflatten(0, window_indices.shape)
        return {**self.rows[row_indices], "tokens": tokens.to(self.device)}
