import errno
import sqlite3

import pytest
import requests

from purgeline.assets.engine.retry_policy import is_transient_error
from purgeline.warehouse.errors import DataError


def make_http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


@pytest.mark.parametrize(
    ("cause", "is_transient"),
    [
        (ConnectionResetError(), True),
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (sqlite3.OperationalError("database is locked"), True),
        (make_http_error(503), True),
        (make_http_error(429), True),
        (make_http_error(403), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (FileNotFoundError(errno.ENOENT, "No such file"), False),
        (sqlite3.OperationalError("no such table"), False),
        (KeyError("close"), False),
        (None, False),
    ],
)
def test_error_is_transient_if_its_cause_is(cause, is_transient):
    error = DataError("It failed.")
    error.__cause__ = cause
    assert is_transient_error(error) == is_transient
