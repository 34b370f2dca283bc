"""A small, randomly initialised Moirai-MoE, and the output of the reference `uni2ts` class for it.

Run as a script, this module writes moirai.json. That needs uni2ts 2.0, which pins an old torch: install it in a
separate directory with `--no-deps`, along with hydra-core, gluonts, jax and jaxtyping, and add that directory to
PYTHONPATH.
"""

import json
import tempfile
from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

REFERENCE_PATH = Path(__file__).with_suffix(".json")
PATCH_SIZE = 16
# Only every nth value of each token is recorded.
RECORD_STRIDE = 32


def make_reference_windows():
    """Return three windows (3, 2, 160): complete, with a gap longer than a patch, and at the variance floor."""
    values = np.random.RandomState(0).standard_t(4, (3, 2, 160)).astype(np.float32) * 30 + 5
    values[1, :, 40:75] = np.nan
    values[2] *= 1e-4
    return values


def generate_weight(name, shape):
    values = np.random.RandomState(crc32(name.encode())).standard_normal(shape)
    if name == "encoder.centroid":
        return values
    return (1 + values / 10 if "norm" in name else values / np.sqrt(shape[-1])).astype(np.float32)


def write_moirai(directory):
    """Write the checkpoint that uni2ts saved to `directory`, regenerating its weights from their seeds."""
    record = json.loads(REFERENCE_PATH.read_text())
    (directory / "config.json").write_text(json.dumps(record["config"]))
    save_file(
        {name: generate_weight(name, shape) for name, shape in record["shapes"].items()},
        directory / "model.safetensors",
    )
    return record


def compute_reference_tokens(model, values):
    """Return the encoder output of `model` for the first variate of `values`."""
    batch, variates, points = values.shape
    patches = torch.from_numpy(values).reshape(batch, -1, PATCH_SIZE)
    position = torch.arange(patches.shape[1]).expand(batch, -1)
    length = points // PATCH_SIZE
    ones = torch.ones_like(position)
    captured_outputs = []
    padded = torch.nn.functional.pad(patches, (0, max(model.patch_sizes) - PATCH_SIZE), value=torch.nan)
    with (
        model.encoder.register_forward_hook(lambda module, inputs, output: captured_outputs.append(output)),
        torch.no_grad(),
    ):
        model(
            padded.nan_to_num(),
            ~padded.isnan(),
            ones,
            position % length,
            position // length,
            ones < 0,
            PATCH_SIZE * ones,
        )
    assert captured_outputs[0].shape[1] == variates * length
    return captured_outputs[0][:, :length, ::RECORD_STRIDE].double().numpy().round(6).tolist()


if __name__ == "__main__":
    from uni2ts.distribution import StudentTOutput
    from uni2ts.model.moirai_moe import MoiraiMoEModule

    model = MoiraiMoEModule(StudentTOutput(), 128, 8, 2, (8, 16, 32), 512, 0.0, 0.0).eval()
    model.load_state_dict(
        {name: torch.from_numpy(generate_weight(name, tensor.shape)) for name, tensor in model.state_dict().items()}
    )
    with tempfile.TemporaryDirectory() as saved_directory:
        model.save_pretrained(saved_directory)
        config = json.loads(Path(saved_directory, "config.json").read_text())
        shapes = {name: tensor.shape for name, tensor in load_file(Path(saved_directory, "model.safetensors")).items()}
    tokens = {
        variates: compute_reference_tokens(model, make_reference_windows()[:, :variates].copy()) for variates in (1, 2)
    }
    REFERENCE_PATH.write_text(
        json.dumps({"config": config, "shapes": shapes, "tokens": tokens}, separators=(",", ":")) + "\n"
    )
