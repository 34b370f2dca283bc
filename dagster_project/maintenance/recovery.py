"""Recovery of lost records (`purgeline recover`): from replicas, or else by recording the loss in the ledger."""

import getpass
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import LedgerScope, LossEntry, ResultEntry
from purgeline.warehouse.ledger.ledger import LEDGER_PATH, Ledger, acquire_ledger_lock, get_ledger_log
from purgeline.warehouse.lock import (
    FORMAT,
    LOCK_FILE_NAME,
    LockFile,
    StudyPins,
    acquire_pins_lock,
    is_lock_truncated,
    parse_valid_lock,
    write_lock,
)
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.serving_records.entries import PromotionDecision
from purgeline.warehouse.serving_records.promotions import PromotionLog
from purgeline.warehouse.store.atomic import read_file, write_file
from purgeline.warehouse.store.integrity import find_mismatched_files
from purgeline.warehouse.store.jsonl_log import JsonlLog
from purgeline.warehouse.store.replicas import list_served_studies, read_replicas
from purgeline.warehouse.timestamps import format_timestamp, to_datetime
from purgeline.workspace.record_evidence import RecordEvidence
from purgeline.workspace.record_loss import (
    RecordLoss,
    count_known_holdout_accesses,
    find_record_losses,
    list_pinned_studies,
)


def recover_records(root: Path, reason: str | None) -> list[str]:
    """Restore the lost records of the workspace at `root` from their replicas, and return a message for each.

    A loss that no replica repairs raises `DataError`, unless there is a `reason` to accept it. Every file that is
    replaced is kept under `records/damaged`.
    """
    archives = [ServingArchive(root, study) for study in list_served_studies(root)]
    logs: dict[str, JsonlLog[Any]] = {LEDGER_PATH: get_ledger_log(root)}
    logs |= {archive.promotions_log.relative_path: archive.promotions_log for archive in archives}
    damaged_directory = root / "records" / "damaged" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
    with acquire_pins_lock(root), acquire_ledger_lock(root):
        initial_losses = find_record_losses(root)
        for loss in initial_losses:
            if loss.path == LOCK_FILE_NAME and (lock := _merge_lock_replicas(root)):
                _keep_damaged_file(root, loss.path, damaged_directory)
                write_lock(root, lock)
            elif loss.path in logs and logs[loss.path].can_restore():
                _keep_damaged_file(root, loss.path, damaged_directory)
                logs[loss.path].restore_from_replicas()
        losses = find_record_losses(root) + [loss for archive in archives for loss in _find_lost_batches(root, archive)]
        lost_paths = [loss.path for loss in losses]
        messages = [f"Restored {loss.path} from its replica." for loss in initial_losses if loss.path not in lost_paths]
        if losses and not (reason and reason.strip()):
            remedy = (
                "No replica repairs this. Restore from version control or a backup. If there is none, "
                "`purgeline recover --reason TEXT` keeps what survives, and records the loss in the ledger."
            )
            raise DataError("\n".join([*messages, *(loss.format_sentence() for loss in losses), remedy]))
        for path in lost_paths:
            _keep_damaged_file(root, path, damaged_directory)
        if reason and losses:
            messages += _record_losses(root, lost_paths, reason)
        if LOCK_FILE_NAME in lost_paths:
            messages += _rebuild_lock(root)
    for archive in archives:
        if archive.promotions_log.relative_path in lost_paths:
            messages.append(_close_lost_versions(root, archive))
        # This rewrites folds.parquet, which is derived from the promotion log.
        with archive.open_for_writing():
            for directory in archive.list_batch_directories():
                if (path := directory.relative_to(root).as_posix()) in lost_paths:
                    (destination := damaged_directory / path).parent.mkdir(parents=True, exist_ok=True)
                    directory.rename(destination)
                    messages.append(f"Moved the forecasts in {path} to {destination.relative_to(root)}.")
    return messages or ["No record is lost."]


def _keep_damaged_file(root: Path, relative_path: str, damaged_directory: Path) -> None:
    if (root / relative_path).is_file() and not (damaged_directory / relative_path).exists():
        write_file(damaged_directory / relative_path, (root / relative_path).read_bytes())


def _merge_lock_replicas(root: Path) -> LockFile | None:
    """Return the pins of the lock's replicas, overridden by its own, or None if no replica is complete."""
    replicas = read_replicas(root, LOCK_FILE_NAME)

    def parse_complete_lock(content: bytes | None) -> LockFile | None:
        return None if content is None or is_lock_truncated(content, replicas) else parse_valid_lock(content)

    if not (locks := list(filter(None, map(parse_complete_lock, reversed(replicas))))):
        return None
    studies: dict[str, StudyPins] = {}
    for lock in filter(None, [*locks, parse_complete_lock(read_file(root / LOCK_FILE_NAME))]):
        studies |= {name: pins for name, pins in lock.studies.items() if pins.geometry or name not in studies}
    return LockFile(format=FORMAT, studies=studies)


