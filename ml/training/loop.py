"""The Lightning training loop. Only training imports this module, because Lightning takes seconds to import."""

import logging
import math
import time
import warnings
from pathlib import Path

import lightning
import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from torch import Tensor

from purgeline.ml.errors import ModelError
from purgeline.ml.hardware import get_peak_memory_bytes
from purgeline.ml.memory import retain_freed_memory
from purgeline.ml.training.checkpoints import BEST_CHECKPOINT, LAST_CHECKPOINT, CheckpointStore, TrainingCheckpoint
from purgeline.ml.training.config import ExecutionOptions, TrainingConfig
from purgeline.ml.training.epoch_log import EPOCH_LOG_NAME, write_epoch_log
from purgeline.ml.training.learner import Learner
from purgeline.ml.training.network import BatchSource, TrainableNetwork

_log = logging.getLogger("purgeline")
_LOG_INTERVAL_SECONDS = 60


def train_network(
    network: TrainableNetwork,
    fit_rows: BatchSource,
    stop_rows: BatchSource | None,
    config: TrainingConfig,
    device: str,
    seed: int,
    checkpoint_directory: Path | None = None,
    options: ExecutionOptions | None = None,
) -> list[dict[str, float]]:
    """Train `network` on `fit_rows` in place, and return the epoch log.

    The network ends with the weights of its best epoch on `stop_rows`, counting the untrained weights as epoch 0, or
    with its last weights if `stop_rows` is None. If `checkpoint_directory` is set, checkpoints are written there and
    training resumes from an existing one. Raises `ModelError` if the loss diverges.
    """
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    module = _TrainingModule(
        network, fit_rows, stop_rows, config, device, seed, checkpoint_directory, options or ExecutionOptions()
    )
    if steps := module.resume_or_start():
        # Lightning sees a single epoch of step numbers, so that a fit can resume at any step.
        # A fit is one process. Lightning would otherwise take a SLURM or MPI job's tasks for its own ranks.
        environment = LightningEnvironment()
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, barebones=True, plugins=[environment])
        with warnings.catch_warnings(), retain_freed_memory():
            warnings.filterwarnings("ignore", module="lightning")
            trainer.fit(module, steps)
    network.load_state_dict(module.learner.best_weights or module.learner.evaluation_network.state_dict())
    return module.epochs


class _TrainingModule(lightning.LightningModule):
    def __init__(
        self,
        network: TrainableNetwork,
        fit_rows: BatchSource,
        stop_rows: BatchSource | None,
        config: TrainingConfig,
        device: str,
        seed: int,
        checkpoint_directory: Path | None,
        options: ExecutionOptions,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.network = network
        self.fit_rows = fit_rows
        self.stop_rows = stop_rows
        self.config = config
        self.seed = seed
        self.batch_size = config.get_batch_size(len(fit_rows))
        self.steps_per_epoch = max(1, len(fit_rows) // self.batch_size)
        self.learner = Learner(network, config, options, device, config.epochs * self.steps_per_epoch)
        shapes = [tuple(weight.shape) for weight in network.parameters()]
        fit_signature = f"{config.model_dump_json()} {seed} {len(fit_rows)} {len(stop_rows or ())} {shapes}"
        self.checkpoints = CheckpointStore(checkpoint_directory, fit_signature) if checkpoint_directory else None
        self.epochs: list[dict[str, float]] = []
        self.batches: tuple[Tensor, ...] = ()
        self.completed_steps = 0
        self.last_log_time = time.monotonic()

    def resume_or_start(self) -> range:
        """Restore the latest checkpoint, or record epoch 0, and return the steps that remain."""
        if self.checkpoints and (checkpoint := self.checkpoints.load_latest_checkpoint()):
            self.completed_steps = checkpoint.step_count
            self.epochs = checkpoint.epochs
            self.learner.restore_state(checkpoint.tensors)
            _log.info(f"Training resumes after step {self.completed_steps:,} of at most {self.learner.total_steps:,}.")
        else:
            self._record_epoch({"step": 0})
        return range(self.completed_steps, self.completed_steps if self._is_finished() else self.learner.total_steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.learner.optimizer

    def training_step(self, step: int) -> None:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if batch_index == 0 or not self.batches:
            # The row order depends only on the seed and the epoch.
            generator = torch.Generator().manual_seed(self.seed * 100_003 + epoch)
            self.batches = (
                torch.randperm(len(self.fit_rows), generator=generator).to(self.device).split(self.batch_size)
            )
            self.epoch_start = (step, time.perf_counter())
            self.learner.loading_seconds = 0.0
        self.learner.update_weights(step, self.fit_rows, self.batches[batch_index], self.manual_backward)
        self.completed_steps = step + 1
        if batch_index + 1 == self.steps_per_epoch:
            self._end_epoch(epoch + 1)
            self.trainer.should_stop = self._is_finished()
        self._save_checkpoint(LAST_CHECKPOINT, force=self.trainer.should_stop)
        if time.monotonic() > self.last_log_time + _LOG_INTERVAL_SECONDS:
            self.last_log_time = time.monotonic()
            _log.info(f"Training is at step {self.completed_steps:,} of at most {self.learner.total_steps:,}.")

    def _end_epoch(self, epoch: int) -> None:
        loss, norm = (self.learner.epoch_totals / self.steps_per_epoch).tolist()
        self.learner.epoch_totals.zero_()
        if not math.isfinite(loss):
            raise ModelError(
                f"Training diverged in epoch {epoch} (loss={loss}). "
                f"Lower `learning_rate`, which is {self.config.learning_rate}."
            )
        step_count = self.completed_steps - self.epoch_start[0]
        seconds = time.perf_counter() - self.epoch_start[1]
        performance_metrics = {
            "rows_per_second": step_count * len(self.batches[0]) / seconds,
            "loader_share": self.learner.loading_seconds / seconds,
            "memory_bytes": get_peak_memory_bytes(self.learner.device),
        }
        self._record_epoch({"step": epoch, "fit_loss": loss, "gradient_norm": norm} | performance_metrics)

    def _record_epoch(self, entry: dict[str, float]) -> None:
        self.epochs.append(entry)
        if self.stop_rows is not None:
            entry["stop_loss"] = self.learner.compute_validation_loss(self.stop_rows)
            if self._get_best_epoch() is entry:
                self.learner.record_best_weights()
                self._save_checkpoint(BEST_CHECKPOINT)
        if self.checkpoints:
            write_epoch_log(self.checkpoints.directory / EPOCH_LOG_NAME, self.epochs)

    def _get_best_epoch(self) -> dict[str, float]:
        return min(self.epochs, key=lambda entry: entry["stop_loss"])

    def _is_finished(self) -> bool:
        epochs_since_best = 0 if self.stop_rows is None else self.epochs[-1]["step"] - self._get_best_epoch()["step"]
        return self.completed_steps == self.learner.total_steps or epochs_since_best >= self.config.patience

    def _save_checkpoint(self, name: str, force: bool = False) -> None:
        if self.checkpoints and (force or self.checkpoints.is_due(name)):
            self.checkpoints.write_checkpoint(
                name, TrainingCheckpoint(self.completed_steps, self.epochs, self.learner.export_state())
            )
