"""Resumable HTTP download of one zip file, with retries and verification against the server's SHA-256 checksum."""

import re
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import requests

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.http_retry import call_with_retries
from purgeline.warehouse.ingest.files import CHECKSUM_SUFFIX
from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.store.hashing import compute_sha256

RETRY_DELAYS_SECONDS = (0.5, 2, 6)
_TIMEOUT_SECONDS = 30
_MAX_BYTES = 2**28


class DamagedFileError(DataError):
    """The server responds, but its copy of the file is unusable."""


class _ChecksumError(requests.RequestException):
    """The checksum is malformed, or the downloaded content does not match it."""


def fetch_file(session: requests.Session, url: str, path: Path) -> bool:
    """Update `path` to the current content of `url`, and return whether the file exists.

    A local copy is retained when the server no longer has the file. Raise DamagedFileError, leaving `path` unchanged,
    if the server's copy fails its checksum or is not a valid zip, and DataError if the server cannot be read.
    """
    try:
        return call_with_retries(lambda: _fetch_once(session, url, path), RETRY_DELAYS_SECONDS)
    except _ChecksumError as error:
        raise DamagedFileError(f"{url} is unusable: {error}.") from error
    except requests.RequestException as error:
        cause = "the server cannot be reached" if isinstance(error, requests.ConnectionError) else error
        raise DataError(f"{url} could not be downloaded: {cause}.") from error


def is_local_copy_intact(path: Path) -> bool:
    """Return whether `path` exists and matches the checksum file saved with it, if there is one."""
    checksum = read_file(path.with_name(path.name + CHECKSUM_SUFFIX))
    return path.exists() and (checksum is None or compute_sha256(path).encode() in checksum.lower())


def _fetch_once(session: requests.Session, url: str, path: Path) -> bool:
    response = session.get(url + CHECKSUM_SUFFIX, timeout=_TIMEOUT_SECONDS)
    if response.status_code == requests.codes.not_found:
        return is_local_copy_intact(path)
    response.raise_for_status()
    if not (checksum_match := re.match(rb"[0-9a-f]{64}\b", response.content.lower())):
        raise _ChecksumError("its checksum is not a SHA-256")
    expected_sha256 = checksum_match[0].decode()
    checksum_path = path.with_name(path.name + CHECKSUM_SUFFIX)
    if not path.exists() or compute_sha256(path) != expected_sha256:
        # The name includes the checksum, so that a resumed download never mixes two versions of the file.
        partial_path = path.with_name(f".{path.name}.{expected_sha256[:16]}.part")
        _resume_download(session, url, partial_path)
        if compute_sha256(partial_path) != expected_sha256:
            partial_path.unlink()
            raise _ChecksumError("it does not match its checksum")
        if not _is_valid_zip(partial_path):
            partial_path.unlink()
            raise DamagedFileError(f"{url} is unusable: it is not a valid zip file.")
        checksum_path.unlink(missing_ok=True)
        partial_path.replace(path)
    if read_file(checksum_path) != (checksum_line := f"{expected_sha256}  {path.name}\n".encode()):
        write_file(checksum_path, checksum_line)
    return True


def _is_valid_zip(path: Path) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except BadZipFile, zlib.error, EOFError, OSError, RuntimeError:
        return False


def _resume_download(session: requests.Session, url: str, partial_path: Path) -> None:
    downloaded_bytes = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={downloaded_bytes}-"} if downloaded_bytes else {})
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if downloaded_bytes and response.status_code == requests.codes.range_not_satisfiable:
            return
        if response.status_code == requests.codes.not_found:
            raise DamagedFileError(f"{url} is missing, although its checksum is published.")
        response.raise_for_status()
        partial_path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("ab" if response.status_code == requests.codes.partial_content else "wb") as file:
            for chunk in response.iter_content(2**14):
                file.write(chunk)
                if file.tell() > _MAX_BYTES:
                    raise DataError(f"{url} exceeds the limit of {_MAX_BYTES >> 20} MB for a month of bars.")
