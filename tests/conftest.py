import os
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes run side by side, and OpenMP threads that wait by spinning would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real market data, which is not ours to ship."""
    if not (folder := os.environ.get("PURGELINE_TEST_DATA")):
        pytest.skip("PURGELINE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_bolt(tmp_path_factory):
    """A folder with a small random Chronos-Bolt."""
    from references.chronos import write_bolt

    write_bolt(folder := tmp_path_factory.mktemp("bolt"))
    return folder
