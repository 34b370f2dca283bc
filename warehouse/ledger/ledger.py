"""Reading, querying and appending to `records/ledger.jsonl`, an append-only log with one entry per line."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from purgeline.warehouse.ledger.entries import (
    HoldoutAccess,
    LedgerEntry,
    LedgerScope,
    LossEntry,
    PlaceboFailure,
    ResultEntry,
    TrialEntry,
)
from purgeline.warehouse.lock import LockFile, edit_study_pins, read_lock
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.atomic import acquire_file_lock
from purgeline.warehouse.store.jsonl_log import JsonlLog
from purgeline.warehouse.store.store import STATE_DIRECTORY_NAME
from purgeline.warehouse.timestamps import format_timestamp

LEDGER_PATH = "records/ledger.jsonl"
_ENTRY_ADAPTER: TypeAdapter[LedgerEntry] = TypeAdapter(LedgerEntry)


@dataclass(frozen=True)
class Ledger:
    """The ledger's entries, oldest first."""

    entries: list[LedgerEntry]

    @property
    def model_ids(self) -> set[str]:
        """The id of every model that a trial or a holdout read names."""
        entries = (entry for entry in self.entries if not isinstance(entry, ResultEntry | LossEntry))
        return {model_id for entry in entries for model_id in entry.models}

    @property
    def holdout_access_count(self) -> int:
        """The number of holdout accesses in the workspace, including those whose loss was accepted."""
        lost_count = sum(entry.lost_access_count for entry in self.entries if isinstance(entry, LossEntry))
        return lost_count + sum(isinstance(entry, HoldoutAccess) for entry in self.entries)

    def find_ledger_losses(self, scope: LedgerScope) -> list[LossEntry]:
        """Return the accepted losses of ledger entries that may have concerned rows of `scope`."""
        losses = (entry for entry in self.entries if isinstance(entry, LossEntry) and entry.path == LEDGER_PATH)
        return [loss for loss in losses if loss.affects(scope)]

    def describe_holdout_reads(self, holdout: LedgerScope) -> list[str]:
        """Return one sentence for each time that scores on any rows of `holdout` were shown.

        Each holdout access counts as one read. So does each study that validated on those rows, or scored them as
        forward rows, and each loss of ledger entries.
        """
        reads: dict[object, str] = {}
        for index, entry in enumerate(self.entries):
            timestamp = format_timestamp(entry.at)
            if isinstance(entry, HoldoutAccess) and not entry.upgrade and entry.scope.overlaps(holdout):
                models = ", ".join(entry.models.values())
                reads[index] = f"{timestamp}: {entry.who} opened it for {models} of {entry.study}: {entry.reason}"
            elif isinstance(entry, TrialEntry) and entry.scope.overlaps(holdout):
                reads.setdefault(
                    (entry.study, entry.role), f"{timestamp}: {entry.study} scored some of it as {entry.role}"
                )
        for loss in self.find_ledger_losses(holdout):
            reads[loss] = (
                f"{format_timestamp(loss.at)}: {loss.who} accepted the loss of ledger entries, "
                f"which may have been reads: {loss.reason}"
            )
        return list(reads.values())

    def find_holdout_accesses(self, holdout: LedgerScope) -> list[HoldoutAccess]:
        """Return the accesses whose scope covers all of `holdout`."""
        return [entry for entry in self.entries if isinstance(entry, HoldoutAccess) and entry.scope.covers(holdout)]

    def count_tried_configurations(self, validation: LedgerScope) -> int:
        """Return the number of distinct configurations that were validated on any rows of `validation`."""
        trials = (entry for entry in self.entries if isinstance(entry, TrialEntry) and entry.role == Role.VALIDATION)
        return len({identity for trial in trials if trial.scope.overlaps(validation) for identity in trial.models})

    def get_ranked_results(self, comparison_key: str, higher_is_better: bool = True) -> list[ResultEntry]:
        """Return the latest result of each configuration with `comparison_key` that failed no placebo, best first."""
        failures = self.get_placebo_failures(comparison_key)
        results_by_identity = {
            entry.identity: entry
            for entry in self.entries
            if isinstance(entry, ResultEntry) and entry.contest == comparison_key and entry.identity not in failures
        }
        return sorted(results_by_identity.values(), key=lambda result: result.value, reverse=higher_is_better)

    def get_placebo_failures(self, comparison_key: str) -> dict[str, str]:
        """Return the evidence against each configuration with `comparison_key` that failed a placebo, by identity."""
        return {
            identity: entry.evidence
            for entry in self.entries
            if isinstance(entry, PlaceboFailure) and entry.contest == comparison_key
            for identity in entry.models
        }

    def record_trial(self, trial: TrialEntry) -> None:
        """Append the part of `trial` that earlier trials do not record."""
        if unrecorded_trial := self.get_unrecorded_trial(trial):
            self.entries.append(unrecorded_trial)

    def get_unrecorded_trial(self, trial: TrialEntry) -> TrialEntry | None:
        """Return `trial` without the models that trials with a covering scope record, or None if it adds nothing."""
        earlier_trials = (entry for entry in self.entries if isinstance(entry, TrialEntry) and entry.role == trial.role)
        covering_trials = [entry for entry in earlier_trials if entry.scope.covers(trial.scope)]
        new_models = {
            identity: name
            for identity, name in trial.models.items()
            if not any(identity in entry.models for entry in covering_trials)
        }
        return trial.model_copy(update={"models": new_models}) if new_models or not covering_trials else None


def get_ledger_log(workspace: Path) -> JsonlLog[LedgerEntry]:
    return JsonlLog(workspace, LEDGER_PATH, _ENTRY_ADAPTER)


def acquire_ledger_lock(workspace: Path) -> AbstractContextManager[None]:
    """Return the inter-process lock that guards writing the ledger."""
    return acquire_file_lock(workspace / STATE_DIRECTORY_NAME / "ledger.lock")


def read_ledger(workspace: Path) -> Ledger:
    """Return the ledger of `workspace`, in which each entry's scope includes the aliases of its symbols."""
    lock = read_lock(workspace)
    return Ledger([_add_scope_aliases(entry, lock) for entry in get_ledger_log(workspace).read_entries()])


def _add_scope_aliases(entry: LedgerEntry, lock: LockFile) -> LedgerEntry:
    if (symbols := lock.add_aliases(entry.scope.symbols)) == entry.scope.symbols:
        return entry
    return entry.model_copy(update={"scope": entry.scope.model_copy(update={"symbols": symbols})})


@contextmanager
def edit_ledger(workspace: Path) -> Iterator[Ledger]:
    """Yield the ledger of `workspace` under an exclusive lock, and write appended entries atomically on exit.

    Each new holdout access is then counted in the lock file, which reveals a later loss of its entry.
    """
    with acquire_ledger_lock(workspace):
        ledger = read_ledger(workspace)
        initial_count = len(ledger.entries)
        yield ledger
        get_ledger_log(workspace).append_entries(ledger.entries[initial_count:])
    for entry in ledger.entries[initial_count:]:
        if isinstance(entry, HoldoutAccess):
            with edit_study_pins(workspace, entry.study) as pins:
                pins.holdout_accesses = (pins.holdout_accesses or 0) + 1
