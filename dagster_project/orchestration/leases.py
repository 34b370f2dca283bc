"""File-lock leases that show whether the process of a run or task is alive. The OS releases a lock on any exit."""

from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout


class Lease:
    """A lock and two marker files in the run's directory under `storage`.

    `storage` is the Dagster instance's storage directory, which every process of the workspace can access.
    """

    def __init__(self, storage: str, run_id: str, name: str = "run") -> None:
        directory = Path(storage) / run_id / "leases"
        self.lock = FileLock(directory / f"{name}.lock")
        self._start_marker = directory / f"{name}.began"
        self._end_marker = directory / f"{name}.ended"

    def mark_started(self) -> None:
        """Record that the work has started. The caller must hold `lock`, as for `mark_ended`."""
        self._start_marker.touch()

    def mark_ended(self) -> None:
        self._end_marker.parent.mkdir(parents=True, exist_ok=True)
        self._end_marker.touch()

    @property
    def has_started(self) -> bool:
        return self._start_marker.exists()

    @property
    def ended_at(self) -> datetime | None:
        return datetime.fromtimestamp(self._end_marker.stat().st_mtime, UTC) if self._end_marker.exists() else None

    @property
    def is_abandoned(self) -> bool:
        """Whether the holder died before it finished.

        The checks run in this order so that a holder that is just starting or finishing is not reported as dead.
        """
        if not self.has_started:
            return False
        try:
            with self.lock.acquire(timeout=0):
                return not self.ended_at
        except Timeout:
            return False

    @property
    def is_active(self) -> bool:
        return self.has_started and not self.ended_at and not self.is_abandoned
