"""Detection of a full disk or an exceeded quota, whichever library raises the error."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ByteSize

from purgeline.warehouse.errors import DataError

_DISK_FULL_PATTERNS = ("no space left on device", "quota exceeded", "file too large", "disk is full")
_MIN_FREE_BYTES = 2**20


class DiskFullError(DataError):
    """A write failed for lack of disk space. The partial output is discarded, and the last version is kept."""


def format_bytes(byte_count: int) -> str:
    return ByteSize(byte_count).human_readable(decimal=True, separator=" ")


@contextmanager
def translate_disk_full_errors(workspace: Path) -> Iterator[None]:
    """Raise `DiskFullError` if the body fails with a disk-full message, or while `workspace` has under 1 MiB free."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        free_bytes = shutil.disk_usage(workspace).free
        if (pattern := _find_disk_full_pattern(error)) or free_bytes < _MIN_FREE_BYTES:
            raise DiskFullError(
                f"The disk is full, or a quota or file size limit is exceeded ({pattern or _DISK_FULL_PATTERNS[0]}; "
                f"{format_bytes(free_bytes)} free in {workspace}). The tables are unchanged. "
                "Free space, for example with `purgeline gc`, then run again."
            ) from error
        raise


def _find_disk_full_pattern(error: BaseException | None) -> str | None:
    if error is None:
        return None
    matched_pattern = next((pattern for pattern in _DISK_FULL_PATTERNS if pattern in str(error).lower()), None)
    return matched_pattern or _find_disk_full_pattern(error.__cause__ or error.__context__)
