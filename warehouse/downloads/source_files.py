"""The timestamps in downloaded files, and the selection of files such that no two disagree on a row."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from purgeline.warehouse.arrays import Ints
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.archives import read_chunks
from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.timestamps import MINUTE

_KLINE_CELL_COUNT = 12
_KLINE_VALUE_INDICES = (1, 2, 3, 4, 5, 7, 8, 9)
# The spot archive has microseconds from 2025 on, and milliseconds before.
_MIN_MICROSECOND_TIMESTAMP = 10**14


@dataclass(frozen=True)
class SourceFile:
    """A downloaded file. `name` is relative to the workspace, and `timestamps` are truncated to the minute."""

    name: str
    timestamps: Ints


@dataclass(frozen=True)
class SourceFileReader:
    """Reads the downloaded files under `root`, of which none may expand to more than `max_expansion` times its size."""

    root: Path
    max_expansion: float

    def load_file(self, name: str) -> SourceFile:
        """Return the file `name` with its timestamps. Raise DataError if it is unreadable or has no rows."""
        _, lines = self._read_lines(name)
        return SourceFile(name, np.fromiter(lines, np.int64, len(lines)))

    def resolve_overlaps(self, files: Iterable[SourceFile]) -> list[str]:
        """Return the names of files that hold every timestamp of `files`, with the values of the first that has it.

        A file that adds no timestamp is dropped. One that adds some and contradicts an earlier file on others is
        replaced by an extract of the rows that it adds.
        """
        selected: list[SourceFile] = []
        spans: list[tuple[int, int]] = []
        for file in files:
            first, last = int(file.timestamps.min()), int(file.timestamps.max())
            overlapping = [
                other for other, (start, end) in zip(selected, spans, strict=True) if start <= last and first <= end
            ]
            if has_new_timestamps(file, overlapping):
                selected.append(self._drop_conflicting_rows(file, overlapping) if overlapping else file)
                spans.append((first, last))
        return [file.name for file in selected]

    def _drop_conflicting_rows(self, file: SourceFile, preferred_files: Sequence[SourceFile]) -> SourceFile:
        header, lines = self._read_lines(file.name)
        preferred: dict[int, bytes] = {}
        for other in preferred_files:
            preferred |= self._read_lines(other.name)[1]
        if all(_parse_values(lines[key]) == _parse_values(preferred[key]) for key in lines.keys() & preferred.keys()):
            return file
        content = b"\n".join([*header, *(line for key, line in lines.items() if key not in preferred), b""])
        name = f"{file.name.rpartition('.')[0]}-extract-{hashlib.sha256(content).hexdigest()[:8]}.csv"
        if read_file(self.root / name) != content:
            write_file(self.root / name, content)
        return self.load_file(name)

    def _read_lines(self, name: str) -> tuple[list[bytes], dict[int, bytes]]:
        """Return the header lines of the file `name`, and its data lines by timestamp."""
        lines = b"".join(read_chunks(self.root / name, name, self.max_expansion)).splitlines()
        data_lines = {}
        for line in lines:
            if (cell := line.partition(b",")[0]).isdigit() and len(cell) <= 16:
                timestamp = int(cell) if int(cell) >= _MIN_MICROSECOND_TIMESTAMP else int(cell) * 1000
                data_lines[timestamp - timestamp % MINUTE] = line
        if not data_lines:
            raise DataError(f"{name} has no rows that start with a timestamp.")
        return [] if lines[0][:1].isdigit() else lines[:1], data_lines


def concatenate_timestamps(files: Iterable[SourceFile]) -> Ints:
    """Return the timestamps of all `files`, unsorted."""
    return np.concatenate([np.empty(0, np.int64), *(file.timestamps for file in files)])


def has_new_timestamps(file: SourceFile, other_files: Iterable[SourceFile]) -> bool:
    """Return whether `file` has a timestamp that none of `other_files` has."""
    return not np.isin(file.timestamps, concatenate_timestamps(other_files)).all()


def _parse_values(line: bytes) -> list[float | bytes]:
    """Return the ingested values in a kline or funding `line`, as numbers so that trailing zeros do not matter."""
    cells = line.split(b",")
    cells = [cells[index] for index in _KLINE_VALUE_INDICES] if len(cells) == _KLINE_CELL_COUNT else cells[-1:]
    try:
        return [float(cell) for cell in cells]
    except ValueError:
        return [*cells]
