"""Source file discovery and hashing."""

import glob
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.hashing import compute_sha256
from purgeline.warehouse.store.records import SourceFileRecord
from purgeline.warehouse.threads import map_in_threads

CHECKSUM_SUFFIX = ".CHECKSUM"


def find_files(workspace: Path, patterns: Iterable[str]) -> list[str]:
    """Return the sorted files that match the paths or globs in `patterns`. Raise DataError if one matches nothing.

    A relative pattern gives paths relative to `workspace`, and an absolute pattern gives absolute paths.
    """
    matched_files: set[str] = set()
    for pattern in map(_normalize_pattern, patterns):
        names = [pattern, *glob.glob(pattern, root_dir=workspace, recursive=True)]  # noqa: PTH207
        if not (
            files := {name for name in names if (workspace / name).is_file() and not name.endswith(CHECKSUM_SUFFIX)}
        ):
            hint = f"It is a directory: write {pattern}/*" if (workspace / pattern).is_dir() else "Correct the path"
            raise DataError(f"No file matches {pattern}. {hint}. Paths are relative to {workspace}.")
        matched_files |= files
    return sorted(matched_files)


def hash_files(workspace: Path, names: Sequence[str]) -> list[SourceFileRecord]:
    """Return the SHA-256 of each file in `names`. Raise DataError if it contradicts an adjacent checksum file."""
    hashes = list(map_in_threads(compute_sha256, (workspace / name for name in names)))
    for name, file_hash in zip(names, hashes, strict=True):
        checksum_path = workspace / f"{name}{CHECKSUM_SUFFIX}"
        if checksum_path.is_file() and file_hash.encode() not in checksum_path.read_bytes().lower():
            raise DataError(f"{name} does not match {checksum_path.name}. Download both again.")
    return [SourceFileRecord(file=name, sha256=file_hash) for name, file_hash in zip(names, hashes, strict=True)]


def require_no_missing_sources(
    workspace: Path,
    previous_sources: Iterable[SourceFileRecord],
    sources: Sequence[SourceFileRecord],
    patterns: Sequence[str],
    exclude: Sequence[str],
) -> None:
    """Raise DataError if a file of `previous_sources` is missing, but still selected by `patterns` and `exclude`.

    A renamed file is recognised by its hash in `sources`.
    """
    current_hashes = {source.sha256 for source in sources}
    removed_files = {
        source.file
        for source in previous_sources
        if source.sha256 not in current_hashes and not (workspace / source.file).exists()
    }
    if missing_files := sorted(
        name for name in removed_files if matches_any_pattern(name, patterns) and not matches_any_pattern(name, exclude)
    ):
        suffix = f", and so are {len(missing_files) - 1} more" if len(missing_files) > 1 else ""
        raise DataError(
            f"{missing_files[0]} was read by the last run and is missing now{suffix}. "
            "Restore it, or list it under `exclude:` to continue with a shorter history."
        )


def _normalize_pattern(pattern: str) -> str:
    return str(Path(pattern).expanduser())


def matches_any_pattern(file_name: str, patterns: Iterable[str]) -> bool:
    """Return whether `file_name` equals or matches any of the paths or globs in `patterns`."""
    return any(
        file_name == pattern or fnmatchcase(file_name, pattern.replace("**/", "*"))
        for pattern in map(_normalize_pattern, patterns)
    )
