"""Benchmark the embedding export against the stock Chronos `embed` on the same distinct windows.

    python benchmarks/embedding_export.py amazon/chronos-2 --days 6

Purgeline's time is the asset's full build: windows, digests, tokens, files and hashes. The baseline gets the windows,
runs at the best of three batch sizes, and writes its tokens as float16. Loading the weights is not timed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.preview_context import PreviewContext
from purgeline.assets.steps.inputs.step_records import EmbeddingsNotes
from purgeline.ml.backbones.tokens import TOKENS_ARRAY, open_token_array
from purgeline.ml.hardware import choose_device
from purgeline.warehouse.simulation.market import Market, write_market
from purgeline.workspace.graph import WorkspaceGraph

WARM_UP_DAYS = 91
WORKSPACE = """\
datasets:
  simulated: {{files: data/*.parquet, interval: 15m, simulated: true}}
studies:
  lab: {{recipe: quantile-lab, dataset: simulated, models: [location-scale-tokens], stride: 1, backbone: {backbone}}}
"""


def measure_purgeline(root: Path) -> tuple[float, tuple[np.ndarray, np.ndarray, str]]:
    """Time the build of the last month's block, whose windows are all full."""
    graph = WorkspaceGraph(root)
    step = graph.get_study_steps("lab").tables.embeddings
    context = PreviewContext(root, "benchmark", graph.context.hub)
    assert step
    for parent in lifecycle.sort_topologically(step.parents):
        context.update_step(parent)
    plan = list(step.plan(context))[-1]
    started = time.perf_counter()
    (block,) = context.build_blocks(step, [plan])
    seconds = time.perf_counter() - started
    tokens = open_token_array(context.store.get_block_directory(block.fingerprint), TOKENS_ARRAY)
    return seconds, (
        np.array(tokens),
        step._extract_windows(context, plan)[1],
        EmbeddingsNotes.from_block(block).precision,
    )


def measure_stock_pipeline(backbone: str, windows: np.ndarray, root: Path) -> tuple[float, np.ndarray]:
    import torch
    from chronos import BaseChronosPipeline, Chronos2Pipeline

    pipeline = BaseChronosPipeline.from_pretrained(backbone, device_map=choose_device("auto"))
    context = torch.from_numpy(windows if isinstance(pipeline, Chronos2Pipeline) else windows[:, 0])

    def export_tokens(rows: torch.Tensor, batch_size: int) -> tuple[float, np.ndarray]:
        started = time.perf_counter()
        embeddings = [
            embedding.reshape(-1, embedding.shape[-1])
            for batch in rows.split(batch_size)
            for embedding in pipeline.embed(batch)[0]
        ]
        np.save(root / "stock.npy", tokens := torch.stack(embeddings).half().numpy())
        return time.perf_counter() - started, tokens

    export_tokens(context[:16], 16)
    return export_tokens(
        context, min((16, 64, 256), key=lambda batch_size: export_tokens(context[:256], batch_size)[0])
    )


def compare_exports(backbone: str, days: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_market(Market(symbols=1, days=WARM_UP_DAYS + days, outages=0), root / "data")
        (root / "purgeline.yaml").write_text(WORKSPACE.format(backbone=backbone), encoding="utf-8")
        measurement = harness.run_isolated(measure_purgeline, root)
        tokens, windows, precision = measurement.output
        baseline = harness.run_isolated(measure_stock_pipeline, backbone, windows, root)
    exported_tokens = tokens.astype(np.float32)
    baseline_tokens = baseline.output[:, : tokens.shape[1]].astype(np.float32)
    cosine = (
        (
            (exported_tokens * baseline_tokens).sum(-1)
            / np.linalg.norm(exported_tokens, axis=-1)
            / np.linalg.norm(baseline_tokens, axis=-1)
        )
        .mean(-1)
        .min()
    )
    workload = f"Embedding export, {backbone}, {len(windows):,} windows, {choose_device('auto')} in {precision}"
    harness.report_comparison(
        workload, "stock `embed`", 4, measurement, baseline, f"cosine {cosine:.4f} in the worst window", cosine >= 0.998
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backbone", nargs="?")
    parser.add_argument("--days", type=int, choices=range(1, 31), default=6, metavar="1..30")
    options = parser.parse_args()
    defaults = {"amazon/chronos-2": 4, "amazon/chronos-bolt-small": 20, "amazon/chronos-bolt-tiny": 30}
    for name, day_count in ({options.backbone: options.days} if options.backbone else defaults).items():
        compare_exports(name, day_count)
    if choose_device("auto") == "cpu":
        harness.report_not_measured("Embedding export, GPU", "stock `embed`", 4, "no GPU")
