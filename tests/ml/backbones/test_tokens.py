import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np

from references.examples import write_token_store

VALUES = np.random.default_rng(0).standard_normal((6, 30, 64)).astype(np.float16)


def test_readouts_reduce_patches_of_each_scale(tmp_path):
    tokens = write_token_store(tmp_path, VALUES, np.array([[4, 0, 2]]))
    selected = VALUES[[4, 0, 2]].astype(float)
    recency = np.average(selected, axis=1, weights=[2 ** (patch / 4) for patch in range(30)])
    for name, expected in {
        "mean": selected.mean(1),
        "max": selected.max(1),
        "std": selected.std(1),
        "recency": recency,
    }.items():
        np.testing.assert_allclose(tokens.load_readout(name)[0], expected, atol=1e-3)


def test_rows_in_different_directories_load_their_windows_in_order(tmp_path):
    first = write_token_store(tmp_path / "a", VALUES, np.array([[0, 1, 2]] * 2))
    second = write_token_store(tmp_path / "b", -VALUES, np.zeros(0))
    tokens = replace(first, directories=first.directories + second.directories, directory_indices=np.array([1, 0]))
    np.testing.assert_array_equal(tokens.load_tokens(), [np.vstack(-VALUES[:3]), np.vstack(VALUES[:3])])
    windows, inverse_indices = tokens.deduplicate_windows()
    np.testing.assert_array_equal(windows.load_tokens()[inverse_indices].reshape(2, 90, 64), tokens.load_tokens())


def test_tokens_pickle_as_paths_and_load_in_spawned_worker(tmp_path):
    tokens = write_token_store(tmp_path, VALUES, np.array([[5, 1, 3]]))
    expected = tokens.load_tokens()
    assert len(pickle.dumps(tokens)) < expected.nbytes / 5
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(tokens.load_tokens).result(), expected)
