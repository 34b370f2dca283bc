"""The operating systems that Purgeline runs on."""

import sys

from purgeline.warehouse.errors import DataError


def require_supported_system() -> None:
    """Raise on Windows, where the store cannot sync a directory or replace a file that a reader has open."""
    if sys.platform == "win32":
        raise DataError(
            "Purgeline runs on Linux and macOS. On Windows, install it in WSL: https://learn.microsoft.com/windows/wsl/install"
        )
