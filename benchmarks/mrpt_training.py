"""Benchmark MRPT training against the model card's recipe: float32, eager, a DataLoader, stock attention.

python benchmarks/mrpt_training.py                    # `small` on the CPU, and `base` on a GPU if there is one
python benchmarks/mrpt_training.py --preset spec --device cuda --rows 32768 --batch 256 --seeds 3

It needs only torch, Lightning, safetensors, NumPy, SciPy and pydantic. From a checkout that is not installed, run
`make tree` and set PYTHONPATH=.tree.
"""

import argparse
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import harness
import numpy as np
import torch
from baseline_training import report_training, summarize_epoch_logs, train_baseline
from torch.utils.flop_counter import FlopCounterMode

from purgeline.ml.hardware import can_compile, get_peak_memory_bytes
from purgeline.ml.models.contract import Examples, Inputs, Task
from purgeline.ml.models.mrpt.mrpt import MrptModel
from purgeline.ml.models.mrpt.params import PRESETS, MrptParams
from purgeline.ml.models.paths.inputs import GLOBAL_FEATURE_NAMES
from purgeline.ml.models.sequences import BRANCHES, LOG_RETURN_COLUMNS, Branch
from purgeline.ml.networks.paths import transformer

COLUMNS = (*LOG_RETURN_COLUMNS, "elapsed", "missing", "day_sin", "day_cos", "relative_volume", *"abcd")
BARS_PER_DAY = 390
STEPS = 60
STRIDE = 15
# Dense bfloat16 teraflops, by the first key that occurs in the GPU's name.
PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def simulate_examples(row_count: int, seed: int) -> Examples:
    """Return `row_count` examples of Student-t returns with a drifting, seasonal scale and a few missing bars."""
    rng = np.random.default_rng(seed)
    warm_up_bars = max(bucket * length for bucket, length in BRANCHES.values())
    minute = np.arange(warm_up_bars + 30 * (row_count * STRIDE // 30 + 3))
    origins = warm_up_bars + STRIDE * np.arange(row_count)
    level = 0.5 * np.sin(minute / 170 + rng.uniform(0, 7)) + np.exp(-(minute % BARS_PER_DAY) / 30)
    returns = 5e-4 * np.exp(level) * rng.standard_t(5, len(minute))
    sequences = {}
    for name, (bucket, length) in BRANCHES.items():
        buckets = returns.reshape(-1, bucket)
        values = rng.standard_normal((len(buckets), len(COLUMNS)), np.float32)
        values[:, 0] = buckets.sum(1)
        values[:, 1:6] = np.sqrt((buckets**2).sum(1))[:, None]
        values[:, 6:8] = 0
        phase = 2 * np.pi * bucket * np.arange(1, len(values) + 1) / BARS_PER_DAY
        values[:, 8] = np.sin(phase)
        values[:, 9] = np.cos(phase)
        values[rng.random(len(values)) < 0.02] = np.nan
        sequences[name] = Branch(COLUMNS, values, origins // bucket, length, bucket)
    names = (*GLOBAL_FEATURE_NAMES, "bars_since_open", "bars_to_close")
    features = np.zeros((row_count, len(names)), np.float32)
    squares = np.cumsum(returns**2)
    features[:, 0] = np.log((squares[origins - 1] - squares[origins - 1 - BARS_PER_DAY]) / BARS_PER_DAY) / 2
    features[:, -2] = origins % BARS_PER_DAY
    features[:, -1] = BARS_PER_DAY - origins % BARS_PER_DAY
    inputs = Inputs(("A",), np.zeros(row_count, int), 60_000_000 * origins, names, features, sequences=sequences)
    return Examples(inputs, returns[origins[:, None] + np.arange(STEPS)])


class WindowDataset(torch.utils.data.Dataset):
    """A dataset that slices each row's windows from in-memory arrays."""

    def __init__(self, model: MrptModel, examples: Examples) -> None:
        self.arrays = model.build_input_arrays(examples.inputs) | model.build_targets(examples)
        self.branches = {name: examples.inputs.sequences[name] for name in model.branches}

    def __len__(self) -> int:
        return len(self.arrays["target"])

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        windows = {
            name: branch.values[branch.end[row] - branch.length : branch.end[row]]
            for name, branch in self.branches.items()
        }
        return {name: values[row] for name, values in self.arrays.items()} | windows


def compute_stock_attention(query, key, value, bias, scale):
    mask = None if bias is None else bias == 0
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def count_flops_per_row(model: MrptModel, examples: Examples) -> int:
    """Count the FLOPs of one row's matrix products, forward and backward.

    It runs on the CPU in bfloat16, where attention consists of plain matrix products.
    """
    batch = torch.utils.data.default_collate([WindowDataset(model, examples)[0]])
    with FlopCounterMode(display=False) as counter:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model.build_network().compute_loss(batch)
        loss.backward()
    return counter.get_total_flops()


def create_model_and_data(options: argparse.Namespace, seed: int) -> tuple[MrptModel, Examples, Examples]:
    params = MrptParams(
        preset=options.preset,
        minute_only=options.minute_only,
        dropout=options.dropout,
        compile=options.device == "cuda" and can_compile("cuda") if options.compile is None else options.compile,
        epochs=2,
        batch_size=options.batch,
        learning_rate=3e-4,
        averaging=0,
    )
    model = MrptModel(params, Task("step_return", "step_return", (STEPS,), (0.5,), BARS_PER_DAY, seed, options.device))
    fit = simulate_examples(options.rows, 0)
    model.state = model.fit_preprocessing(fit)
    return model, fit, simulate_examples(max(32, options.rows // 8), 1)


def measure_purgeline(options: argparse.Namespace) -> tuple[float, list[float]]:
    epoch_logs = []
    for seed in range(options.seeds):
        model, fit, stop = create_model_and_data(options, seed)
        with tempfile.TemporaryDirectory() as folder:
            model.checkpoint_directory = Path(folder)
            model.fit(fit, stop)
        epoch_logs.append(model.epoch_log)
    seconds, losses = summarize_epoch_logs(epoch_logs, options.rows)
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    peak = options.peak or next((peak for name, peak in PEAK_TERAFLOPS.items() if name in device_name), None)
    teraflops = options.rows / seconds * count_flops_per_row(model, fit) / 1e12
    utilization = f", or {teraflops / peak:.1%} of its peak" if peak else ""
    speed = f"{options.rows / seconds:,.0f} rows/s in {get_peak_memory_bytes(options.device) / 1e9:.1f} GB"
    print(f"MRPT {options.preset} on the {device_name}: {speed}, {teraflops:.3g} teraflops{utilization}", flush=True)
    return seconds, losses


def measure_baseline(options: argparse.Namespace, use_bfloat16: bool) -> tuple[float, list[float]]:
    epoch_logs = []
    worker_count = 0 if options.device == "cpu" else min(8, os.cpu_count())
    for seed in range(options.seeds):
        model, fit, stop = create_model_and_data(options, seed)
        torch.manual_seed(seed)
        network = model.initialize_network(fit)
        datasets = (WindowDataset(model, fit), WindowDataset(model, stop))
        with patch.object(transformer, "compute_attention", compute_stock_attention):
            epoch_logs.append(
                train_baseline(network, *datasets, model.params, options.device, worker_count, use_bfloat16)
            )
    return summarize_epoch_logs(epoch_logs, options.rows)


def compare_training(options: argparse.Namespace, device: str) -> None:
    on_cpu = device == "cpu"
    options = argparse.Namespace(**vars(options) | {"device": device})
    options.preset = options.preset or ("small" if on_cpu else "base")
    options.rows = options.rows or (160 if on_cpu else 8192)
    workload = f"MRPT `{options.preset}` training, {'CPU' if on_cpu else 'GPU'}, an epoch of {options.rows:,} rows"
    baselines = {"the card's recipe": (False, 2 if on_cpu else 5)}
    if not on_cpu or options.also_bfloat16:
        baselines["the card's recipe in bfloat16"] = True, 1 if on_cpu else 2
    if device == "cuda" and not torch.cuda.is_available():
        for baseline_name, (_, target_speedup) in baselines.items():
            harness.report_not_measured(workload, baseline_name, target_speedup, "no GPU")
        return
    measurement = harness.run_isolated(measure_purgeline, options)
    for baseline_name, (use_bfloat16, target_speedup) in baselines.items():
        report_training(
            workload,
            baseline_name,
            target_speedup,
            measurement,
            harness.run_isolated(measure_baseline, options, use_bfloat16),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS)
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch", type=int, default=128, help="at most; an epoch has 64 steps, or batches of 32")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--minute-only", action="store_true")
    parser.add_argument("--also-bfloat16", action="store_true", help="also run the bfloat16 baseline on a CPU")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="default: as a long fit would")
    parser.add_argument("--peak", type=float, help="the GPU's dense bfloat16 teraflops, if its model is unknown")
    options = parser.parse_args()
    for device in [options.device] if options.device else ["cpu", "cuda"]:
        compare_training(options, device)


if __name__ == "__main__":
    main()
