"""The history of published reports, which allows two runs to be compared after their blocks are deleted."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, JsonValue, ValidationError

from purgeline.warehouse.report.leaderboard import PROBABLE_LEAK_CAVEAT, is_leaky
from purgeline.warehouse.store.atomic import write_file

_MAX_RUNS = 60


class AssetVersion(BaseModel):
    """The data version, code version, row count and last timestamp of one asset."""

    data: str
    code: str
    rows: int
    last: int | None


class ReportRun(BaseModel):
    """The record of one published report.

    `report` is the fingerprint of its block. `contest` is the comparison key: runs that share it were scored in the
    same way on the same rows. `sources` maps each source file to its SHA-256.
    """

    study: str
    at: datetime
    report: str
    dagster_run_id: str
    mlflow_run_id: str | None
    simulated: bool
    contest: str
    ranked_by: str
    board: list[dict[str, JsonValue]]
    verdict: dict[str, list[str]]
    settings: dict[str, str]
    assets: dict[str, AssetVersion]
    sources: dict[str, str]

    @property
    def leader(self) -> str | None:
        """The best model, or None for a leaky control or if every model is a probable leak."""
        caveat = str(self.board[0].get("caveat"))
        return None if is_leaky(caveat) or caveat == PROBABLE_LEAK_CAVEAT else str(self.board[0]["model"])

    def is_duplicate_of(self, other: ReportRun) -> bool:
        """Return whether this record equals `other`, ignoring the time and the run ids."""
        ignored_fields = {"at", "dagster_run_id", "mlflow_run_id"}
        return self.model_dump(exclude=ignored_fields) == other.model_dump(exclude=ignored_fields)


def list_report_runs(state_directory: Path, study: str) -> dict[int, Path]:
    """Return the record paths of `study`, keyed by run number, oldest first."""
    paths = (state_directory / "runs" / study).glob("[0-9]*.json")
    return dict(sorted((int(number), path) for path in paths if (number := path.name.partition(".")[0]).isdecimal()))


def read_report_run(path: Path) -> ReportRun | None:
    """Return the record at `path`, or None if it is corrupt or missing, so that the history only omits it."""
    try:
        return ReportRun.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def read_last_report_run(state_directory: Path, study: str) -> ReportRun | None:
    """Return the latest record of `study`, or None if there is none or it is unreadable."""
    run_paths = list_report_runs(state_directory, study)
    return read_report_run(run_paths[max(run_paths)]) if run_paths else None


def record_report_run(state_directory: Path, run: ReportRun) -> None:
    """Append `run` to the history, unless it duplicates the latest record.

    Beyond `_MAX_RUNS`, the oldest runs that only added bars are evicted first, so that nightly updates do not evict
    experiments.
    """
    run_paths = list_report_runs(state_directory, run.study)
    previous = read_last_report_run(state_directory, run.study)
    if previous and run.is_duplicate_of(previous):
        return
    is_data_update = previous and (previous.settings, previous.board) == (run.settings, run.board)
    name = f"{max(run_paths, default=0) + 1}{'.bars' if is_data_update else ''}.json"
    write_file(state_directory / "runs" / run.study / name, run.model_dump_json())
    eviction_order = sorted(list(run_paths.values())[:-1], key=lambda path: ".bars" not in path.suffixes)
    for path in eviction_order[: max(0, len(run_paths) + 1 - _MAX_RUNS)]:
        path.unlink(missing_ok=True)


def flatten_settings(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted name, text) for each leaf of the nested `settings`. Values other than strings become JSON."""
    for name, setting in settings.items():
        if isinstance(setting, dict):
            yield from flatten_settings(setting, f"{prefix}{name}.")
        else:
            yield prefix + name, setting if isinstance(setting, str) else json.dumps(setting)
