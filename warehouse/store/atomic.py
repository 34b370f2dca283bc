"""Atomic, durable file and directory writes, and inter-process file locks."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock


def read_file(path: Path) -> bytes | None:
    """Return the content of `path`, or None if the file does not exist."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def write_file(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content` atomically, and fsync the file and its directory."""
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        temporary_path.write_bytes(content)
        _fsync_path(temporary_path)
        temporary_path.replace(path)
        _fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path, scratch_directory: Path) -> Iterator[Path]:
    """Yield an empty directory under `scratch_directory`, and rename it to `path` if the body succeeds.

    The content is synced before the rename. If two writers race, the first to finish wins.
    """
    temporary_directory = scratch_directory / f"{path.name}.{uuid4().hex}"
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        for written_path in (*temporary_directory.rglob("*"), temporary_directory):
            _fsync_path(written_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_directory.rename(path)
        except OSError:
            if not path.exists():
                raise
        _fsync_path(path.parent)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def remove_directory_atomically(path: Path, scratch_directory: Path) -> None:
    """Move `path` into `scratch_directory` and delete it, so that a killed process leaves no partial `path`."""
    scratch_directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(path.rename(scratch_directory / uuid4().hex), ignore_errors=True)


@contextmanager
def acquire_file_lock(lock_path: Path) -> Iterator[None]:
    """Hold an exclusive inter-process lock on `lock_path`, which the OS releases at process exit."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_path):
        yield


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems do not support fsync on a directory.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
