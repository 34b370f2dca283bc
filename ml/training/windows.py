"""Windows of past bars, gathered by index on the training device and never materialised in full."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from purgeline.ml.models.sequences import Branch
from purgeline.ml.training.network import Batch, BatchSource


class WindowBatchSource:
    """Adds each branch's raw windows (rows, length, names) to a batch, under the branch's name."""

    def __init__(self, rows: BatchSource, branches: Mapping[str, Branch], device: str) -> None:
        self.rows = rows
        self.branches = {}
        for name, branch in branches.items():
            last = branch.end.max(initial=branch.length)
            first = branch.end.min(initial=last) - branch.length
            values = np.require(branch.values[first:last], np.float32, ["C", "W"])
            parts = values, branch.end - first, np.arange(-branch.length, 0)
            self.branches[name] = [torch.from_numpy(part).to(device) for part in parts]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row_indices: Tensor) -> Batch:
        batch = dict(self.rows[row_indices])
        for name, (values, end, offsets) in self.branches.items():
            positions = end.index_select(0, row_indices)[:, None] + offsets
            batch[name] = values.index_select(0, positions.flatten()).unflatten(0, positions.shape)
        return batch
