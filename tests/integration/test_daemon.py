"""The real Dagster daemon on a single-machine workspace, after an outage."""

import os
import signal
import time
from datetime import UTC, datetime

import dagster as dg
import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteInstigatorOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, ScheduleInstigatorData

from helpers.builders import create_plugin_workspace, run_cli
from helpers.service_processes import (
    PLUGIN_SOURCE,
    build_purgeline_command,
    serve_mock_webhook,
    start_process,
    update_config,
    wait_until,
)
from purgeline.resources.dagster_instance import open_instance

pytestmark = pytest.mark.slow


def simulate_daemon_outage(instance, cron, days_ago):
    """Store the schedule state of a daemon that stopped `days_ago` days ago."""
    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("purgeline.definitions"), "__repository__")
    data = ScheduleInstigatorData(cron, time.time() - days_ago * 86400)
    origin = RemoteInstigatorOrigin(repository, "nightly_schedule")
    instance.add_instigator_state(
        InstigatorState(origin, InstigatorType.SCHEDULE, InstigatorStatus.DECLARED_IN_CODE, data)
    )


def test_missed_ticks_are_caught_up_and_a_killed_run_is_reported_and_resumed(tmp_path):
    root = tmp_path / "workspace"
    cron = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
    create_plugin_workspace(root, PLUGIN_SOURCE, models=["sticky"], costs_bps=[])
    (root / "armed").touch()
    with serve_mock_webhook() as hook, open_instance(root) as instance:
        alerts = {"webhook": "${HOOK}", "level": "failure"}
        workspace = update_config(root, schedule={"nightly": cron, "gc": False}, alerts=alerts)
        simulate_daemon_outage(instance, cron, days_ago=3)
        command = build_purgeline_command("service", "daemon", "--workspace", root)
        with start_process(command, tmp_path / "daemon.log", env=os.environ | {"HOOK": hook.url}) as daemon:
            wait_until((root / "stuck").exists, daemon)
            assert "already has a daemon" in run_cli("service", "daemon", cwd=root, HOOK=hook.url).stderr
            os.kill(int((root / "stuck").read_text()), signal.SIGKILL)
            wait_until(lambda: instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS])), daemon)
            retried, killed = instance.get_runs()
            assert (killed.is_failure, retried.parent_run_id) == (True, killed.run_id)
            assert workspace.report("lab").outdated is None
            wait_until(lambda: hook.calls, daemon)
            assert [(body["status"], body["run_id"]) for *_, body in hook.calls] == [("failed", killed.run_id)]

            (root / "purgeline.yaml").write_text("datasets: [")
            wait_until(lambda: len(hook.calls) == 2, daemon)
            assert "not valid YAML" in hook.calls[1][2]["text"]
