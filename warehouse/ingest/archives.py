"""Reading a file in chunks of whole lines, with zip and gzip decompression and a limit on the expansion ratio."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from purgeline.warehouse.errors import DataError

CHUNK_BYTES = 2**24
_EXPANSION_EXEMPT_BYTES = 2**23
_MAX_LINE_BYTES = 2**20


def read_chunks(path: Path, file: str, max_expansion: float) -> Iterator[bytes]:
    """Yield the decompressed content of `path` in chunks that end at a line break.

    Raise a DataError that names `file` if it is corrupt or expands to more than `max_expansion` times its size.
    """
    with ExitStack() as stack:
        try:
            raw_stream = stack.enter_context(path.open("rb"))
            stream: IO[bytes] | gzip.GzipFile = raw_stream
            magic = raw_stream.peek(4)[:4]
            if magic == b"PK\x03\x04":
                archive = stack.enter_context(ZipFile(raw_stream))
                member = _get_single_member(archive, file)
                require_plausible_size(file, archive.getinfo(member).file_size, path.stat().st_size, max_expansion)
                stream = stack.enter_context(archive.open(member))
            elif magic.startswith(b"\x1f\x8b"):
                stream = stack.enter_context(gzip.GzipFile(fileobj=raw_stream))
            while chunk := stream.read(CHUNK_BYTES):
                # A gzip header has no uncompressed size, so check the ratio of the bytes read so far.
                require_plausible_size(file, stream.tell(), raw_stream.tell(), max_expansion)
                yield chunk + stream.readline(_MAX_LINE_BYTES)
        except (BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
            raise DataError(f"{file} cannot be decompressed: {error}. Download it again.") from error


def require_plausible_size(file: str, size: int, compressed_size: int, max_expansion: float) -> None:
    """Raise a DataError that names `file` if `size` is large and over `max_expansion` times `compressed_size`."""
    if size > max(_EXPANSION_EXEMPT_BYTES, max_expansion * compressed_size):
        raise DataError(
            f"{file} decompresses to more than {max_expansion:g} times its size, which is implausible for bars. "
            "If you trust it, raise `max_expansion:`."
        )


def _get_single_member(archive: ZipFile, file: str) -> str:
    members = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(members) != 1:
        raise DataError(f"{file} holds {len(members)} files. Extract it, and list them under `files:`.")
    return members[0]
