"""The dry run, compared with what the run then builds, and the rebuild limit of scheduled runs."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

from helpers.builders import edit_bars, parse_utc
from purgeline.cli import app
from purgeline.planning.forced_rebuild import force_rebuild
from purgeline.planning.rebuild_limit import RebuildLimitError, check_rebuild_limit
from purgeline.warehouse.store import code_version

PRICES = ("open", "high", "low", "close")


def snapshot_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def revise_prices(lab, predicate, symbols=("SIM1",)):
    for symbol in symbols:
        edit_bars(lab.root / "data" / f"{symbol}.parquet", predicate, **{name: pl.col(name) * 1.01 for name in PRICES})


def verify_dry_run(lab):
    """Return the dry run's changes, after asserting that it modified no file and that a real run matches it."""
    before = snapshot_files(lab.root)
    changes = lab.plan_changes()
    assert snapshot_files(lab.root) == before
    built = lab.build()
    for key, change in changes.items():
        if change.action != "may" and change.blocks is not None:
            assert built.get(key, 0) == change.blocks, key
    return changes


def check_scheduled_run(lab, max_rebuild=0.5):
    graph = lab.graph
    check_rebuild_limit(graph, graph.steps, max_rebuild)


def test_a_week_of_new_bars_names_its_files_passes_the_limit_and_retrains_nothing(lab):
    assert {change.action for change in lab.plan_changes().values()} == {"reuse"}
    lab.write_bars_until("2024-03-08")
    check_scheduled_run(lab, 0)
    changes = verify_dry_run(lab)
    assert changes["sim/files"].reasons == ["data/SIM1.parquet, data/SIM2.parquet changed"]
    assert (changes["lab/features"].blocks, changes["lab/features"].of) == (2, 4)
    assert {change.action for key, change in changes.items() if "/models/" in key} == {"reuse"}
    assert (changes["lab/predictions"].action, changes["lab/metrics"].action) == ("build", "may")


def test_a_corrected_training_bar_rebuilds_one_block_of_each_table_and_passes_the_limit(lab):
    revise_prices(lab, pl.col("ts") == parse_utc("2023-10-20"))
    check_scheduled_run(lab, 0.01)
    changes = verify_dry_run(lab)
    assert [changes[key].blocks for key in ("sim/bars", "lab/features", "lab/labels")] == [1, 1, 1]
    assert changes["lab/models/mean"].reasons == ["new values in lab/features, lab/labels"]


def test_a_rewritten_history_exceeds_the_rebuild_limit(lab):
    revise_prices(lab, pl.col("ts") < parse_utc("2024-02-01"), ["SIM1", "SIM2"])
    with pytest.raises(RebuildLimitError, match=r"81% of the bars of sim.*data/SIM1.parquet"):
        check_scheduled_run(lab)
    check_scheduled_run(lab, 0.9)


def test_a_setting_that_retrains_everything_exceeds_the_limit_and_is_reported(lab):
    lab.configure(seed=3)
    with pytest.raises(RebuildLimitError, match=r"100% of the fits of lab.*seed \(0 to 3\).*`purgeline run`"):
        check_scheduled_run(lab)
    assert verify_dry_run(lab)["lab/models/mean"].reasons == ["the settings changed: task.seed (0 to 3)"]
    check_scheduled_run(lab, 0)


def test_a_new_model_and_an_edited_one_pass_the_limit(lab):
    source = (lab.root / "mine.py").read_text().replace("nanmean", "nanmedian")
    lab.configure(source, models=["vol-table", "mean", "clock-table"])
    check_scheduled_run(lab)
    changes = verify_dry_run(lab)
    assert changes["lab/models/clock_table"].reasons == ["it is not built yet"]
    assert changes["lab/models/mean"].reasons[0] == "the code changed: mine.py"
    assert changes["lab/models/vol_table"].action == "reuse"


@pytest.fixture
def edit_module(monkeypatch):
    def edit(module):
        read = code_version._inspect_module
        monkeypatch.setattr(
            code_version, "_inspect_module", lambda name: ("edited", read(name)[1]) if name == module else read(name)
        )
        code_version._list_module_digests.cache_clear()

    yield edit
    code_version._list_module_digests.cache_clear()


def test_an_upgrade_that_retrains_everything_exceeds_the_limit(lab, edit_module):
    edit_module("purgeline.assets.model_io.data_loader")
    with pytest.raises(RebuildLimitError, match=r"the code changed: assets\.model_io\.data_loader"):
        check_scheduled_run(lab)


@pytest.mark.parametrize(
    "module", ["warehouse.report.html_report", "warehouse.report.figures.style", "assets.steps.reporting.report"]
)
def test_a_change_to_the_reports_code_rebuilds_nothing_else(lab, edit_module, module):
    before = lab.graph.get_study_steps("lab").report.code_version
    edit_module(f"purgeline.{module}")
    assert lab.graph.get_study_steps("lab").report.code_version != before
    assert {change.action for change in lab.plan_changes().values()} == {"reuse"}


def test_a_first_dry_run_pins_nothing_and_a_first_scheduled_run_is_allowed(lab, tmp_path):
    (fresh := type(lab)(tmp_path / "fresh")).write_bars_until("2024-03-01")
    fresh.configure()
    assert {change.action for change in fresh.plan_changes().values()} == {"build"}
    check_scheduled_run(fresh, 0)
    assert {path.name for path in fresh.root.iterdir()} <= {"data", "mine.py", "purgeline.yaml", "__pycache__"}


def test_a_dry_run_reports_why_a_step_would_fail(lab):
    lab.configure(split={"holdout": 0.05})
    invocation = CliRunner().invoke(app, ["run", "lab/splits", "--dry-run", "--json", "-w", str(lab.root)])
    result = json.loads(invocation.stdout)
    assert (result["failed"], result["built"]) == (["lab/splits"], [])
    assert "purgeline repin lab" in result["assets"][-1]["reasons"][0]


def test_a_forced_rebuild_keeps_published_files_and_stops_at_unchanged_values(lab):
    dates = ("2023-11-01", "2023-11-02")
    before = lab.read_tables()
    assert lab.plan_changes(rebuild=dates)["sim/bars"].reasons == [
        "a rebuild was asked for: SIM1/2023-01, SIM2/2023-01"
    ]
    assert lab.build() == {}
    read = [path for block in lab.store.read_manifest("sim/bars").blocks for path in lab.store.get_block_paths(block)]
    block_counts = force_rebuild(lab.graph.context.store, lab.graph.steps, *dates)
    assert lab.build() == block_counts == dict.fromkeys(["sim/bars", "lab/features", "lab/labels", "lab/splits"], 2)
    assert all(path.exists() for path in read)
    assert (lab.read_tables(), lab.build()) == (before, {})
