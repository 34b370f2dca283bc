"""An append-only JSON Lines file of typed entries."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.store.replicas import read_replicas, write_replicas


@dataclass(frozen=True)
class JsonlLog[Entry]:
    """The log at `relative_path` in `workspace`, with one entry per line. A missing file is an empty log."""

    workspace: Path
    relative_path: str
    entry_adapter: TypeAdapter[Entry]

    def read_entries(self) -> list[Entry]:
        """Return the entries, oldest first, skipping blank lines. Raise `DataError` if a line cannot be parsed."""
        entries = []
        for line_number, line in enumerate(self._read_content().splitlines(), start=1):
            try:
                if line.strip():
                    entries.append(self.entry_adapter.validate_json(line))
            except ValidationError as error:
                raise DataError(
                    f"Line {line_number} of {self.relative_path} is corrupt, or from a newer Purgeline. "
                    "Restore the file, or upgrade."
                ) from error
        return entries

    def append_entries(self, entries: Sequence[Entry]) -> None:
        """Append `entries` atomically, preserving the existing bytes, and update the replicas.

        The caller must hold a lock on the log.
        """
        content = self._read_content()
        if entries:
            if content and not content.endswith(b"\n"):
                content += b"\n"
            content += self._serialize_entries(entries)
            write_file(self.workspace / self.relative_path, content)
        if content and not self.find_lost_lines():
            write_replicas(self.workspace, self.relative_path, content)

    def read_valid_entries(self) -> list[Entry]:
        """Return the entries of the lines that can be parsed."""
        return list(map(self.entry_adapter.validate_json, self._filter_valid_lines(self._read_content().splitlines())))

    def has_replica(self) -> bool:
        return bool(read_replicas(self.workspace, self.relative_path))

    def find_lost_lines(self) -> list[bytes]:
        """Return the valid lines of the replicas that the log lacks."""
        replica_lines = self._read_replica_lines()
        lines = set(self._read_content().splitlines())
        return self._filter_valid_lines(line for line in replica_lines if line not in lines)

    def can_restore(self) -> bool:
        """Return whether a replica exists, and has a valid line in place of each corrupt line of the log."""
        lines = [line for line in self._read_content().splitlines() if line.strip()]
        return self.has_replica() and len(self.find_lost_lines()) >= len(lines) - len(self._filter_valid_lines(lines))

    def restore_from_replicas(self, new_entries: Sequence[Entry] = ()) -> None:
        """Rewrite the log as the valid lines of its replicas and of itself, followed by `new_entries`."""
        lines = self._filter_valid_lines(
            dict.fromkeys([*self._read_replica_lines(), *self._read_content().splitlines()])
        )
        content = b"".join(line + b"\n" for line in lines) + self._serialize_entries(new_entries)
        write_file(self.workspace / self.relative_path, content)
        write_replicas(self.workspace, self.relative_path, content)

    def _read_content(self) -> bytes:
        return read_file(self.workspace / self.relative_path) or b""

    def _read_replica_lines(self) -> list[bytes]:
        replicas = sorted(read_replicas(self.workspace, self.relative_path), key=len, reverse=True)
        return list(dict.fromkeys(line for replica in replicas for line in replica.splitlines()))

    def _filter_valid_lines(self, lines: Iterable[bytes]) -> list[bytes]:
        valid_lines = []
        for line in lines:
            with suppress(ValidationError):
                self.entry_adapter.validate_json(line)
                valid_lines.append(line)
        return valid_lines

    def _serialize_entries(self, entries: Sequence[Entry]) -> bytes:
        return b"".join(self.entry_adapter.dump_json(entry) + b"\n" for entry in entries)
