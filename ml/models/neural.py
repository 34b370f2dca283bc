"""Base class of the neural models: training, batch-invariant inference, and storage of weights as safetensors."""

import hashlib
import zlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from purgeline.ml.arrays import MICROSECONDS_PER_DAY, Floats, Ints
from purgeline.ml.hardware import choose_device
from purgeline.ml.models.contract import ArrayModel, Examples, Inputs
from purgeline.ml.training.config import ExecutionOptions, TrainingConfig
from purgeline.ml.training.epoch_log import SAVED_EPOCH_LOG_PATH, drop_performance_metrics, write_epoch_log

if TYPE_CHECKING:
    from purgeline.ml.training.network import BatchSource, TrainableNetwork

WEIGHT_KEY_PREFIX = "network."


class NeuralModel(ArrayModel):
    """A model backed by a torch network. Subclasses define its preprocessing, architecture, inputs and targets."""

    params: TrainingConfig
    on_device = True
    # `training_log` plus each epoch's resource usage and the epochs of later training stages.
    epoch_log: Sequence[Mapping[str, float]] = ()

    @abstractmethod
    def fit_preprocessing(self, fit: Examples) -> dict[str, Floats]:
        """Return the state that is fitted on `fit` before the network: scalers and the base distribution."""

    @abstractmethod
    def build_network(self) -> "TrainableNetwork":
        """Return an untrained network, whose dimensions follow from `params` and `state`."""

    @abstractmethod
    def build_input_arrays(self, inputs: Inputs) -> dict[str, Floats]:
        """Return the network's input arrays by name, each with one entry per row of `inputs` on its first axis."""

    @abstractmethod
    def build_targets(self, examples: Examples) -> dict[str, Floats]:
        """Return the additional arrays that the loss reads from `examples`, such as targets and sample weights."""

    def build_batch_source(self, inputs: Inputs, arrays: dict[str, Floats], device: str) -> "BatchSource":
        """Return the source of batches on `device`. A subclass may add inputs that are too large for `arrays`."""
        from purgeline.ml.training.network import DeviceBatchSource

        return DeviceBatchSource(arrays, device)

    def initialize_network(self, fit: Examples) -> "TrainableNetwork":
        """Return the network in its initial state for training on `fit`."""
        return self.build_network()

    def get_execution_options(self, device: str, row_count: int) -> ExecutionOptions:
        """Return the precision, compilation and micro-batch options for training on `row_count` rows on `device`."""
        return ExecutionOptions()

    def get_inference_batch_size(self, device: str) -> int:
        """Return the fixed inference batch size on `device`. Predicting a single row costs one full batch."""
        return 512

    def fit(self, fit: Examples, stop: Examples) -> None:
        import torch

        self.state = self.fit_preprocessing(fit)
        torch.manual_seed(self.task.seed)
        self.train(self.initialize_network(fit), fit, stop, self.params)
        self.training_log = [drop_performance_metrics(epoch) for epoch in self.epoch_log]

    def train(
        self,
        network: "TrainableNetwork",
        fit: Examples,
        stop: Examples | None,
        schedule: TrainingConfig,
        stage: int = 0,
    ) -> None:
        """Train `network` and store its weights in `state`. Each `stage` has its own checkpoints and row order."""
        from purgeline.ml.training.loop import train_network
        from purgeline.ml.training.network import DeviceBatchSource

        def build_source(examples: Examples) -> "BatchSource":
            return self.build_batch_source(
                examples.inputs, self.build_input_arrays(examples.inputs) | self.build_targets(examples), device
            )

        device = choose_device(self.task.device)
        target_checksum = zlib.crc32(fit.target.tobytes())
        stage_directory = (
            self.checkpoint_directory and self.checkpoint_directory / f"stage-{stage}-{target_checksum:08x}"
        )
        fit_source = build_source(fit)
        stop_source = None if stop is None else build_source(stop)
        options = self.get_execution_options(device, len(fit))
        if isinstance(fit_source, DeviceBatchSource):
            fit_source.tensors = network.to(device).preprocess_rows(fit_source.tensors)
        epochs = train_network(
            network, fit_source, stop_source, schedule, device, self.task.seed + stage, stage_directory, options
        )
        renumbered_epochs = (epoch | {"step": self.epoch_log[-1]["step"] + epoch["step"]} for epoch in epochs[1:])
        self.epoch_log = [*self.epoch_log, *renumbered_epochs] if stage else epochs
        self.store_weights(network)

    def store_weights(self, network: "TrainableNetwork") -> None:
        """Copy the weights of `network` into `state`."""
        self.state |= {WEIGHT_KEY_PREFIX + name: weight.cpu().numpy() for name, weight in network.state_dict().items()}

    def save(self, folder: Path) -> None:
        super().save(folder)
        write_epoch_log(folder / SAVED_EPOCH_LOG_PATH, self.epoch_log)

    def load_trained_network(self) -> "TrainableNetwork":
        """Return the network with the weights from `state`, in evaluation mode."""
        import torch

        network = self.build_network()
        weights = {
            name.removeprefix(WEIGHT_KEY_PREFIX): array
            for name, array in self.state.items()
            if name.startswith(WEIGHT_KEY_PREFIX)
        }
        network.load_state_dict({name: torch.from_numpy(weight) for name, weight in weights.items()})
        return network.eval()

    def compute_network_outputs(self, inputs: Inputs) -> Floats:
        """Return the trained network's outputs for `inputs`, computed in float32 at any training precision."""
        import torch

        device = choose_device(self.task.device)
        network = self.load_trained_network().to(device)
        rows = self.build_batch_source(inputs, self.build_input_arrays(inputs), device)
        batches, flat_indices = _assign_batch_positions(inputs, self.get_inference_batch_size(device))
        with torch.inference_mode():
            outputs = torch.cat([network(rows[batch]) for batch in torch.from_numpy(batches).to(device)])
        return np.asarray(outputs.cpu().numpy()[flat_indices], dtype=np.float64)


