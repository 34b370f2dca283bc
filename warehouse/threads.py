"""An ordered thread-pool map, for Polars, NumPy and disk operations that release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, islice

# One more than the CPU count, because a thread often blocks on disk I/O. Beyond four, threads contend for the GIL.
_THREAD_COUNT = min(4, 1 + (os.cpu_count() or 1))


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed in a thread pool.

    Context variables propagate to the threads, so `keep_pins_in_memory` applies there too. The number of pending items
    is bounded, so an exception stops the remaining work.
    """
    pending: deque[Future[Result]] = deque()
    first_items = list(islice(items := iter(items), 2))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        for item in chain(first_items, items):
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) == 2 * _THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
