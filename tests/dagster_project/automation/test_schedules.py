"""The `schedule:` settings, and the Dagster schedules, sensor and freshness policies built from them."""

import os
from datetime import timedelta
from itertools import islice

import dagster as dg
import pytest
from dagster._utils.schedules import cron_string_iterator, is_valid_cron_string

from helpers.builders import configure_workspace, parse_utc
from helpers.service_processes import update_config
from purgeline.automation import sensors
from purgeline.automation.schedules import build_freshness_policies, build_schedules, request_unattended_run
from purgeline.definitions import defs
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.settings import validate_settings
from purgeline.workspace.automation_settings import ScheduleSettings
from purgeline.workspace.graph import WorkspaceGraph


def create_scheduled_graph(root, **schedule):
    datasets = {"btc": {"files": "data/*.csv", "interval": "15m", "exclude": "data/old.csv", "funding": "funding.csv"}}
    lab = {"recipe": "quantile-lab", "dataset": "btc", "models": ["vol-table"], "controls": []}
    configure_workspace(root, datasets=datasets, studies={"lab": lab}, schedule=schedule)
    return WorkspaceGraph(root)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nightly": "00:30"}, "not a cron expression. Write minute, hour"),
        ({"nightly": "0 30 * * *"}, "'30' for the hour. Use *, or numbers from 0 to 23"),
        ({"gc": "0 0 * * sunday"}, "'sunday' for the weekday"),
        ({"nightly": "*/0 * * * *"}, "'*/0' for the minute"),
        ({"nightly": "0 0 30 2 *"}, "a date that does not exist"),
        ({"nightly": "0 0 30 feb *"}, "a date that does not exist"),
        ({"nightly": "0 0 30-31 2 *"}, "a date that does not exist"),
        ({"gc": "0 0 31 apr,jun *"}, "a date that does not exist"),
        ({"gc": "0 0 31 2/12 *"}, "a date that does not exist"),
        ({"timezone": "EST5"}, "not a time zone"),
        ({"timezone": "../etc"}, "not a time zone"),
        ({"nigthly": "0 0 * * *"}, "Did you mean 'nightly'"),
    ],
)
def test_an_invalid_schedule_reports_the_remedy(settings, message):
    with pytest.raises(DataError) as raised:
        validate_settings(ScheduleSettings, settings)
    assert message in str(raised.value)


@pytest.mark.parametrize("cron", ["@daily", "*/15 9-16 * * MON-FRI", "05 0,12 1 jan,jul *", "0 0 * * 7", "0 0 29 2 *"])
def test_dagster_accepts_every_validated_cron_expression(cron):
    assert is_valid_cron_string(ScheduleSettings(nightly=cron).nightly)


def test_the_config_defines_running_schedules_named_jobs_and_freshness(tmp_path, monkeypatch):
    create_scheduled_graph(tmp_path, nightly="30 23 * * *", refit="7d", timezone="America/New_York")
    monkeypatch.setenv("PURGELINE_WORKSPACE", str(tmp_path))
    repository = defs().get_repository_def()
    crons = {definition.job_name: definition.cron_schedule for definition in repository.schedule_defs}
    assert crons == {"nightly": "30 23 * * *", "refit": "30 0 * * *", "gc": "0 12 * * 0"}
    assert {definition.default_status for definition in repository.schedule_defs} == {dg.DefaultScheduleStatus.RUNNING}
    assert repository.get_sensor_def("new_files").default_status == dg.DefaultSensorStatus.STOPPED
    assert {"nightly", "refit", "rollback", "rebuild", "gc"} < set(repository.job_names)
    nightly_keys, refit_keys = (
        {key.to_user_string() for key in repository.get_job(name).asset_layer.selected_asset_keys}
        for name in ("nightly", "refit")
    )
    assert {"btc/bars", "lab/forecasts", "lab/monitoring", "lab/report"} < nightly_keys
    assert refit_keys - nightly_keys == {"lab/refits", "lab/promotions"}
    policy = repository.asset_graph.get(dg.AssetKey(["lab", "forecasts"])).freshness_policy
    assert policy.warn_window.to_timedelta() == timedelta(hours=30)
    with pytest.raises(dg.DagsterInvalidConfigError, match="version"):
        dg.validate_run_config(
            repository.get_job("rollback"), {"ops": {"roll_back": {"config": {"study": "lab", "version": "x"}}}}
        )

    nightly = repository.get_schedule_def("nightly_schedule")
    ticks = cron_string_iterator(
        parse_utc("2025-03-08 12:00").timestamp(), nightly.cron_schedule, nightly.execution_timezone
    )
    assert list(islice(ticks, 2)) == [parse_utc("2025-03-09 04:30"), parse_utc("2025-03-10 03:30")]


