"""The block store under `.purgeline/`: blocks, manifests, claims, failure markers and cached digests."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.store.atomic import (
    acquire_file_lock,
    create_directory_atomically,
    read_file,
    remove_directory_atomically,
    write_file,
)
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.integrity import BLOCK_RECORD_FILENAME, is_block_intact
from purgeline.warehouse.store.records import AssetPlan, Block, Manifest

STATE_DIRECTORY_NAME = ".purgeline"
STORE_FORMAT_VERSION = 1
_REJECTED_SUFFIX = ".rejected"


@lru_cache(maxsize=128)
def _parse_manifest(content: bytes) -> Manifest | None:
    """Parse `content`, or return None if it is invalid. Cached, as a run rereads manifests and parsing is slow."""
    try:
        return Manifest.model_validate_json(content)
    except ValidationError:
        return None


class BlockStore:
    """Blocks addressed by fingerprint, and one manifest per asset key."""

    def __init__(self, workspace: Path) -> None:
        self.root = workspace / STATE_DIRECTORY_NAME
        self.scratch_directory = self.root / "scratch"

    def get_block_directory(self, fingerprint: str) -> Path:
        return self.root / "blocks" / fingerprint[:2] / fingerprint

    def has_block(self, fingerprint: str) -> bool:
        """Return whether the block `fingerprint` is stored. A truncated or corrupt block counts as missing."""
        return is_block_intact(self.get_block_directory(fingerprint))

    def read_block(self, fingerprint: str) -> Block:
        return Block.model_validate_json((self.get_block_directory(fingerprint) / BLOCK_RECORD_FILENAME).read_bytes())

    def create_block(self, fingerprint: str) -> AbstractContextManager[Path]:
        """Return a context manager that yields a directory and commits it as the block `fingerprint`.

        A corrupt block at that address is removed first.
        """
        directory = self.get_block_directory(fingerprint)
        if directory.exists():
            with self.acquire_lock():
                if not self.has_block(fingerprint):
                    remove_directory_atomically(directory, self.scratch_directory)
        return create_directory_atomically(directory, self.scratch_directory)

    def touch_blocks(self, fingerprints: Iterable[str]) -> None:
        """Update the last-use time of the blocks in `fingerprints`, from which `gc` measures its grace period."""
        for fingerprint in fingerprints:
            with suppress(OSError):
                os.utime(self.get_block_directory(fingerprint))

    def force_rebuild(self, fingerprint: str) -> None:
        """Redirect `fingerprint` to a new address, so that it is rebuilt without disturbing current readers."""
        self._write_cache_entry(f"forced/{fingerprint}", compute_digest(fingerprint, "again"))

    def resolve_fingerprint(self, fingerprint: str) -> str:
        """Return the current address of `fingerprint`, following the redirects of `force_rebuild`."""
        while self._read_cache_entry(f"forced/{fingerprint}") is not None:
            fingerprint = compute_digest(fingerprint, "again")
        return fingerprint

    def get_checkpoint_directory(self, fingerprint: str) -> Path:
        """Return the directory where the build of `fingerprint` saves progress, to resume after a crash.

        It is deleted once the block is stored.
        """
        return self.root / "workbench" / fingerprint

    def get_block_paths(self, block: Block) -> list[Path]:
        return [self.get_block_directory(block.fingerprint) / name for name in block.files]

    def get_table_paths(self, blocks: Iterable[Block], table: str) -> list[Path]:
        """Return the Parquet file of `table` in each of `blocks` that has one."""
        name = f"{table}.parquet"
        return [self.get_block_directory(block.fingerprint) / name for block in blocks if name in block.files]

    def list_published_keys(self) -> list[str]:
        """Return the keys of the assets that have a manifest file, whether valid or corrupt."""
        directory = self.root / "manifests"
        return [
            path.relative_to(directory).with_suffix("").as_posix() for path in sorted(directory.rglob("[!.]*.json"))
        ]

    def read_manifest(self, key: str) -> Manifest | None:
        """Return the manifest of `key`, or None if it is missing or corrupt. The next run rewrites a corrupt one."""
        return _parse_manifest(content) if (content := read_file(self.get_manifest_path(key))) else None

    def iter_manifests(self) -> Iterator[Manifest]:
        """Yield every manifest. Raise `DataError` if one is corrupt."""
        for key in self.list_published_keys():
            if manifest := self.read_manifest(key):
                yield manifest
            elif self.get_manifest_path(key).exists():
                raise DataError(f"The manifest of {key} is corrupt. `purgeline run` rewrites it.")

    def get_manifest_path(self, key: str) -> Path:
        return self.root / "manifests" / f"{key}.json"

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Return the store's exclusive lock, which guards claiming blocks, swapping a manifest and removing blocks."""
        return acquire_file_lock(self.root / "store.lock")

    def claim_blocks(self, key: str, asset_plan: AssetPlan) -> None:
        """Protect the inputs and outputs of `asset_plan` from `gc`, until this or a later run publishes `key`."""
        fingerprints = {
            fingerprint
            for plan in asset_plan.plans
            for group in ([plan.fingerprint], *plan.inputs.values())
            for fingerprint in group
        }
        with self.acquire_lock():
            write_file(self.root / "claims" / compute_digest(key) / str(asset_plan.at), "\n".join(fingerprints))

    def publish_manifest(self, manifest: Manifest) -> None:
        """Make `manifest` current, and remove its asset's failure marker and the claims that it supersedes."""
        if not (self.root / "format").exists():
            write_file(self.root / "format", f"{STORE_FORMAT_VERSION}\n")
        self._release_blocks(manifest.key, retained=manifest.fingerprints)
        write_file(self.get_manifest_path(manifest.key), manifest.model_dump_json())
        self._get_failure_marker_path(manifest.key).unlink(missing_ok=True)
        self.get_manifest_path(manifest.key).with_suffix(_REJECTED_SUFFIX).unlink(missing_ok=True)
        for claim in (self.root / "claims" / compute_digest(manifest.key)).glob("[0-9]*"):
            if int(claim.name) <= manifest.planned_at:
                claim.unlink(missing_ok=True)

    def retire_assets(self, owner: str, keys: Collection[str], before: int | None = None) -> None:
        """Unpublish the assets of the dataset or study `owner` that are not in `keys`, so that their rows leave its
        tables.

        `before` is when `keys` were read from the workspace file, in nanoseconds. An asset defined after that is kept.
        """
        directory = self.root / "manifests"
        for path in list((directory / owner).rglob("[!.]*.*")):
            if (key := path.relative_to(directory).with_suffix("").as_posix()) not in keys:
                if before and (manifest := self.read_manifest(key)) and manifest.is_defined_after(before):
                    continue
                self._release_blocks(key)
                path.unlink(missing_ok=True)

    def mark_failed(self, key: str, reason: str) -> None:
        """Persist `reason` as the failure of `key`, so that a later run of only a child asset is refused too.

        If the write fails, an empty marker is created, which fits on a full disk.
        """
        try:
            write_file(self._get_failure_marker_path(key), reason)
        except OSError:
            with suppress(OSError):
                self._get_failure_marker_path(key).touch()

    def save_rejected_manifest(self, manifest: Manifest) -> None:
        """Store `manifest`, which failed a blocking check, for diagnosis until its asset is next published."""
        write_file(self.get_manifest_path(manifest.key).with_suffix(_REJECTED_SUFFIX), manifest.model_dump_json())

    def read_rejected_manifests(self) -> list[Manifest]:
        """Return the manifests that `save_rejected_manifest` stored. `gc` may have removed their blocks."""
        paths = sorted((self.root / "manifests").rglob(f"[!.]*{_REJECTED_SUFFIX}"))
        return [manifest for path in paths if (manifest := _parse_manifest(read_file(path) or b""))]

    def read_failure_reason(self, key: str) -> str | None:
        """Return the recorded failure reason of `key`, or None if it has no failure marker."""
        reason = read_file(self._get_failure_marker_path(key))
        return None if reason is None else reason.decode(errors="replace") or "No reason was recorded."

    def stage_plan(self, asset_plan: AssetPlan) -> str:
        """Store `asset_plan` for other processes, and return its ID for `read_staged_plan`."""
        content = asset_plan.model_dump_json()
        plan_id = compute_digest(content)
        write_file(self.root / "plans" / plan_id, content)
        return plan_id

    def read_staged_plan(self, plan_id: str) -> AssetPlan:
        return AssetPlan.model_validate_json((self.root / "plans" / plan_id).read_bytes())

    def get_or_compute_digest(self, cache_key: str, compute: Callable[[], str]) -> str:
        """Return the value cached under `cache_key`, calling `compute` on a miss.

        `cache_key` must be a digest of every input of `compute`.
        """
        if (value := self.read_cached_digest(cache_key)) is None:
            value = compute()
            self._write_cache_entry(f"digests/{cache_key}", f"{compute_digest(value)} {value}")
        return value

    def read_cached_digest(self, cache_key: str) -> str | None:
        """Return the value cached under `cache_key`, or None if it is missing or fails its checksum."""
        checksum, _, value = (
            (self._read_cache_entry(f"digests/{cache_key}") or b"").decode(errors="replace").partition(" ")
        )
        return value if checksum == compute_digest(value) else None

    def _read_cache_entry(self, name: str) -> bytes | None:
        return read_file(self.root / name)

    def _write_cache_entry(self, name: str, content: str) -> None:
        """Store a redirect or a cached digest. These are written while planning, so a dry run overrides this."""
        write_file(self.root / name, content)

    def _release_blocks(self, key: str, retained: Collection[str] = ()) -> None:
        """Start the `gc` grace period of the current blocks of `key` that are not in `retained`."""
        if previous := self.read_manifest(key):
            self.touch_blocks(previous.fingerprints.difference(retained))

    def _get_failure_marker_path(self, key: str) -> Path:
        return self.root / "manifests" / f"{key}.failed"
