"""Benchmark a Chronos backbone's encoding alone, without the embedding store.

    python benchmarks/backbone_encoding.py amazon/chronos-bolt-tiny [--device cuda] [--windows 20000]

On a CPU, the baseline is the same network on torch's public `linear`, which shows what the private oneDNN operators
gain. On a GPU, it is the stock `embed` at the best of three batch sizes. It needs neither Dagster nor Polars.
"""

import argparse
import time
from pathlib import Path
from unittest.mock import patch

import harness
import numpy as np
import torch

from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.backbones.registry import detect_backbone_class
from purgeline.ml.hardware import choose_device, get_fastest_precision

COMPARED_WINDOWS = 256


def time_embedding(embed, windows: np.ndarray) -> tuple[float, np.ndarray]:
    embed(windows[:1024])
    started = time.perf_counter()
    tokens = embed(windows)
    return time.perf_counter() - started, tokens[:COMPARED_WINDOWS].astype(np.float32)


def measure_purgeline(directory: Path, device: str, windows: np.ndarray, is_packed: bool) -> tuple[float, np.ndarray]:
    with patch.object(torch.backends.mkldnn, "is_available", lambda: is_packed):
        backbone = detect_backbone_class(directory)(directory, device, get_fastest_precision(device))
        return time_embedding(lambda rows: backbone.embed(rows)[0], windows)


def measure_stock_pipeline(directory: Path, device: str, windows: np.ndarray) -> tuple[float, np.ndarray]:
    from chronos import BaseChronosPipeline, Chronos2Pipeline

    pipeline = BaseChronosPipeline.from_pretrained(directory, device_map=device)

    def measure(batch_size: int) -> tuple[float, np.ndarray]:
        def embed(rows: np.ndarray) -> np.ndarray:
            if isinstance(pipeline, Chronos2Pipeline):
                return torch.cat(pipeline.embed(torch.from_numpy(rows), batch_size)[0]).half().numpy()
            batches = torch.from_numpy(rows[:, 0]).split(batch_size)
            return torch.cat([pipeline.embed(batch)[0].half() for batch in batches]).numpy()

        return time_embedding(embed, windows)

    return min(map(measure, (256, 1024, 4096)), key=lambda result: result[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backbone")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--windows", type=int, default=2048)
    options = parser.parse_args()
    directory = BackboneHub(Path()).folder(options.backbone, None)
    device = choose_device(options.device)
    windows = 30 * np.random.default_rng(0).standard_t(4, (options.windows, 1, 480)).astype(np.float32)

    measurement = harness.run_isolated(measure_purgeline, directory, device, windows, True)
    if device == "cpu":
        baseline_name, target = "torch's public `linear`", 1
        baseline = harness.run_isolated(measure_purgeline, directory, device, windows, False)
    else:
        baseline_name, target = "stock `embed`", 4
        baseline = harness.run_isolated(measure_stock_pipeline, directory, device, windows)
    tokens = measurement.output
    expected = baseline.output[:, : tokens.shape[1]]
    norms = np.linalg.norm(tokens, axis=-1) * np.linalg.norm(expected, axis=-1)
    cosine = ((tokens * expected).sum(axis=-1) / norms).mean(axis=-1).min()
    workload = f"Encoding, {options.backbone}, {len(windows):,} windows, {device} in {get_fastest_precision(device)}"
    agreement = f"cosine {cosine:.4f} in the worst of {len(tokens)} windows"
    harness.report_comparison(workload, baseline_name, target, measurement, baseline, agreement, cosine >= 0.998)


if __name__ == "__main__":
    main()
