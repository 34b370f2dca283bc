"""Retries of HTTP operations.

urllib3's `Retry` stops at the response headers, so it would not retry a truncated body or a checksum mismatch.
"""

import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

import requests

_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def call_with_retries[Result](operation: Callable[[], Result], delays_seconds: Sequence[float]) -> Result:
    """Return the result of `operation`, retrying a transient `RequestException` after each of `delays_seconds`."""
    for delay in delays_seconds:
        try:
            return operation()
        except requests.RequestException as error:
            if not _is_transient_error(error):
                raise
        time.sleep(delay)
    return operation()


def _is_transient_error(error: requests.RequestException) -> bool:
    if error.response is None:
        # The errors for a malformed URL or header are also `ValueError`s.
        return not isinstance(error, ValueError)
    status = error.response.status_code
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_STATUSES
