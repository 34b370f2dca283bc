"""Measure how much a window's tokens depend on the rest of its batch, compared with the stock pipeline.

python benchmarks/backbone.py amazon/chronos-2
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from chronos import BaseChronosPipeline

from purgeline.ml.backbones.chronos import ChronosBackbone
from purgeline.ml.backbones.hub import BackboneHub
from purgeline.ml.backbones.registry import detect_backbone_class
from purgeline.ml.hardware import choose_device, get_fastest_precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    directory = BackboneHub(Path()).folder(arguments.backbone, None)
    device = choose_device(arguments.device)
    backbone = detect_backbone_class(directory)(directory, device, get_fastest_precision(device))
    windows = 30 * np.random.default_rng(0).standard_t(4, (8, 1, 480)).astype(np.float32)
    windows[0, :, 100:140] = np.nan

    unbatched = backbone.embed(windows[:1])[0][0].astype(np.float32)
    tokens = backbone.embed(windows)[0]
    print(f"A window with a gap, in a batch against alone: {np.abs(tokens[0] - unbatched).max():.2g}")
    if isinstance(backbone, ChronosBackbone):
        stock_pipeline = BaseChronosPipeline.from_pretrained(directory)
        context = torch.from_numpy(windows if backbone.is_multivariate else windows[:, 0])
        batched, single = (
            stock_pipeline.embed(context[:batch_size])[0][0].squeeze(0)[: len(unbatched)].numpy()
            for batch_size in (8, 1)
        )
        print(f"The same with stock `embed`: {np.abs(batched - single).max():.2g}")
        print(f"Ours against stock, both alone: {np.abs(unbatched - single).max():.2g}")


if __name__ == "__main__":
    main()
