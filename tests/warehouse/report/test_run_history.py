from helpers.builders import START
from purgeline.warehouse.report.run_history import ReportRun, list_report_runs, read_report_run, record_report_run


def make_report_run(seed, bars):
    ids = {"report": bars, "dagster_run_id": "", "mlflow_run_id": None, "contest": ""}
    results = {"ranked_by": "r2", "board": [], "verdict": {}, "assets": {}, "simulated": True}
    return ReportRun(study="lab", at=START, settings={"seed": seed}, sources={"bars.csv": bars}, **ids, **results)


def test_data_updates_evict_no_experiment_and_duplicates_are_skipped(tmp_path):
    for seed in "0112":
        record_report_run(tmp_path, make_report_run(seed, "first"))
    for night in range(70):
        record_report_run(tmp_path, make_report_run("2", str(night)))
    run_paths = list_report_runs(tmp_path, "lab")
    assert list(run_paths) == [1, 2, 3, *range(17, 74)]
    assert [read_report_run(run_paths[number]).settings["seed"] for number in (1, 2, 3)] == ["0", "1", "2"]


def test_corrupt_record_does_not_prevent_recording_a_run(tmp_path):
    record_report_run(tmp_path, run := make_report_run("0", "first"))
    list_report_runs(tmp_path, "lab")[1].write_text("{")
    record_report_run(tmp_path, run)
    assert list(map(read_report_run, list_report_runs(tmp_path, "lab").values())) == [None, run]
