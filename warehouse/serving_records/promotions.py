"""A study's promotion log: its model versions, and which of them is serving."""

from dataclasses import dataclass

import polars as pl

from purgeline.warehouse.arrays import TIME
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.entries import PromotionDecision, PromotionLogEntry, ServedVersion
from purgeline.warehouse.timestamps import to_datetime

_FOLDS_SCHEMA: dict[str, pl.DataType | type[pl.DataType]] = {
    "version": pl.Int32,
    "model": pl.String,
    "fold": pl.Int32,
    "state": pl.String,
    "trained_from": TIME,
    "trained_until": TIME,
    "decided_at": TIME,
    "reason": pl.String,
}


@dataclass(frozen=True)
class PromotionLog:
    """An append-only list of versions and decisions, oldest first."""

    entries: list[PromotionLogEntry]

    @property
    def versions(self) -> dict[int, ServedVersion]:
        return {entry.number: entry for entry in self.entries if isinstance(entry, ServedVersion)}

    @property
    def decisions(self) -> list[PromotionDecision]:
        return [entry for entry in self.entries if isinstance(entry, PromotionDecision)]

    @property
    def served_versions(self) -> list[ServedVersion]:
        """Each version that the serving alias has moved to, in order."""
        versions = self.versions
        return [versions[decision.version] for decision in self.decisions if decision.action != "rejected"]

    @property
    def champion(self) -> ServedVersion | None:
        return next(reversed(self.served_versions), None)

    @property
    def next_version_number(self) -> int:
        """The lowest number that has no decision. A version that was lost keeps its number through its decision."""
        return max((decision.version for decision in self.decisions), default=0) + 1

    def require_version(self, number: int) -> ServedVersion:
        """Return the version that issued a forecast, by its `number`. Raise `DataError` if its entry is lost."""
        if not (version := self.versions.get(number)):
            raise DataError(f"Version {number} issued these forecasts, but its entry in promotions.jsonl is lost.")
        return version

    def find_version(self, content: str, signature: str) -> ServedVersion | None:
        """Return the version with this `content` digest and `signature`, or None."""
        return next(
            (
                version
                for version in self.versions.values()
                if (version.content, version.signature) == (content, signature)
            ),
            None,
        )

    def restore_version(self, content: str) -> ServedVersion:
        """Promote again the previously served fit `content` of the serving fold, and return the serving version.

        This applies when a data correction is reverted. A manual rollback is never undone.
        """
        serving = self.served_versions[-1]
        alias_moves = [decision for decision in self.decisions if decision.action != "rejected"]
        earlier = self.find_version(content, serving.signature)
        if (
            earlier
            and earlier is not serving
            and earlier.fold == serving.fold
            and earlier in self.served_versions
            and alias_moves[-1].action == "promoted"
        ):
            reason = "Its rows are again those that it was fitted on."
            self.entries.append(PromotionDecision(version=earlier.number, action="promoted", reason=reason))
        return self.served_versions[-1]

    def to_table(self) -> pl.DataFrame:
        """Return one row per version, with its state and its latest decision."""
        latest_decisions = {decision.version: decision for decision in self.decisions}
        champion = self.champion
        records = []
        for number, version in self.versions.items():
            decision = latest_decisions[number]
            state = "serving" if version is champion else "rejected" if decision.action == "rejected" else "retired"
            training_span = map(to_datetime, version.fold.get_span(Role.FIT, Role.STOP))
            records.append(
                (number, version.model, version.fold.number, state, *training_span, decision.at, decision.reason)
            )
        return pl.DataFrame(records, _FOLDS_SCHEMA, orient="row")