def test_a_weekend_does_not_make_a_weekday_schedule_stale(tmp_path):
    graph = create_scheduled_graph(tmp_path, nightly="0 18 * * 1-5", gc=False)
    assert [definition.job_name for definition in build_schedules(graph)] == ["nightly"]
    assert {definition.warn_window.to_timedelta() for definition in build_freshness_policies(graph).values()} == {
        timedelta(days=3.75)
    }


def test_a_tick_is_skipped_only_if_a_run_of_its_job_is_queued():
    class InstanceWithQueuedRun:
        def get_runs_count(self, filters):
            return (filters.job_name, filters.statuses) == ("nightly", [dg.DagsterRunStatus.QUEUED])

    assert isinstance(request_unattended_run(InstanceWithQueuedRun(), "nightly", ScheduleSettings()), dg.SkipReason)
    assert isinstance(request_unattended_run(InstanceWithQueuedRun(), "gc", ScheduleSettings()), dg.RunRequest)


def test_the_file_sensor_debounces_changes_and_fires_once(tmp_path, monkeypatch):
    sensor, _ = sensors.build_sensors(create_scheduled_graph(tmp_path, new_files="2m"))
    assert sensor.default_status == dg.DefaultSensorStatus.RUNNING
    context = dg.build_sensor_context(dg.DagsterInstance.ephemeral())
    clock = [0.0]
    monkeypatch.setattr(sensors, "time", type("Clock", (), {"time": lambda: clock[0]}))

    def evaluate_sensor(**contents):
        """Write `contents` with a fixed modification time, advance a minute, and return whether a run is requested."""
        for name, text in contents.items():
            path = tmp_path / ("" if name == "funding" else "data") / f"{name}.csv"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            os.utime(path, (1, 1))
        clock[0] += 60
        return isinstance(sensor(context), dg.RunRequest)

    assert [
        evaluate_sensor(a="1"),
        evaluate_sensor(a="12"),
        evaluate_sensor(a="123"),
        evaluate_sensor(),
        evaluate_sensor(),
        evaluate_sensor(),
    ] == [0, 0, 0, 0, 1, 0]
    assert [evaluate_sensor(old="1"), evaluate_sensor(), evaluate_sensor()] == [0, 0, 0]
    assert [evaluate_sensor(funding="1"), evaluate_sensor(), evaluate_sensor()] == [0, 0, 1]
    (tmp_path / "data/a.csv").unlink()
    assert [evaluate_sensor(), evaluate_sensor(), evaluate_sensor()] == [0, 0, 1]


def test_only_gpu_steps_use_the_gpu_queue_and_only_with_device_cuda(tmp_path, monkeypatch):
    create_scheduled_graph(tmp_path)
    monkeypatch.setenv("PURGELINE_WORKSPACE", str(tmp_path))

    def get_gpu_queue_ops(device):
        lab = {"recipe": "quantile-lab", "dataset": "btc", "models": ["lightgbm", "location-scale-tokens"]}
        update_config(tmp_path, executor="celery", device=device, studies={"lab": lab})
        ops = [op for asset in defs().assets for op in asset.node_def.iterate_op_defs()]
        return {op.name.rpartition("__")[0] for op in ops if op.tags["dagster-celery/queue"] == "gpu"}

    assert get_gpu_queue_ops("auto") == set()
    gpu = get_gpu_queue_ops("cuda")
    assert {"lab__embeddings", "lab__models__location_scale_tokens", "lab__predictions"} <= gpu
    assert not gpu & {"btc__bars", "lab__features", "lab__models__lightgbm"}
