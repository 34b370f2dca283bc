"""The lock file `purgeline.lock`, which pins the choices of a study's first run so that new data cannot change them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.atomic import acquire_file_lock, read_file, write_file
from purgeline.warehouse.store.replicas import read_replicas, write_replicas
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME
from purgeline.warehouse.yaml_parser import YamlLimits, parse_yaml

LOCK_FILE_NAME = "purgeline.lock"
FORMAT = 1
_HEADER = "# Written by Purgeline. Keep it under version control, and change it with `purgeline repin`.\n"
# A per-symbol split pins about 30 nodes for each symbol.
_LIMITS = YamlLimits(max_bytes=16 * 1024**2, max_nodes=1_000_000)
_unsaved_locks: ContextVar[dict[Path, bytes] | None] = ContextVar("unsaved_locks", default=None)


class StudyPins(BaseModel):
    """The pinned values of one study: split plan, numeric precision, backbone revisions and serving model.

    `aliases` pairs a symbol with another name for the same bars. `holdout_accesses` counts the study's openings, so
    that their loss is detected even if only the lock survives.
    """

    model_config = ConfigDict(extra="forbid")

    geometry: SplitPlan | None = None
    aliases: list[tuple[str, str]] | None = None
    holdout_accesses: int | None = None
    precision: Literal["float32", "bfloat16"] | None = None
    revisions: dict[str, str] = {}
    serve: str | None = None


class LockFile(BaseModel):
    """The content of `purgeline.lock`."""

    model_config = ConfigDict(extra="forbid")

    format: int
    studies: dict[str, StudyPins] = {}

    def add_aliases(self, symbols: tuple[str, ...]) -> tuple[str, ...]:
        """Return `symbols`, followed by every other name for their bars, in upper case."""
        pairs = [set(map(str.upper, pair)) for pins in self.studies.values() for pair in pins.aliases or ()]
        if not pairs:
            return symbols
        names = set(map(str.upper, symbols))
        while aliases := {name for pair in pairs if pair & names for name in pair} - names:
            symbols += tuple(sorted(aliases))
            names |= aliases
        return symbols


@contextmanager
def keep_pins_in_memory() -> Iterator[dict[Path, bytes]]:
    """Make `edit_study_pins` save to the yielded mapping of workspace to lock content, which `read_lock` prefers.

    A dry run needs this, because a step's plan depends on what earlier steps would pin.
    """
    contents: dict[Path, bytes] = {}
    token = _unsaved_locks.set(contents)
    try:
        yield contents
    finally:
        _unsaved_locks.reset(token)


def are_pins_in_memory() -> bool:
    """Return whether a `keep_pins_in_memory` context is active."""
    return _unsaved_locks.get() is not None


def read_lock(workspace: Path) -> LockFile:
    """Return the lock file of `workspace`, or an empty one if it does not exist."""
    content = (_unsaved_locks.get() or {}).get(workspace) or read_file(workspace / LOCK_FILE_NAME)
    return LockFile(format=FORMAT) if content is None else _parse_lock(content).model_copy(deep=True)


def parse_valid_lock(content: bytes | None) -> LockFile | None:
    """Return the lock file that `content` holds, or None if it holds none. The result must not be modified."""
    try:
        return _parse_lock(content) if content else None
    except DataError:
        return None


def is_lock_truncated(content: bytes, replicas: Iterable[bytes] = ()) -> bool:
    """Return whether `content` is a proper prefix of one of `replicas`, or lacks keys that are always written last."""
    if any(replica.startswith(content) and replica[len(content) :].strip() for replica in replicas):
        return True
    if not content.startswith(_HEADER.encode()) or not (lock := parse_valid_lock(content)):
        return False
    if not lock.studies:
        return "studies" not in lock.model_fields_set
    return "revisions" not in next(reversed(lock.studies.values())).model_fields_set


@lru_cache(maxsize=4)
def _parse_lock(text: bytes) -> LockFile:
    """Parse and validate `text`. The result is cached, because most steps read the lock and YAML parsing is slow."""
    try:
        content = parse_yaml(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader, _LIMITS)
        if not (isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT):
            return validate_settings(LockFile, content)
    except DataError as error:
        raise DataError(
            f"{LOCK_FILE_NAME} is corrupt. Restore it from version control or a backup.\n{error}"
        ) from error
    raise DataError(
        f"{LOCK_FILE_NAME} has format {content['format']}, and this release supports {FORMAT}. Upgrade Purgeline."
    )


@contextmanager
def edit_study_pins(workspace: Path, study_name: str) -> Iterator[StudyPins]:
    """Yield the pins of `study_name` under an inter-process lock, and save any changes if the body succeeds."""
    unsaved_locks = _unsaved_locks.get()
    with acquire_pins_lock(workspace) if unsaved_locks is None else nullcontext():
        lock = read_lock(workspace)
        pins = lock.studies.setdefault(study_name, StudyPins())
        original_pins = pins.model_copy(deep=True)
        yield pins
        if pins != original_pins:
            if unsaved_locks is None:
                write_lock(workspace, lock)
            else:
                unsaved_locks[workspace] = _serialize_lock(lock)
        elif unsaved_locks is None:
            content = read_file(workspace / LOCK_FILE_NAME)
            if content and not is_lock_truncated(content, read_replicas(workspace, LOCK_FILE_NAME)):
                write_replicas(workspace, LOCK_FILE_NAME, content)


def acquire_pins_lock(workspace: Path) -> AbstractContextManager[None]:
    """Return the inter-process lock that guards writing the lock file. Acquire it before the ledger's."""
    return acquire_file_lock(workspace / STATE_DIRECTORY_NAME / "pins.lock")


def write_lock(workspace: Path, lock: LockFile) -> None:
    """Replace the lock file of `workspace`, then its replicas. The caller must hold `acquire_pins_lock`."""
    content = _serialize_lock(lock)
    write_file(workspace / LOCK_FILE_NAME, content)
    write_replicas(workspace, LOCK_FILE_NAME, content)


def _serialize_lock(lock: LockFile) -> bytes:
    values = lock.model_dump(mode="json", exclude_none=True)
    return (_HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)).encode()
