"""The baseline of the training benchmarks: a standard eager PyTorch loop over a DataLoader."""

import time
from collections.abc import Mapping, Sequence

import harness
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from purgeline.ml.networks.dropout import FastDropout
from purgeline.ml.training.config import TrainingConfig
from purgeline.ml.training.network import TrainableNetwork

# Two seeds can agree by chance, so the noise is assumed to be at least this fraction of the loss.
MIN_RELATIVE_NOISE = 0.005


def train_baseline(
    network: TrainableNetwork,
    fit: Dataset,
    stop: Dataset,
    schedule: TrainingConfig,
    device: str,
    worker_count: int,
    use_bfloat16: bool = False,
) -> list[dict[str, float]]:
    """Train `network` with Purgeline's optimiser, learning rates and batch size, but torch's own dropout.

    Returns the throughput and the stop loss of each epoch.
    """
    for module in network.modules():
        if isinstance(module, FastDropout):
            module.__class__ = torch.nn.Dropout
    batch_size = schedule.get_batch_size(len(fit))
    pin_memory = device == "cuda"
    worker_options = (
        {"num_workers": worker_count, "persistent_workers": True, "multiprocessing_context": "fork"}
        if worker_count
        else {}
    )
    batches = DataLoader(fit, batch_size, shuffle=True, drop_last=True, pin_memory=pin_memory, **worker_options)
    stop_batches = DataLoader(stop, batch_size)
    weights = list(network.to(device).parameters())
    optimizer = torch.optim.AdamW(weights, betas=schedule.betas, weight_decay=schedule.weight_decay)

    def compute_loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
            return network.compute_loss(
                {name: tensor.to(device, non_blocking=pin_memory) for name, tensor in batch.items()}
            )

    epoch_log = []
    for epoch in range(schedule.epochs):
        network.train()
        start = time.perf_counter()
        for step, batch in enumerate(batches, epoch * len(batches)):
            optimizer.param_groups[0]["lr"] = schedule.get_learning_rate(step, schedule.epochs * len(batches))
            optimizer.zero_grad()
            loss = compute_loss(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, schedule.clip)
            optimizer.step()
            loss.item()
        seconds = time.perf_counter() - start
        network.eval()
        with torch.no_grad():
            total = sum(len(batch["target"]) * compute_loss(batch).item() for batch in stop_batches)
        epoch_log.append({"rows_per_second": batch_size * len(batches) / seconds, "stop_loss": total / len(stop)})
    return epoch_log


def summarize_epoch_logs(
    epoch_logs: Sequence[Sequence[Mapping[str, float]]], row_count: int
) -> tuple[float, list[float]]:
    """Return the fastest epoch's seconds and each seed's stop loss, from `epoch_logs` (one per seed).

    Only final epochs are used, which excludes compilation and worker start-up.
    """
    return min(row_count / log[-1]["rows_per_second"] for log in epoch_logs), [
        log[-1]["stop_loss"] for log in epoch_logs
    ]


def report_training(
    workload: str,
    baseline_name: str,
    target_speedup: float,
    measurement: harness.Measurement,
    baseline: harness.Measurement,
) -> None:
    """Print the table row. The mean stop losses match if they differ by at most the baseline's range over seeds."""
    mean_loss = np.mean(measurement.output)
    baseline_loss = np.mean(baseline.output)
    noise = max(np.ptp(baseline.output), MIN_RELATIVE_NOISE * baseline_loss)
    comparison = f"stop loss {mean_loss:.4f} and {baseline_loss:.4f}; seeds differ by {np.ptp(baseline.output):.4f}"
    harness.report_comparison(
        workload,
        baseline_name,
        target_speedup,
        measurement,
        baseline,
        comparison,
        abs(mean_loss - baseline_loss) <= noise,
    )
