"""Benchmark the training of the 1-minute MRPT against neuralforecast's PatchTST at equal size.

    python benchmarks/patchtst.py --preset small

Both read 390 bars in patches of 5, and forecast a Student-t for 60 steps, with equal batch sizes and without dropout.
Most of PatchTST's parameters lie in one flattening layer, which costs little, so size is matched with it and without.
"""

import argparse
from pathlib import Path

import harness
from mrpt_training import BARS_PER_DAY, STEPS, simulate_examples

from purgeline.ml.models.contract import Task
from purgeline.ml.models.mrpt.mrpt import MrptModel
from purgeline.ml.models.mrpt.params import PRESETS, MrptParams

BATCH_SIZE = 32
BATCH_COUNT = 24


def measure_purgeline(preset: str) -> tuple[float, int]:
    """Return the second epoch's seconds and the parameter count. The baseline also excludes its warm-up steps."""
    params = MrptParams(preset=preset, minute_only=True, epochs=2, batch_size=BATCH_SIZE, averaging=0)
    model = MrptModel(params, Task("step_return", "step_return", (STEPS,), (0.5,), BARS_PER_DAY))
    model.fit(simulate_examples(BATCH_SIZE * BATCH_COUNT, 0), simulate_examples(BATCH_SIZE, 1))
    parameter_count = sum(weight.numel() for weight in model.build_network().parameters())
    return BATCH_SIZE * BATCH_COUNT / model.epoch_log[-1]["rows_per_second"], parameter_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="small", choices=PRESETS)
    preset = parser.parse_args().preset
    measurement = harness.run_isolated(measure_purgeline, preset)
    shape = PRESETS[preset]
    workload = f"1-minute MRPT `{preset}`, {BATCH_SIZE * BATCH_COUNT} rows of training"
    script = Path(__file__).with_name("patchtst_peer.py")
    for count_scope, baseline_name in (
        ("body", "PatchTST with as many outside its head"),
        ("all", "PatchTST with as many parameters"),
    ):
        if baseline := harness.run_peer_script(
            "neuralforecast",
            script,
            measurement.output,
            shape.layers + shape.decoder_layers,
            count_scope,
            BATCH_SIZE,
            BATCH_COUNT,
        ):
            comparison = f"other models; {measurement.output / 1e6:.2f}M and {baseline.output / 1e6:.2f}M parameters"
            harness.report_comparison(
                workload,
                baseline_name,
                2,
                measurement,
                baseline,
                comparison,
                abs(baseline.output / measurement.output - 1) < 0.1,
            )
        else:
            harness.report_not_measured(workload, baseline_name, 2, "neuralforecast is not installed")


if __name__ == "__main__":
    main()