def compute_recency_weights(inputs: Inputs, half_life: float | None) -> Floats:
    """Return sample weights of shape (rows, 1) that have mean 1 and halve every `half_life` days of age."""
    weight = 0.5 ** ((inputs.origin.max() - inputs.origin[:, None]) / MICROSECONDS_PER_DAY / (half_life or np.inf))
    return np.asarray(weight / weight.mean())


def hash_symbols(inputs: Inputs) -> Ints:
    """Return a 48-bit hash of each row's symbol name, with shape (rows,). A float64 represents it exactly."""
    keys = [int.from_bytes(hashlib.blake2b(name.encode(), digest_size=6).digest()) for name in inputs.symbols]
    return np.array(keys, np.int64)[inputs.symbol]


def _assign_batch_positions(inputs: Inputs, batch_size: int) -> tuple[Ints, Ints]:
    """Return the row indices of each batch (batches, `batch_size`), and each row's flat index in them (rows,).

    Row 0 pads unused positions. Floating-point rounding in the kernels depends on the batch's shape and on the position
    in it. So the shape is fixed, and a row's position is a hash of its symbol and origin: its forecast is bitwise
    independent of the other rows.
    """
    key = (hash_symbols(inputs) + inputs.origin).astype(np.uint64)
    for _ in range(2):
        key = (key ^ (key >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    batch_position = ((key >> 32) % batch_size).astype(np.int64)
    order = np.argsort(batch_position, kind="stable")
    batch_index = np.empty_like(batch_position)
    batch_index[order] = np.arange(len(batch_position)) - np.searchsorted(batch_position[order], batch_position[order])
    batches = np.zeros((batch_index.max(initial=0) + 1, batch_size if len(batch_position) else 0), np.int64)
    batches[batch_index, batch_position] = np.arange(len(batch_position))
    return batches, batch_index * batch_size + batch_position
