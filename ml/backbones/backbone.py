"""The base class of frozen backbones, and the reader of their safetensors weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import Precision

if TYPE_CHECKING:
    from torch import Tensor

_MAX_NARROW_WIDTH = 512


class Backbone(ABC):
    """A frozen encoder that maps each patch of a window to a token, independently of all other windows.

    Windows are float32 (windows, variates, points), with NaN for missing values. The first variate is embedded and
    forecast, and the others are covariates. `levels` are the quantile levels of the backbone's native forecast, if it
    has one.
    """

    # The last date that the pretraining data can contain, or the release date if the authors publish none.
    pretrained_until: ClassVar[date]
    is_multivariate: ClassVar[bool] = True
    # Seeds the digest of each embedded window. Replace it with any new string when the tokens change.
    behavior_id: ClassVar[str]
    width: int
    patch_size: int
    levels: tuple[float, ...] = ()

    def __init__(self, model_directory: Path, device: str, precision: Precision) -> None:
        self.device = device
        self.precision = precision

    @property
    def batch_size(self) -> int:
        """The windows per batch. On a CPU one live window costs a full batch, so wide backbones use smaller ones."""
        return (64 if self.width <= _MAX_NARROW_WIDTH else 32) if self.device == "cpu" else 512

    @abstractmethod
    def encode(self, batch: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return the tokens (batch, points / patch_size, width) and next-point quantiles (batch, levels) of `batch`."""

    def forecast_batch(self, batch: "Tensor", step_count: int) -> "Tensor":
        """Return the forecast quantiles (batch, step_count, levels) for `batch` (batch, points).

        The result has fewer steps if one forward pass cannot cover `step_count`.
        """
        raise NotImplementedError

    def embed(self, windows: Floats) -> tuple[Floats, Floats]:
        """Apply `encode` to any number of `windows`, and return float16 tokens and float32 quantiles.

        Raises `ModelError` if a token is not finite.
        """
        tokens = np.empty((len(windows), windows.shape[-1] // self.patch_size, self.width), np.float16)
        quantiles = np.empty((len(windows), len(self.levels)), np.float32)
        for rows, row_count, (hidden, forecast) in self._run_in_batches(self.encode, windows):
            tokens[rows] = hidden[:row_count].half().cpu().numpy()
            quantiles[rows] = forecast[:row_count].float().cpu().numpy()
        if not np.isfinite(tokens).all():
            raise ModelError("The backbone returned tokens that are not finite in float16. Check its weights.")
        return tokens, quantiles

    def forecast_windows(self, windows: Floats, step_count: int) -> Floats:
        """Apply `forecast_batch` to any number of `windows`. Steps beyond the backbone's horizon repeat its last."""
        quantiles = np.empty((len(windows), step_count, len(self.levels)), np.float32)
        for rows, row_count, batch_quantiles in self._run_in_batches(
            partial(self.forecast_batch, step_count=step_count), windows
        ):
            quantiles[rows] = (
                batch_quantiles[:row_count]
                .float()
                .cpu()
                .numpy()[:, np.minimum(np.arange(step_count), batch_quantiles.shape[1] - 1)]
            )
        return quantiles

    def _run_in_batches[Result](
        self, process_batch: Callable[["Tensor"], Result], windows: Floats
    ) -> Iterator[tuple[slice, int, Result]]:
        """Yield the row slice, the row count and the result of `process_batch` for each batch of `windows`.

        The last batch is padded, so every call has the same shape. Kernels are selected by shape, so this makes a
        window's result bitwise identical in every export.
        """
        import torch

        batch_size = self.batch_size
        for start in range(0, len(windows), batch_size):
            batch = torch.from_numpy(windows[np.minimum(np.arange(start, start + batch_size), len(windows) - 1)])
            with torch.inference_mode():
                result = process_batch(batch.to(self.device))
            yield slice(start, start + batch_size), min(batch_size, len(windows) - start), result


def read_weights(model_directory: Path, device: str) -> dict[str, "Tensor"]:
    """Return the float32 tensors in `model_directory`, moved to `device`.

    Reads `model.safetensors` if it exists, and otherwise all safetensors files as shards. Raises `ModelError` if two
    shards contain the same tensor name.
    """
    from safetensors.torch import load_file

    weights: dict[str, Tensor] = {}
    for path in list(model_directory.glob("model.safetensors")) or sorted(model_directory.glob("*.safetensors")):
        shard = load_file(path)
        if duplicate_names := shard.keys() & weights.keys():
            raise ModelError(
                f"The tensor `{min(duplicate_names)}` is in {path.name} and in another file of {model_directory}. "
                "Keep only one model in that directory."
            )
        weights |= {name: weight.float().to(device) for name, weight in shard.items()}
    return weights
