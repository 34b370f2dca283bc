import numpy as np
import pytest
import torch

from purgeline.ml.training import placement
from purgeline.ml.training.network import DeviceBatchSource
from references.examples import write_token_store


@pytest.mark.parametrize(
    ("size", "device", "location"),
    [(5, "cuda", "device"), (50, "cuda", "ram"), (500, "cuda", "disk"), (5, "cpu", "ram"), (500, "cpu", "disk")],
)
def test_tokens_are_placed_in_fastest_memory_that_fits(size, device, location, monkeypatch):
    monkeypatch.setattr(placement, "get_free_bytes", {"cuda": 10, "cpu": 100}.get)
    assert placement.choose_token_location(size, device) == location


@pytest.mark.parametrize("location", ["device", "ram", "disk", None])
def test_batch_is_identical_for_every_token_location(location, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((9, 5, 4)).astype(np.float16)
    windows = rng.integers(2, 9, size=(20, 3))
    rows = DeviceBatchSource({"target": np.arange(20.0)}, "cpu")
    batch_source = placement.TokenBatchSource(rows, write_token_store(tmp_path, values, windows), "cpu", location)
    batch = batch_source[torch.tensor([7, 0, 7, 19])]
    np.testing.assert_array_equal(batch["tokens"], values[windows[[7, 0, 7, 19]]])
    assert batch["target"].tolist() == [7, 0, 7, 19]
    assert location == "disk" or len(batch_source.cached_windows) == len(np.unique(windows))
