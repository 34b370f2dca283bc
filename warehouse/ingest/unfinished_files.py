"""The record of source files that were saved before their last bar closed.

A file's content does not show that, and its mtime changes when it is copied, so the first observation is stored.
"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from purgeline.warehouse.store.jsonl_log import JsonlLog
from purgeline.warehouse.store.records import FrozenRecord

UNFINISHED_FILES_PATH = "records/unfinished_files.jsonl"


class UnfinishedFile(FrozenRecord):
    """The content with hash `sha256`, first seen as `file`, existed at `saved_at` (microseconds since the epoch)."""

    file: str
    sha256: str
    saved_at: int


_ENTRY_ADAPTER = TypeAdapter(UnfinishedFile)


def read_save_times(workspace: Path) -> dict[str, int]:
    """Return the recorded `saved_at` of each unfinished file in `workspace`, by its SHA-256."""
    entries = JsonlLog(workspace, UNFINISHED_FILES_PATH, _ENTRY_ADAPTER).read_entries()
    return {entry.sha256: entry.saved_at for entry in entries}


def record_unfinished_files(workspace: Path, files: Sequence[UnfinishedFile]) -> None:
    """Append those of `files` whose content is not recorded yet. The caller must hold the store's lock."""
    save_times = read_save_times(workspace)
    new_files = [file for file in files if file.sha256 not in save_times]
    JsonlLog(workspace, UNFINISHED_FILES_PATH, _ENTRY_ADAPTER).append_entries(new_files)
