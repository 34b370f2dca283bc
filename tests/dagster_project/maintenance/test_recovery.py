"""Lost records are detected, refused and recovered. The sample of release 0.2.1 is a workspace without replicas."""

import shutil
import tarfile
from itertools import count
from pathlib import Path

import pytest

import purgeline
from helpers.bar_feed import SimulatedFeed
from helpers.builders import build_assets
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import get_role_scope
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.simulation.market import Market
from purgeline.warehouse.store import atomic
from purgeline.workspace.graph import WorkspaceGraph
from purgeline.workspace.record_loss import find_record_losses

LOCK = "purgeline.lock"
LEDGER = "records/ledger.jsonl"
PROMOTIONS = "records/forecasts/lab/promotions.jsonl"
RELEASED_PROMOTIONS = "records/forecasts/trees/promotions.jsonl"


def open_holdout(workspace, model):
    graph = WorkspaceGraph(workspace.root)
    graph.get_study_steps("lab").evaluation.holdout.open_holdout(graph.context, model, "final check", again=False)


def list_lost_paths(root):
    return [loss.path for loss in find_record_losses(root)]


def iter_truncations(path):
    """Truncate `path` at each line end in turn, then delete it, and yield after each. Finally, restore it."""
    lines = path.read_bytes().splitlines(keepends=True)
    for line_count in range(len(lines)):
        path.write_bytes(b"".join(lines[:line_count]))
        yield line_count
    path.unlink()
    yield None
    path.write_bytes(b"".join(lines))


@pytest.fixture(scope="module")
def served_history(tmp_path_factory):
    """A workspace with an opened holdout and issued forecasts, and the losses found after each write that built it."""
    root = tmp_path_factory.mktemp("served")
    feed = SimulatedFeed(root, market=Market(days=70, interval="1h", symbols=1), horizons=[1], regimes=[])
    losses_by_write = {}
    write_numbers = count()
    fsync_path = atomic._fsync_path

    def check_records(path):
        fsync_path(path)
        if path.is_dir() and not path.is_relative_to(root / ".purgeline" / "scratch"):
            losses_by_write[next(write_numbers), path] = find_record_losses(root)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(atomic, "_fsync_path", check_records)
        feed.run_nightly(60)
        open_holdout(feed.workspace, "vol-table")
        feed.run_nightly(62)
    return root, losses_by_write


@pytest.fixture
def workspace(served_history, tmp_path):
    return purgeline.open(shutil.copytree(served_history[0], tmp_path / "copy"))


@pytest.fixture(scope="module")
def released_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parents[2] / "references" / "workspace-0.2.1.tar.xz") as archive:
        archive.extractall(
            directory, [item for item in archive if ".purgeline" not in item.name or "manifests" in item.name]
        )
    return directory / "workspace"


@pytest.fixture
def released(released_root, tmp_path):
    """The workspace of release 0.2.1, without `.purgeline/`."""
    return purgeline.open(
        shutil.copytree(released_root, tmp_path / "copy", ignore=shutil.ignore_patterns(".purgeline"))
    )


def test_a_kill_after_any_write_is_no_loss(served_history):
    _, losses_by_write = served_history
    assert len(losses_by_write) > 50
    assert {write: losses for write, losses in losses_by_write.items() if losses} == {}


@pytest.mark.parametrize("deleted_directory", [".purgeline", "records/replicas"])
def test_every_truncation_is_detected_and_restored_exactly_from_either_replica(workspace, deleted_directory):
    for name in (LOCK, LEDGER, PROMOTIONS):
        content = (workspace.root / name).read_bytes()
        for _ in iter_truncations(workspace.root / name):
            shutil.rmtree(workspace.root / deleted_directory, ignore_errors=True)
            assert list_lost_paths(workspace.root) == [name]
            workspace.recover()
            assert (workspace.root / name).read_bytes() == content


