"""The integrity check (`purgeline verify`): compares each file of a current table or a record with its hash."""

import gzip
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from purgeline.assets.steps.reporting.fit_directories import read_fit_copy_record
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.archived_lineage import LINEAGE_FILE, ArchivedLineage
from purgeline.warehouse.lock import LOCK_FILE_NAME
from purgeline.warehouse.report.html_report import REPORT_PAGE_FILE
from purgeline.warehouse.serving_records.archive import BATCH_RECORD_FILENAME, ServingArchive
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.store.hashing import compute_frame_digest
from purgeline.warehouse.store.integrity import (
    CORRUPT_MARKER_FILENAME,
    find_block_errors,
    find_mismatched_files,
    mark_corrupt,
)
from purgeline.warehouse.store.records import Block
from purgeline.warehouse.store.store import BlockStore
from purgeline.warehouse.threads import map_in_threads
from purgeline.workspace.record_loss import RECOVERY_HINT, find_record_losses


@dataclass(frozen=True)
class IntegrityFault:
    """A missing or corrupt file.

    `path` is relative to the workspace. `asset` is the asset whose rebuild restores the file, or None for a record,
    which cannot be rebuilt.
    """

    path: str
    problem: str
    asset: str | None


@dataclass(frozen=True)
class IntegrityReport:
    """The result of an integrity check.

    `blocks` counts the blocks checked, and `records` the logs, served fits, forecast batches and bar chunks checked
    under `records/`.
    """

    blocks: int
    records: int
    faults: list[IntegrityFault]

    def format_summary(self) -> list[str]:
        lines = []
        for fault in self.faults:
            asset_suffix = f" ({fault.asset})" if fault.asset else ""
            lines.append(f"{fault.path} is {fault.problem}{asset_suffix}.")
        outcome = f"{len(lines):,} fault{'s' if len(lines) > 1 else ''}" if lines else "no faults"
        lines.append(f"Read {self.blocks:,} blocks and {self.records:,} records: {outcome}.")
        if any(fault.asset for fault in self.faults):
            lines.append("`purgeline run` rebuilds the files under .purgeline/.")
        if not all(fault.asset for fault in self.faults):
            lines.append(f"No run can rebuild {LOCK_FILE_NAME} or the files under records/. {RECOVERY_HINT}")
        return lines


def check_store_integrity(workspace: Path, asset_groups: list[str]) -> IntegrityReport:
    """Check the files of the datasets and studies in `asset_groups`, and mark corrupt blocks for rebuilding."""
    store = BlockStore(workspace)
    faults = list[IntegrityFault]()

    def add_faults(problems: dict[Path, str], asset: str | None = None) -> None:
        faults.extend(
            IntegrityFault(path.relative_to(workspace).as_posix(), problem, asset) for path, problem in problems.items()
        )

    manifests = {
        key: store.read_manifest(key) for key in store.list_published_keys() if key.partition("/")[0] in asset_groups
    }
    blocks = [(key, block) for key, manifest in manifests.items() if manifest for block in manifest.blocks]
    upstream_keys = {
        key
        for manifest in manifests.values()
        if manifest
        for key in manifest.upstream
        if not store.read_failure_reason(key)
    }
    for key in sorted(upstream_keys.union(manifests)):
        if not manifests.get(key):
            add_faults({store.get_manifest_path(key): "damaged" if key in manifests else "missing"}, key)
    for (key, _), problems in zip(
        blocks, map_in_threads(lambda pair: _check_block(store, pair[1]), blocks), strict=True
    ):
        add_faults(problems, key)
    for key, block in blocks:
        if key.endswith("/report"):
            add_faults(_check_report_copies(store, block), key)
    faults.extend(IntegrityFault(loss.path, loss.problem, None) for loss in find_record_losses(workspace))
    records = list(_check_records(workspace))
    add_faults({path: problem for problems in records for path, problem in problems.items()})
    return IntegrityReport(len(blocks), len(records), faults)


def _check_block(store: BlockStore, block: Block) -> dict[Path, str]:
    directory = store.get_block_directory(block.fingerprint)
    if faults := find_block_errors(directory, block):
        mark_corrupt(directory)
    elif (directory / CORRUPT_MARKER_FILENAME).exists():
        # The block has been restored from a backup.
        (directory / CORRUPT_MARKER_FILENAME).unlink(missing_ok=True)
    return faults


def _check_report_copies(store: BlockStore, report: Block) -> dict[Path, str]:
    """Check the files that `report` copies out of the store: its HTML page and its fit directories."""
    fits_directory = store.root / "fits" / report.name
    page_name = f"{report.name}.html"
    if faults := find_mismatched_files(fits_directory, read_fit_copy_record(fits_directory).files):
        mark_corrupt(fits_directory)
    # If the process was killed, the copy may still be that of the previous report, which is not an error.
    is_copy_current = read_fit_copy_record(fits_directory).version == report.fingerprint
    return faults | find_mismatched_files(
        store.root / "reports", {page_name: report.files[REPORT_PAGE_FILE]} if is_copy_current else {}
    )


def _check_records(workspace: Path) -> Iterator[dict[Path, str]]:
    """Yield the problems, by path, of each `folds` table, served fit, forecast batch and bar chunk."""
    for directory in sorted((workspace / "records" / "forecasts").glob("*/")):
        archive = ServingArchive(workspace, directory.name)
        chunk_hashes = set[str]()
        # A process killed before the first batch may not have written folds.parquet.
        has_folds = archive.folds_path.exists() or archive.list_batch_directories()
        yield (
            _find_read_errors(archive.folds_path, partial(pl.read_parquet, archive.folds_path, glob=False))
            if has_folds
            else {}
        )
        versions = PromotionLog(archive.promotions_log.read_valid_entries()).versions
        for content in {version.content for version in versions.values()}:
            yield find_block_errors(archive.get_fit_directory(content))
        for batch_directory in archive.list_batch_directories():
            try:
                batch = archive.read_batch(batch_directory)
            except DataError, OSError:
                yield {
                    batch_directory / BATCH_RECORD_FILENAME: "damaged"
                    if (batch_directory / BATCH_RECORD_FILENAME).exists()
                    else "missing"
                }
                continue
            yield (problems := find_mismatched_files(batch_directory, batch.files))
            if LINEAGE_FILE in batch.files and not problems:
                chunk_hashes.update(
                    *ArchivedLineage.model_validate_json(
                        gzip.decompress((batch_directory / LINEAGE_FILE).read_bytes())
                    ).pieces.values()
                )
        for path in map(archive.get_segment_path, sorted(chunk_hashes)):
            yield _find_read_errors(path, partial(_verify_chunk_hash, path))


def _verify_chunk_hash(path: Path) -> None:
    if compute_frame_digest(pl.read_parquet(path, glob=False)) != path.stem:
        raise DataError(f"The content hash of {path} does not match its file name.")


def _find_read_errors(path: Path, read: Callable[[], object]) -> dict[Path, str]:
    """Return `{path: problem}` if calling `read` fails, else an empty dict."""
    try:
        read()
    except DataError, OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return {path: "damaged" if path.exists() else "missing"}
    return {}
