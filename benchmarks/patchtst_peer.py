"""neuralforecast's PatchTST on the 1-minute task, at a given size. It runs in neuralforecast's own environment.

    python benchmarks/patchtst_peer.py PARAMETERS LAYERS all|body BATCH STEPS

Its width gives the parameter count nearest to PARAMETERS, counting all of them or those outside its flattening head.
It trains in float32 and in bfloat16, and the faster time is reported.
"""

import json
import logging
import sys
import time

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss
from neuralforecast.models import PatchTST
from pytorch_lightning import Callback

WARM_UP_STEPS = 2
HEADS = 4


class BatchTimer(Callback):
    end_times: list[float] = []  # noqa: RUF012 (the model is copied before it is fitted)

    def on_train_batch_end(self, *arguments: object) -> None:
        self.end_times.append(time.perf_counter())


def main(parameter_count: int, layer_count: int, count_scope: str, batch_size: int, step_count: int) -> None:
    def create_model(width: int, precision: str = "32-true") -> PatchTST:
        return PatchTST(
            h=60,
            input_size=390,
            patch_len=5,
            stride=5,
            hidden_size=width,
            linear_hidden_size=4 * width,
            encoder_layers=layer_count,
            n_heads=HEADS,
            dropout=0,
            fc_dropout=0,
            res_attention=False,
            loss=DistributionLoss("StudentT"),
            batch_size=1,
            windows_batch_size=batch_size,
            step_size=15,
            max_steps=WARM_UP_STEPS + step_count,
            precision=precision,
            callbacks=[BatchTimer()],
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=False,
        )

    def count_parameters(width: int) -> int:
        weights = create_model(width).named_parameters()
        return sum(weight.numel() for name, weight in weights if count_scope == "all" or ".head." not in name)

    logging.disable(logging.WARNING)
    width = min(range(32, 400, 8), key=lambda width: abs(count_parameters(width) - parameter_count))
    returns = np.random.default_rng(0).standard_t(5, 450 + 15 * batch_size * step_count)
    series = pd.DataFrame({"unique_id": "A", "ds": np.arange(len(returns)), "y": returns})
    seconds = []
    for precision in ("32-true", "bf16-mixed"):
        NeuralForecast([create_model(width, precision)], freq=1).fit(series)
        seconds.append(BatchTimer.end_times[-1] - BatchTimer.end_times[-1 - step_count])
    print(json.dumps([min(seconds), count_parameters(width)]))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
