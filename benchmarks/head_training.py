"""Benchmark one training epoch of a quantile head against float16 tokens in RAM behind a DataLoader.

python benchmarks/head_training.py                    # pooled on the CPU, and attention on a GPU if there is one
python benchmarks/head_training.py --head attention --device cpu --rows 4096

Each row has 90 tokens of width 768, or 138 KB, held once on disk and once in memory. Rows repeat the tokens of the
first `--distinct`, to save both. The baseline pools them in every batch; Purgeline reads the means that the store
precomputed. It has the same dependencies as mrpt_training.py, but attention on a CPU needs psutil too.
"""

import argparse
import os
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch
from baseline_training import report_training, summarize_epoch_logs, train_baseline

from purgeline.ml.backbones.tokens import Tokens, write_tokens
from purgeline.ml.models.contract import Examples, Inputs, Task
from purgeline.ml.models.quantile.head import QuantileHeadModel
from purgeline.ml.models.quantile.head_params import HeadParams
from purgeline.ml.training.network import Batch, TrainableNetwork

SCALES = (1, 4, 16)
PATCHES = 30
WIDTH = 768
HORIZONS = (1, 4, 16)
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
CHUNK_SIZE = 256
STOP_ROWS = 1024
DEFAULT_DEVICES = {"pooled": "cpu", "attention": "cuda"}


def build_stored_examples(directory: Path, row_count: int, distinct_count: int, seed: int) -> Examples:
    """Write tokens to `directory`, and return examples of normal returns whose log scale is encoded in them."""
    rng = np.random.default_rng(seed)
    window_count = distinct_count * len(SCALES)
    level = rng.normal(0, 0.5, distinct_count)
    noise = rng.standard_normal((4 * CHUNK_SIZE, PATCHES, WIDTH), np.float32)

    def generate_chunks():
        for levels in np.array_split(level.repeat(len(SCALES)), -(-window_count // CHUNK_SIZE)):
            tokens = noise[rng.integers(len(noise), size=len(levels))]
            tokens[..., :64] += levels[:, None, None]
            yield tokens.astype(np.float16), np.zeros((len(levels), 0), np.float32)

    directory.mkdir()
    write_tokens(directory, window_count, (), generate_chunks())
    windows = np.resize(np.arange(window_count), (row_count, len(SCALES)))
    level = np.resize(level, row_count)
    tokens = Tokens(
        (directory,), np.zeros(row_count, int), windows, windows, np.ones((row_count, 3, 2), np.float32), SCALES
    )
    names = tuple("abcdefghijkl")
    features = rng.standard_normal((row_count, 12), np.float32)
    inputs = Inputs(("A",), np.zeros(row_count, int), 900_000_000 * np.arange(row_count), names, features, tokens)
    return Examples(
        inputs, np.exp(level)[:, None] * np.sqrt(HORIZONS) * rng.standard_normal((row_count, len(HORIZONS)))
    )


class InMemoryTokenDataset(torch.utils.data.Dataset):
    def __init__(self, model: QuantileHeadModel, examples: Examples) -> None:
        distinct_count = len(np.unique(examples.inputs.tokens.window_indices[:, 0]))
        self.tokens = torch.from_numpy(examples.inputs.tokens[:distinct_count].load_tokens()).unflatten(
            1, (len(SCALES), PATCHES)
        )
        arrays = model.build_input_arrays(examples.inputs) | model.build_targets(examples)
        self.tensors = {name: torch.from_numpy(values) for name, values in arrays.items() if name != "tokens"}

    def __len__(self) -> int:
        return len(self.tensors["target"])

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return {name: tensor[row] for name, tensor in self.tensors.items()} | {
            "tokens": self.tokens[row % len(self.tokens)]
        }


class TokenPoolingNetwork(TrainableNetwork):
    def __init__(self, head: TrainableNetwork) -> None:
        super().__init__()
        self.head = head

    def compute_loss(self, batch: Batch) -> torch.Tensor:
        return self.head.compute_loss({**batch, "tokens": batch["tokens"].mean(2).flatten(1)})


def create_model(head: str, device: str, seed: int) -> QuantileHeadModel:
    params = HeadParams(tokens=True, readout="mean" if head == "pooled" else "attention", epochs=2)
    return QuantileHeadModel(params, Task("return", "return", HORIZONS, LEVELS, seed=seed, device=device))


def measure_purgeline(
    head: str, device: str, seed_count: int, fit: Examples, stop: Examples
) -> tuple[float, list[float]]:
    models = [create_model(head, device, seed) for seed in range(seed_count)]
    for model in models:
        with tempfile.TemporaryDirectory() as directory:
            model.checkpoint_directory = Path(directory)
            model.fit(fit, stop)
    return summarize_epoch_logs([model.epoch_log for model in models], len(fit))


def measure_baseline(
    head: str, device: str, seed_count: int, fit: Examples, stop: Examples
) -> tuple[float, list[float]]:
    model = create_model(head, device, 0)
    epoch_logs = []
    worker_count = 0 if device == "cpu" else min(8, os.cpu_count())
    model.state = model.fit_preprocessing(fit)
    datasets = InMemoryTokenDataset(model, fit), InMemoryTokenDataset(model, stop)
    for seed in range(seed_count):
        torch.manual_seed(seed)
        network = TokenPoolingNetwork(model.build_network()) if head == "pooled" else model.build_network()
        epoch_logs.append(train_baseline(network, *datasets, model.params, device, worker_count))
    return summarize_epoch_logs(epoch_logs, len(fit))


def compare_training(options: argparse.Namespace, head: str, device: str) -> None:
    row_count = options.rows or (65_536 if device == "cpu" else 126_815)
    distinct_count = min(row_count, options.distinct or (4096 if device == "cpu" else row_count))
    workload = f"{head.capitalize()} head, {'CPU' if device == 'cpu' else 'GPU'}, an epoch of {row_count:,} x 90 x 768"
    report_cells = workload, "float16 in RAM with a DataLoader", 20 if head == "pooled" else 10
    if device == "cuda" and not torch.cuda.is_available():
        harness.report_not_measured(*report_cells, "no GPU")
        return
    with tempfile.TemporaryDirectory() as scratch_directory:
        data = (
            build_stored_examples(Path(scratch_directory, "fit"), row_count, distinct_count, 0),
            build_stored_examples(Path(scratch_directory, "stop"), STOP_ROWS, STOP_ROWS, 1),
        )
        report_training(
            *report_cells,
            *(
                harness.run_isolated(implementation, head, device, options.seeds, *data)
                for implementation in (measure_purgeline, measure_baseline)
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--head", choices=DEFAULT_DEVICES)
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--distinct", type=int)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    for head in [options.head] if options.head else DEFAULT_DEVICES:
        compare_training(options, head, options.device or DEFAULT_DEVICES[head])


if __name__ == "__main__":
    main()
