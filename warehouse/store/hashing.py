"""Hash digests of settings, files, data frames and arrays."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python
from xxhash import xxh3_128

if TYPE_CHECKING:
    import numpy as np
    import polars as pl


def compute_digest(*parts: object) -> str:
    """Return the XXH3-128 digest of `parts`, which pydantic must be able to serialise as JSON.

    The order of mapping keys does not affect the digest.
    """
    return xxh3_128(json.dumps(parts, sort_keys=True, default=to_jsonable_python).encode()).hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the XXH3-128 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the source file at `path`, which users can verify with standard tools."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_frame_digest(frame: pl.DataFrame) -> str:
    """Return a digest of the column names, dtypes and values of `frame`.

    Polars' row hash and the bytes of a written file can change between releases, so neither is used.
    """
    hasher = xxh3_128()
    for column in frame:
        hasher.update(f"{column.name}:{column.dtype}:{len(column)}".encode())
        if column.null_count():
            hasher.update(column.is_null().to_numpy().tobytes())
            column = column.drop_nulls()
        if column.dtype.is_numeric() or column.dtype.is_temporal():
            for chunk in (column if column.dtype.is_float() else column.to_physical()).get_chunks():
                hasher.update(chunk.to_numpy().data)
        else:
            hasher.update(column.rle().struct.unnest().write_json().encode())
    return hasher.hexdigest()


def compute_array_digest(array: np.ndarray) -> str:
    """Return a digest of the dtype, shape and values of `array`."""
    hasher = xxh3_128(f"{array.dtype}:{array.shape}".encode())
    hasher.update(array.ravel().data)
    return hasher.hexdigest()
