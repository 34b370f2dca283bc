"""Detection of a deleted, truncated or corrupt lock file, ledger or promotion log.

Each is compared with its replicas, or with `RecordEvidence` if it has none. The replicas and the evidence are read
before the record, so a concurrent run causes no false alarm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import ResultEntry, TrialEntry
from purgeline.warehouse.ledger.ledger import LEDGER_PATH, Ledger, get_ledger_log
from purgeline.warehouse.lock import LOCK_FILE_NAME, is_lock_truncated, parse_valid_lock, read_lock
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.store.atomic import read_file
from purgeline.warehouse.store.replicas import list_served_studies, read_replicas
from purgeline.workspace.record_evidence import RecordEvidence

RECOVERY_HINT = "Restore from version control or a backup, or run `purgeline recover`."


@dataclass(frozen=True)
class RecordLoss:
    """A record that is `missing`, `truncated` or `damaged`. `path` is relative to the workspace."""

    path: str
    problem: str
    evidence: str

    def format_sentence(self) -> str:
        return f"{self.path} is {self.problem}: {self.evidence}."


def require_intact_records(root: Path) -> None:
    """Raise `DataError` if the workspace at `root` has lost any part of its lock, ledger or promotion logs."""
    if losses := find_record_losses(root):
        raise DataError("\n".join([*(loss.format_sentence() for loss in losses), RECOVERY_HINT]))


def find_record_losses(root: Path) -> list[RecordLoss]:
    """Return the loss, if any, of the lock, of the ledger and of each promotion log in the workspace at `root`."""
    evidence = RecordEvidence(root)
    finders: dict[str, Callable[[RecordEvidence], str | None]] = {
        LOCK_FILE_NAME: _find_lost_pins,
        LEDGER_PATH: _find_lost_ledger_entries,
    }
    for study in list_served_studies(root):
        finders[ServingArchive(root, study).promotions_log.relative_path] = partial(_find_lost_promotions, study)
    losses = []
    for path, find_loss in finders.items():
        try:
            if reason := find_loss(evidence):
                losses.append(RecordLoss(path, "truncated" if (root / path).exists() else "missing", reason))
        except DataError as error:
            losses.append(RecordLoss(path, "damaged", str(error).partition(". ")[0]))
    return losses


def count_known_holdout_accesses(root: Path) -> int:
    """Return the number of holdout accesses that the lock of the workspace at `root` has counted."""
    lock = parse_valid_lock(read_file(root / LOCK_FILE_NAME))
    return sum(pins.holdout_accesses or 0 for pins in lock.studies.values()) if lock else 0


def list_pinned_studies(evidence: RecordEvidence) -> set[str]:
    """Return the studies whose split must have been pinned, since they have results or ledger entries."""
    entries = get_ledger_log(evidence.root).read_valid_entries()
    return {
        *evidence.validated_studies,
        *evidence.read_manifests("splits"),
        *(entry.study for entry in entries if entry.study),
    }


def _find_lost_pins(evidence: RecordEvidence) -> str | None:
    root = evidence.root
    replicas = {
        content: replica for content in read_replicas(root, LOCK_FILE_NAME) if (replica := parse_valid_lock(content))
    }
    expected_studies = set() if replicas else list_pinned_studies(evidence)
    content = read_file(root / LOCK_FILE_NAME)
    split_plans = {name: pins.geometry for name, pins in read_lock(root).studies.items() if pins.geometry}
    for replica in replicas.values():
        # A study that was renamed in the lock keeps its seal.
        renamed_plans = [plan for name, plan in split_plans.items() if name not in replica.studies]
        expected_studies.update(
            name for name, pins in replica.studies.items() if pins.geometry and pins.geometry not in renamed_plans
        )
    if lost_studies := sorted(expected_studies - split_plans.keys()):
        return f"it had pinned the split of {', '.join(lost_studies)}"
    return "its last lines are lost" if content is not None and is_lock_truncated(content, replicas) else None


def _find_lost_ledger_entries(evidence: RecordEvidence) -> str | None:
    log = get_ledger_log(evidence.root)
    access_count = count_known_holdout_accesses(evidence.root)
    if not log.has_replica() and (reason := _compare_ledger_with_evidence(evidence)):
        return reason
    lost_lines = log.find_lost_lines()
    ledger = Ledger(log.read_entries())
    if lost_lines:
        return f"a replica has {len(lost_lines):,} of its entries that it lacks"
    if ledger.holdout_access_count < access_count:
        return f"it has {ledger.holdout_access_count} holdout openings, and {LOCK_FILE_NAME} counts {access_count}"
    return None


def _compare_ledger_with_evidence(evidence: RecordEvidence) -> str | None:
    validated_studies = evidence.validated_studies
    summaries = evidence.read_ledger_summaries()
    opened_studies = [study for study, manifest in evidence.read_manifests("holdout").items() if manifest.blocks]
    last_origins = evidence.read_last_run_origins()
    ledger = Ledger(get_ledger_log(evidence.root).read_entries())
    trials = [entry for entry in ledger.entries if isinstance(entry, TrialEntry)]
    result_times = {entry.at for entry in ledger.entries if isinstance(entry, ResultEntry)}
    if validated_studies and not trials:
        return f"it had recorded the trials of {', '.join(sorted(validated_studies))}"
    if opened_studies and not ledger.holdout_access_count:
        return f"it had recorded that the holdout of {opened_studies[0]} was opened"
    for summary in summaries:
        if summary.opening_count > ledger.holdout_access_count:
            return f"it has {ledger.holdout_access_count} holdout openings, and a report lists {summary.opening_count}"
        if any(recorded_at not in result_times for _, _, recorded_at, *_ in summary.results):
            return "a report lists results that it lacks"
    for study, origin in last_origins.items():
        if not any(trial.role == Role.FORWARD and trial.scope.end > origin for trial in trials):
            return f"it had recorded the forward rows that {study} issued forecasts for"
    return None


def _find_lost_promotions(study: str, evidence: RecordEvidence) -> str | None:
    archive = ServingArchive(evidence.root, study)
    log = archive.promotions_log
    version_numbers = [0 if log.has_replica() else evidence.read_last_version_number(study)]
    folds = archive.read_valid_folds()
    lost_lines = log.find_lost_lines()
    promotions = archive.read_promotions()
    if lost_lines:
        return f"a replica has {len(lost_lines):,} of its entries that it lacks"
    if (number := max([*version_numbers, *folds["version"], *promotions.versions])) >= promotions.next_version_number:
        return f"it had recorded a decision on version {number}"
    if not {decision.at for decision in promotions.decisions}.issuperset(folds["decided_at"]):
        return "folds.parquet lists a decision that it lacks"
    return None
