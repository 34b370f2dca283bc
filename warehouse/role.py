"""The roles of a split. This module imports no third-party library, so that the CLI starts quickly."""

from enum import StrEnum


class Role(StrEnum):
    """What an origin is used for in a fold. Tables and stored records hold the value, as a string."""

    FIT = "fit"
    STOP = "stop"
    VALIDATION = "validation"
    HOLDOUT = "holdout"
    FORWARD = "forward"
    PURGED = "purged"

    def __repr__(self) -> str:
        """Return the quoted value, which validation errors show as what to write."""
        return repr(self.value)
