"""Dagster sensors: one starts a run when source files change, and one marks killed runs as failed."""

import time
from contextlib import suppress

import dagster as dg

from purgeline.automation.jobs import NIGHTLY_JOB
from purgeline.automation.schedules import request_unattended_run
from purgeline.orchestration.executor import fail_killed_runs
from purgeline.warehouse.as_of.registry import resolve_as_of_tables
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ingest.files import find_files, matches_any_pattern
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import FrozenRecord
from purgeline.workspace.automation_settings import DEFAULT_DEBOUNCE_PERIOD, ScheduleSettings
from purgeline.workspace.graph import WorkspaceGraph

_POLL_INTERVAL_SECONDS = 30


class _FileSensorCursor(FrozenRecord):
    """The cursor of the `new_files` sensor.

    `seen` is the last digest of the files, `since` the Unix time at which it was first observed, and `started_on` the
    digest for which the last run was requested.
    """

    seen: str
    since: float
    started_on: str | None


def build_sensors(graph: WorkspaceGraph) -> list[dg.SensorDefinition]:
    settings = graph.config.schedule or ScheduleSettings()
    status = dg.DefaultSensorStatus
    debounce_period = DEFAULT_DEBOUNCE_PERIOD if settings.new_files is None else settings.new_files

    @dg.sensor(
        job_name=NIGHTLY_JOB,
        description="Starts the nightly job when files were added, changed or removed, once none is being written.",
        minimum_interval_seconds=_POLL_INTERVAL_SECONDS,
        default_status=status.STOPPED if settings.new_files is None else status.RUNNING,
    )
    def new_files(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        # Debounce by observing the files over time. Modification times are not enough, since a copy can preserve them.
        cursor = _FileSensorCursor.model_validate_json(context.cursor) if context.cursor else None
        files_digest = _compute_files_digest(graph)
        if not cursor or cursor.seen != files_digest:
            new_cursor = _FileSensorCursor(
                seen=files_digest, since=time.time(), started_on=cursor.started_on if cursor else None
            )
            context.update_cursor(new_cursor.model_dump_json())
            return dg.SkipReason("Files have changed, and may still be being written.")
        if files_digest == cursor.started_on:
            return dg.SkipReason("No file has changed.")
        if time.time() - cursor.since < debounce_period.total_seconds():
            return dg.SkipReason("Files have changed, and may still be being written.")
        context.update_cursor(cursor.model_copy(update={"started_on": files_digest}).model_dump_json())
        return request_unattended_run(context.instance, NIGHTLY_JOB, settings)

    @dg.sensor(
        description="Marks a run as failed once its process is gone, so that it is reported and the queue moves on.",
        minimum_interval_seconds=_POLL_INTERVAL_SECONDS,
        default_status=status.RUNNING,
    )
    def killed_runs(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        run_ids = fail_killed_runs(graph, context.instance)
        return dg.SkipReason(f"Reported {', '.join(run_ids)}." if run_ids else "No run was killed.")

    return [new_files, killed_runs]


def _compute_files_digest(graph: WorkspaceGraph) -> str:
    """Return a digest of the name, size and modification time of each source file, excluding downloaded ones."""
    file_stats = {}
    for dataset in graph.config.datasets.values():
        bars = () if dataset.source else dataset.files
        local_tables = [table for table in resolve_as_of_tables(dataset).values() if not table.download]
        as_of_patterns = [pattern for table in local_tables for pattern in table.file_patterns]
        for pattern in (*bars, *as_of_patterns, *dataset.actions, *dataset.instruments):
            with suppress(DataError, FileNotFoundError):
                for name in find_files(graph.root, [pattern]):
                    if not matches_any_pattern(name, dataset.exclude):
                        stat = (graph.root / name).stat()
                        file_stats[name] = stat.st_size, stat.st_mtime_ns
    return compute_digest(sorted(file_stats.items()))