def _find_lost_batches(root: Path, archive: ServingArchive) -> Iterator[RecordLoss]:
    for directory in archive.list_batch_directories():
        try:
            names = [path.name for path in find_mismatched_files(directory, archive.read_batch(directory).files)]
        except DataError:
            names = ["its record"]
        if names:
            yield RecordLoss(directory.relative_to(root).as_posix(), "damaged", f"{names[0]} is missing or corrupt")


def _salvage_lock(root: Path) -> LockFile:
    """Return the pins that are complete in the lock, and for other studies the split plan that `.purgeline/` has."""
    lines = (read_file(root / LOCK_FILE_NAME) or b"").splitlines(keepends=True)
    prefixes = (b"".join(lines[:line_count]) for line_count in range(len(lines), 0, -1))
    locks = (parse_valid_lock(prefix) for prefix in prefixes if not is_lock_truncated(prefix))
    lock = next(filter(None, locks), LockFile(format=FORMAT)).model_copy(deep=True)
    for study, split_plan in RecordEvidence(root).read_split_plans().items():
        pins = lock.studies.setdefault(study, StudyPins())
        pins.geometry = pins.geometry or split_plan
    return lock


def _record_losses(root: Path, lost_paths: Sequence[str], reason: str) -> list[str]:
    """Append a `LossEntry` for each of `lost_paths` to the surviving entries of the ledger."""
    log = get_ledger_log(root)
    ledger = Ledger(log.read_valid_entries())
    symbols = {symbol for entry in ledger.entries for symbol in entry.scope.symbols}
    symbols.update(*(pins.geometry.universe for pins in _salvage_lock(root).studies.values() if pins.geometry))
    # Without the lock, the symbols of the lost entries are unknown, and an empty tuple stands for all symbols.
    scope = LedgerScope(
        symbols=() if LOCK_FILE_NAME in lost_paths else tuple(sorted(symbols)),
        start=to_datetime(0),
        end=datetime.now(UTC),
    )
    lost_access_count = max(0, count_known_holdout_accesses(root) - ledger.holdout_access_count)
    log.restore_from_replicas(
        [
            LossEntry(
                scope=scope,
                who=getpass.getuser(),
                reason=reason,
                path=path,
                lost_access_count=lost_access_count if path == LEDGER_PATH else 0,
            )
            for path in lost_paths
        ]
    )
    messages = [f"Recorded the loss of {path} in the ledger." for path in lost_paths]
    if LEDGER_PATH in lost_paths:
        messages.append(
            "The lost entries may have been holdout reads. Every holdout that has begun now counts as read and "
            "needs --again, and reports give their counts as lower bounds."
        )
    return messages


def _rebuild_lock(root: Path) -> Iterator[str]:
    lock = _salvage_lock(root)
    entries = get_ledger_log(root).read_entries()
    for study in sorted(list_pinned_studies(RecordEvidence(root))):
        if study in lock.studies and lock.studies[study].geometry:
            yield f"The split of {study} survives."
            continue
        yield f"The split of {study} is lost. Its next run pins another, which may validate on the old holdout."
        if results := [entry for entry in entries if isinstance(entry, ResultEntry) and entry.study == study]:
            validation_end = format_timestamp(results[-1].scope.end)
            yield f"To keep those rows sealed, first set `split: {{holdout: '{validation_end}'}}` in {study}."
    write_lock(root, lock)
    yield "Any lost pin of a backbone revision or a served model is chosen again by the next run."


def _close_lost_versions(root: Path, archive: ServingArchive) -> str:
    """Reject each version whose decision is lost, so that its number is not used again, and say which one serves."""
    surviving = PromotionLog(archive.promotions_log.read_valid_entries())
    study = archive.study_directory.name
    issued_number = RecordEvidence(root).read_last_version_number(study)
    last_number = max([issued_number, *archive.read_valid_folds()["version"], *surviving.versions])
    archive.promotions_log.restore_from_replicas(
        [
            PromotionDecision(version=number, action="rejected", reason="Its records were lost.")
            for number in range(surviving.next_version_number, last_number + 1)
        ]
    )
    serving = f"version {surviving.champion.number}" if surviving.champion else "its validated fit"
    return f"{study} now serves {serving}. Any later promotion or rollback is lost."
