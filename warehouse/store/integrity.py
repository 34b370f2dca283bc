"""Integrity checks of a block directory against the file sizes and digests in its record."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from purgeline.warehouse.store.hashing import compute_file_digest
from purgeline.warehouse.store.records import Block

BLOCK_RECORD_FILENAME = "block.json"
# A marker file in a block directory, for corruption that file sizes and modification times do not reveal.
CORRUPT_MARKER_FILENAME = ".damaged"


def read_block_record(directory: Path) -> Block | None:
    """Return the block record in `directory`, or None if it is missing or invalid."""
    try:
        return Block.model_validate_json((directory / BLOCK_RECORD_FILENAME).read_bytes())
    except OSError, ValidationError:
        return None


def is_block_intact(directory: Path) -> bool:
    """Return whether the block in `directory` passes a fast integrity check.

    File sizes are compared with the record. The record is written last, so only files newer than it are hashed.
    """
    if not (block := read_block_record(directory)) or (directory / CORRUPT_MARKER_FILENAME).exists():
        return False
    try:
        record_mtime_ns = (directory / BLOCK_RECORD_FILENAME).stat().st_mtime_ns
        file_stats = {name: (directory / name).stat() for name in block.files}
        if any(file_stats[name].st_size != size for name, size in block.sizes.items()):
            return False
        newer_names = [name for name, file_stat in file_stats.items() if file_stat.st_mtime_ns > record_mtime_ns]
        if any(compute_file_digest(directory / name) != block.files[name] for name in newer_names):
            return False
    except OSError, KeyError:
        return False
    if newer_names:
        # The files are newer but intact, as after a copy. Touching the record avoids hashing them again.
        with suppress(OSError):
            (directory / BLOCK_RECORD_FILENAME).touch()
    return True


def find_block_errors(directory: Path, published: Block | None = None) -> dict[Path, str]:
    """Hash every file of the block in `directory`, and return an error kind for each path that fails.

    The expected digests come from `published`, the manifest's entry, if it is provided, and otherwise from the record.
    """
    if not directory.exists():
        return {directory: "missing"}
    block = read_block_record(directory)
    errors = {}
    if not block or (published and block.build_outputs != published.build_outputs):
        errors[directory / BLOCK_RECORD_FILENAME] = (
            "damaged" if (directory / BLOCK_RECORD_FILENAME).exists() else "missing"
        )
    expected = published or block
    return errors | find_mismatched_files(directory, expected.files if expected else {})


def compute_directory_digests(directory: Path) -> dict[str, str]:
    """Return the digest of each file under `directory`, keyed by relative POSIX path."""
    return {
        path.relative_to(directory).as_posix(): compute_file_digest(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }


def find_mismatched_files(directory: Path, digests: Mapping[str, str]) -> dict[Path, str]:
    """Return an error kind for each file in `directory` that does not match its entry in `digests`."""
    errors = {}
    for name, expected in digests.items():
        try:
            if compute_file_digest(directory / name) != expected:
                errors[directory / name] = "damaged"
        except OSError as error:
            errors[directory / name] = "missing" if isinstance(error, FileNotFoundError) else "unreadable"
    return errors


def mark_corrupt(directory: Path) -> None:
    """Mark `directory` as corrupt, so that the next run that needs it rebuilds it."""
    with suppress(OSError):
        (directory / CORRUPT_MARKER_FILENAME).touch()
