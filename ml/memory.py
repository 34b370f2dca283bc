"""Tuning of glibc's malloc for loops that repeatedly allocate arrays of the same sizes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameter numbers of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The values that glibc's dynamic thresholds reach after a large array has been freed.
_MMAP_THRESHOLD_BYTES = 2**25
_DEFAULT_TRIM_THRESHOLD_BYTES = 2**26
_RAISED_TRIM_THRESHOLD_BYTES = 2**30


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process for the duration of the context. This is a no-op without glibc.

    By default glibc returns freed arrays to the kernel, and the resulting page faults cost up to a third of a loop's
    time.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _RAISED_TRIM_THRESHOLD_BYTES)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD_BYTES)
        libc.malloc_trim(0)
