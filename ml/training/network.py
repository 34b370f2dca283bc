"""The interfaces of the training loop: a network with a loss, and a source of batches."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from purgeline.ml.arrays import Floats

Batch = Mapping[str, Tensor]


class TrainableNetwork(nn.Module):
    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean loss over `batch`."""

    def preprocess_rows(self, rows: Batch) -> Batch:
        """Return all training `rows`, after any preprocessing that `compute_loss` would repeat in every epoch."""
        return rows


class BatchSource(Protocol):
    """A dataset that is indexed by a tensor of row indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, row_indices: Tensor) -> Batch: ...


class DeviceBatchSource:
    """Keeps arrays on the training device, so that a batch is one gather, with no data loader or transfer."""

    def __init__(self, arrays: Mapping[str, Floats], device: str) -> None:
        self.tensors: Batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, row_indices: Tensor) -> Batch:
        return {name: tensor.index_select(0, row_indices) for name, tensor in self.tensors.items()}
