"""Keeping LightGBM and torch in separate processes on macOS.

There, torch bundles an OpenMP runtime and LightGBM loads Homebrew's. A process that has loaded both can segfault in
either library (pytorch/pytorch#191933), so every LightGBM call runs in a worker process that never imports torch.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cache

ISOLATES_LIGHTGBM = sys.platform == "darwin"


def call_without_torch[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` where torch's OpenMP runtime cannot conflict. Its arguments and result must be picklable."""
    if not ISOLATES_LIGHTGBM:
        return function(*args, **kwargs)
    return _start_worker().submit(function, *args, **kwargs).result()


@cache
def _start_worker() -> Executor:
    # Unlike multiprocessing's spawn, loky does not import the user's main module, which may import torch.
    from loky import ProcessPoolExecutor

    executor: Executor = ProcessPoolExecutor(max_workers=1)
    return executor
