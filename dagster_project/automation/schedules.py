"""Cron schedules for the jobs, and the freshness policies that they imply for assets."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from purgeline.assets.engine.retry_policy import UNATTENDED_TAG
from purgeline.assets.engine.step import Step
from purgeline.automation.jobs import GC_JOB, NIGHTLY_JOB, REFIT_JOB
from purgeline.orchestration.dagster_internals import cron_string_iterator
from purgeline.workspace.automation_settings import ScheduleSettings
from purgeline.workspace.graph import WorkspaceGraph

_REFERENCE_TIMESTAMP = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
_HOUR_SECONDS = 3600
_TWO_MONTHS_SECONDS = 62 * 86400


def build_schedules(graph: WorkspaceGraph) -> list[dg.ScheduleDefinition]:
    """Build the configured schedules. After missed ticks, Dagster runs only the last, which does the work of all."""
    if not (settings := graph.config.schedule):
        return []
    crons = {
        NIGHTLY_JOB: settings.nightly,
        REFIT_JOB: graph.refit_steps and _get_refit_cron(settings),
        GC_JOB: settings.gc,
    }
    return [_define_schedule(job, cron, settings) for job, cron in crons.items() if cron]


def _define_schedule(job: str, cron: str, settings: ScheduleSettings) -> dg.ScheduleDefinition:
    def evaluate_tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        return request_unattended_run(context.instance, job, settings)

    return dg.ScheduleDefinition(
        name=f"{job}_schedule",
        description=f"Starts the {job} job, as `schedule.{job}` in purgeline.yaml says.",
        job_name=job,
        cron_schedule=cron,
        execution_timezone=settings.timezone,
        execution_fn=evaluate_tick,
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )


def request_unattended_run(
    instance: dg.DagsterInstance, job: str, settings: ScheduleSettings
) -> dg.RunRequest | dg.SkipReason:
    """Request a run of `job`, or skip if one is queued.

    A run reads the files when it starts, so the queued run does all that a second one would.
    """
    if instance.get_runs_count(dg.RunsFilter(job_name=job, statuses=[dg.DagsterRunStatus.QUEUED])):
        return dg.SkipReason(f"A {job} run is already waiting.")
    retry_tags = {"dagster/max_retries": "2", "dagster/retry_strategy": "ALL_STEPS"}
    timeout_tags = {"dagster/max_runtime": str(int(settings.timeout.total_seconds()))}
    return dg.RunRequest(tags={UNATTENDED_TAG: "true"} | retry_tags | timeout_tags)


def _get_refit_cron(settings: ScheduleSettings) -> str | None:
    """Return the cron expression of the refit job: daily, an hour after the nightly job starts.

    The job only polls; the lock and the data determine which refits are due.
    """
    if not settings.refit:
        return None
    nightly_tick = _get_next_tick(_REFERENCE_TIMESTAMP, settings.nightly or "30 0 * * *", settings.timezone)
    return f"{nightly_tick.minute} {(nightly_tick.hour + 1) % 24} * * *"


def build_freshness_policies(graph: WorkspaceGraph) -> dict[Step, dg.FreshnessPolicy]:
    """Return a freshness policy for each step that a schedule keeps up to date."""
    policies: dict[Step, dg.FreshnessPolicy] = {}
    if settings := graph.config.schedule:
        for cron, steps in ((_get_refit_cron(settings), graph.refit_steps), (settings.nightly, graph.nightly_steps)):
            if cron:
                policies |= dict.fromkeys(steps, _create_freshness_policy(cron, settings.timezone))
    return policies


def _create_freshness_policy(cron: str, timezone: str) -> dg.FreshnessPolicy:
    """Return a policy that warns after 1.25 times the longest gap between ticks of `cron`, and fails after 2.25."""
    timestamp = _REFERENCE_TIMESTAMP
    max_gap_seconds = 0.0
    while timestamp < _REFERENCE_TIMESTAMP + _TWO_MONTHS_SECONDS:
        next_timestamp = _get_next_tick(timestamp, cron, timezone).timestamp()
        max_gap_seconds = max(max_gap_seconds, next_timestamp - timestamp)
        timestamp = max(next_timestamp, timestamp + _HOUR_SECONDS)
    gap = timedelta(seconds=max_gap_seconds)
    return dg.FreshnessPolicy.time_window(fail_window=2.25 * gap, warn_window=1.25 * gap)


def _get_next_tick(after: float, cron: str, timezone: str) -> datetime:
    return next(cron_string_iterator(after + 1, cron, timezone))
