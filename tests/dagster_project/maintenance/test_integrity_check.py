import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from helpers.builders import build_assets
from purgeline.cli import app
from purgeline.orchestration.runner import are_steps_current
from purgeline.warehouse.errors import DataError


def flip_bit(path):
    """Corrupt `path` as a failing disk would, preserving its size and modification time."""
    stat = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def truncate_file(path):
    os.truncate(path, 10)


def get_block_file(lab, key, name):
    return lab.store.get_block_directory(lab.store.read_manifest(key).blocks[0].fingerprint) / name


@pytest.mark.parametrize(
    ("key", "name", "corrupt", "problem"),
    [
        ("lab/features", "features.parquet", flip_bit, "damaged"),
        ("sim/files", "source_rows.parquet", os.remove, "missing"),
        ("sim/bars", "block.json", truncate_file, "damaged"),
        ("lab/models/vol_table", "", shutil.rmtree, "missing"),
    ],
)
def test_verify_reports_a_corrupt_file_and_a_run_rebuilds_only_its_block(lab, key, name, corrupt, problem):
    before = lab.read_tables()
    corrupt(path := get_block_file(lab, key, name))
    invocation = CliRunner().invoke(app, ["verify", "-w", str(lab.root)])
    assert invocation.exit_code == 1
    assert invocation.stdout.startswith(f"{path.relative_to(lab.root)} is {problem} ({key}).\nRead ")
    assert lab.plan_changes()[key].reasons[0].startswith("damaged or missing")
    assert lab.build() == {key: 1}
    assert (lab.read_tables(), lab.workspace.verify().faults) == (before, [])


def test_a_run_finds_an_edited_file_without_verify_and_trusts_one_that_was_only_copied(lab):
    steps = lab.graph.select_steps(["sim", "lab/metrics"])
    (path := get_block_file(lab, "lab/labels", "labels.parquet")).touch()
    assert are_steps_current(lab.graph, steps)
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, (2e9, 2e9))
    assert not are_steps_current(lab.graph, steps)
    assert lab.build() == {"lab/labels": 1}


@pytest.mark.parametrize(("corrupt", "problem"), [(truncate_file, "damaged"), (os.remove, "missing")])
def test_a_lost_manifest_is_rebuilt_from_its_blocks(lab, corrupt, problem):
    before = lab.read_tables()
    corrupt(lab.store.get_manifest_path("lab/labels"))
    assert [(fault.asset, fault.problem) for fault in lab.workspace.verify().faults] == [("lab/labels", problem)]
    if problem == "damaged":
        with pytest.raises(DataError, match="manifest of lab/labels is corrupt"):
            lab.workspace.gc(grace="0m")
    assert (lab.build(), lab.read_tables()) == ({}, before)


def test_a_corrupt_record_is_reported_as_needing_a_backup(lab):
    truncate_file(lab.root / "records" / "ledger.jsonl")
    (lab.root / "purgeline.lock").unlink()
    summary = lab.workspace.verify().format_summary()
    assert summary[:2] == ["purgeline.lock is missing.", "records/ledger.jsonl is damaged."]
    assert "backup" in summary[-1]


def test_verify_reads_served_fits_issued_forecasts_and_their_bars(lab):
    lab.configure(serve="vol-table")
    lab.write_bars_until("2024-03-02")
    build_assets(lab.workspace, "lab/forecasts")
    assert lab.workspace.verify().faults == []
    records = lab.root / "records"
    flip_bit(fit := next(records.glob("fits/*/*.safetensors")))
    flip_bit(issued := next(records.glob("forecasts/lab/*/*/features.arrow")))
    problems = {lab.root / fault.path: fault.problem for fault in lab.workspace.verify().faults}
    assert problems == {fit: "damaged", issued: "damaged"}
    flip_bit(issued)
    lost, other, *_ = sorted(records.glob("bars/*/*"))
    other.write_bytes(lost.read_bytes())
    lost.unlink()
    problems = {lab.root / fault.path: fault.problem for fault in lab.workspace.verify().faults}
    assert problems == {fit: "damaged", lost: "missing", other: "damaged"}


@pytest.mark.parametrize(("name", "text"), [("purgeline.lock", "format: 2\n"), (".purgeline/format", "2\n")])
@pytest.mark.parametrize("command", ["run", "run --dry-run", "verify", "gc", "sql 1", "report lab", "repin lab"])
def test_a_newer_workspace_format_is_rejected(lab, name, text, command):
    (lab.root / name).write_text(text)
    error = CliRunner().invoke(app, [*command.split(), "-w", str(lab.root)]).exception
    assert f"{name} has format 2, and this release supports 1. Upgrade Purgeline." in str(error)


def test_the_manifests_of_a_release_without_sizes_or_settings_are_read_and_rebuilt_from(lab):
    before = lab.read_tables()
    for path in lab.store.root.glob("manifests/**/*.json"):
        manifest = json.loads(path.read_text()) | {"definition": "of an earlier release"}
        for record in (manifest, *manifest["blocks"]):
            for name in ("settings", "code", "defined_at", "planned_at", "sizes"):
                record.pop(name, None)
        path.write_text(json.dumps(manifest))
    (lab.store.root / "format").unlink()
    assert (lab.read_tables(), lab.workspace.verify().faults) == (before, [])
    assert {change.action for change in lab.plan_changes().values()} == {"reuse"}
    lab.build()
    assert (lab.read_tables(), (lab.store.root / "format").read_text()) == (before, "1\n")