@pytest.mark.parametrize("name", [LOCK, LEDGER, PROMOTIONS])
def test_commands_refuse_a_deleted_record(workspace, name):
    (workspace.root / name).unlink()
    assert [(fault.path, fault.problem) for fault in workspace.verify().faults] == [(name, "missing")]
    for command in (workspace.run, workspace.report, workspace.forecast, workspace.repin, workspace.rollback):
        with pytest.raises(DataError, match="purgeline recover"):
            command("lab")
    with pytest.raises(DataError, match="purgeline recover"):
        workspace.trace("lab", origin="2024-03-02")
    assert not (workspace.root / name).exists()


def test_the_lock_alone_reveals_a_lost_opening_and_accepting_the_loss_counts_as_a_read(workspace):
    for name in ("records", ".purgeline"):
        shutil.rmtree(workspace.root / name)
    with pytest.raises(DataError, match="--reason"):
        workspace.recover()
    workspace.recover("the disk failed")
    build_assets(workspace, "lab/predictions")
    with pytest.raises(DataError, match="the disk failed"):
        open_holdout(workspace, "vol-table")
    ledger = read_ledger(workspace.root)
    assert ledger.find_ledger_losses(get_role_scope(read_lock(workspace.root).studies["lab"].geometry, "validation"))


@pytest.mark.parametrize("name", ["forecasts.parquet", "issue.json", "folds.parquet"])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_damaged_forecast_file_is_an_error_that_names_it(workspace, name, is_deleted):
    origin = workspace.table("lab.forecasts")["origin"].max()
    (path,) = (workspace.root / "records" / "forecasts").rglob(name)
    if is_deleted:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20])
    assert [Path(fault.path).name for fault in workspace.verify().faults] == [name]
    commands = {
        "trace": lambda: workspace.trace("lab", table="forecasts", origin=origin),
        "sql": lambda: workspace.sql(f"FROM lab.{path.stem}"),
        "table": lambda: workspace.table(f"lab.{path.stem}"),
    }
    for command in {"issue.json": ["trace"], "folds.parquet": ["sql", "table"]}.get(name, commands):
        with pytest.raises(DataError, match=name):
            commands[command]()
    workspace.recover("no backup")
    assert workspace.verify().faults == []


@pytest.mark.parametrize("name", [LEDGER, RELEASED_PROMOTIONS])
def test_without_replicas_every_truncation_of_a_log_is_detected(released, name):
    assert list_lost_paths(released.root) == []
    for _ in iter_truncations(released.root / name):
        assert list_lost_paths(released.root) == [name]


def test_without_replicas_a_lock_that_is_truncated_in_a_split_is_detected(released):
    path = released.root / LOCK
    lines = path.read_text().splitlines(keepends=True)
    first_study_end = lines.index("    revisions: {}\n") + 1
    last_holdout = len(lines) - 1 - lines[::-1].index("        - role: holdout\n")
    for line_count in (0, 2, first_study_end, last_holdout, last_holdout + 2):
        path.write_text("".join(lines[:line_count]))
        assert list_lost_paths(released.root) == [LOCK]


def test_without_replicas_a_lost_lock_is_rebuilt_from_the_published_splits(released, released_root):
    shutil.copytree(released_root / ".purgeline", released.root / ".purgeline")
    assert list_lost_paths(released.root) == []
    (released.root / LOCK).unlink()
    released.recover("no backup")
    assert list_lost_paths(released.root) == []
    for study, pins in read_lock(released_root).studies.items():
        assert read_lock(released.root).studies[study].geometry == pins.geometry


def test_the_number_of_a_lost_version_is_not_used_again(released):
    path = released.root / RELEASED_PROMOTIONS
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    released.recover("no backup")
    promotions = ServingArchive(released.root, "trees").read_promotions()
    assert (promotions.champion.number, promotions.next_version_number) == (1, 5)
    assert list_lost_paths(released.root) == []
