"""The retry policy: which errors are transient, and the backoff before each retry."""

import errno
import socket
import sqlite3
from collections.abc import Iterator, Mapping

from sqlalchemy.exc import OperationalError

# The tag of a run that a schedule or a sensor started.
UNATTENDED_TAG = "purgeline/unattended"
# The delay before each retry, keyed by whether the run is unattended. Interactive runs need short delays.
_BACKOFF_SECONDS = {True: (30, 120, 600), False: (1, 2, 4)}
MAX_RETRIES = len(_BACKOFF_SECONDS[True])
_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOLCK, errno.EMFILE, errno.ENFILE),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}


def get_retry_delay(tags: Mapping[str, str], retry_count: int) -> int:
    """Return the delay in seconds before the next retry of a run with `tags`, after `retry_count` retries."""
    return _BACKOFF_SECONDS[UNATTENDED_TAG in tags][retry_count]


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error`, or any of its causes, is a network, I/O or database error that a retry may fix."""
    return any(map(_is_transient, _iter_exception_chain(error)))


def _is_transient(error: BaseException) -> bool:
    from requests.exceptions import RetryError

    if status := getattr(getattr(error, "response", None), "status_code", None):
        return bool(status >= 500 or status in (408, 429))
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror | RetryError):
        return True
    if isinstance(error, sqlite3.OperationalError):
        return "locked" in str(error)
    if isinstance(error, OperationalError):
        return not isinstance(error.orig, sqlite3.Error)
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def _iter_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
