"""Workspace format version checks, which reject a workspace from a newer release before it is read or modified."""

import re
from pathlib import Path

from purgeline.warehouse import lock
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store import store
from purgeline.warehouse.store.atomic import read_file

_FORMAT_VERSIONS = {
    lock.LOCK_FILE_NAME: (rb"(?:^|[{,] *)\"?format\"?: *(\d{1,9})", lock.FORMAT),
    f"{store.STATE_DIRECTORY_NAME}/format": (rb"^(\d{1,9})", store.STORE_FORMAT_VERSION),
}


def require_supported_format(workspace: Path) -> None:
    """Raise DataError if the lock file or the store of `workspace` has a newer format than this release supports."""
    for file_name, (pattern, supported_version) in _FORMAT_VERSIONS.items():
        match = re.search(pattern, read_file(workspace / file_name) or b"", re.MULTILINE)
        if match and int(match[1]) > supported_version:
            raise DataError(
                f"A newer Purgeline wrote this workspace: {file_name} has format {int(match[1])}, "
                f"and this release supports {supported_version}. Upgrade Purgeline."
            )
