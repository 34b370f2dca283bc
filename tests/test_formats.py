"""What a released Purgeline wrote must open in every later one. Add to these samples, and never edit them."""

import shutil
from pathlib import Path

import pytest

import purgeline
from helpers.builders import parse_utc
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import get_role_scope
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.lock import read_lock

LOCK_1 = """
format: 1
studies:
  lab:
    geometry:
      dataset: btc
      split: {scheme: static, stop: 0.1, holdout: 0.1, embargo: 4h, held_out: []}
      min_coverage: 0.0
      universe: [BTCUSDT]
      excluded: {}
      refit_anchor: '2024-06-01T00:15:00Z'
      folds:
      - number: 0
        periods:
        - {role: fit, start: '2024-01-01T00:15:00Z', end: '2024-03-01T00:00:00Z'}
        - {role: stop, start: '2024-03-01T00:00:00Z', end: '2024-04-01T00:00:00Z'}
        - {role: validation, start: '2024-04-01T00:00:00Z', end: '2024-05-01T00:00:00Z'}
        - {role: holdout, start: '2024-05-01T00:00:00Z', end: '2024-06-01T00:15:00Z'}
        - {role: forward, start: '2024-06-01T00:15:00Z'}
      refits: []
    precision: float32
    revisions: {amazon/chronos-bolt-tiny: abc}
"""
_ENTRY = '{"format":1,"at":"2024-06-02T10:00:00Z","study":"lab","scope":{"symbols":["BTCUSDT"],'
_VALIDATION = _ENTRY + '"start":"2024-03-01T00:00:00Z","end":"2024-04-30T23:45:00Z"},'
LEDGER_1 = [
    _VALIDATION + '"kind":"trial","role":"validation","models":{"a1":"marginal","b2":"best"}}',
    _VALIDATION + '"kind":"result","contest":"c","identity":"b2","model":"best","configuration":{},'
    '"value":0.07,"low":null,"high":null}',
    _ENTRY + '"start":"2024-05-01T00:00:00Z","end":"2024-06-01T00:15:00Z"},"kind":"opening","who":"ada",'
    '"reason":"final","bars":"d4","model":"best","models":{"b2":"best"},"configuration":{}}',
]


def test_format_1_of_the_lock_and_the_ledger(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "purgeline.lock").write_text(LOCK_1)
    (tmp_path / "records" / "ledger.jsonl").write_text("\n".join(LEDGER_1) + "\n")
    pins, ledger = read_lock(tmp_path).studies["lab"], read_ledger(tmp_path)
    holdout = get_role_scope(pins.geometry, "holdout")
    assert (holdout.start, pins.precision) == (parse_utc("2024-05-01"), "float32")
    assert ledger.describe_holdout_reads(holdout) == ["2024-06-02 10:00: ada opened it for best of lab: final"]
    assert ledger.count_tried_configurations(get_role_scope(pins.geometry, "validation")) == 2
    assert [result.value for result in ledger.get_ranked_results("c")] == [0.07]


def test_format_1_of_issued_forecasts(tmp_path):
    shutil.copytree(Path(__file__).parent / "references" / "issued-1", tmp_path, dirs_exist_ok=True)
    # The sample omits the ledger, whose absence beside a served fit is a fault.
    (tmp_path / "records" / "ledger.jsonl").write_text(LEDGER_1[0] + "\n")
    workspace = purgeline.open(tmp_path)
    assert workspace.table("lab.folds").select("version", "model", "state").rows() == [(1, "vol-table", "serving")]
    assert workspace.sql("SELECT q95 FROM lab.forecasts").item() == 0.008113718915663346
    trace = workspace.trace("lab", table="forecasts", origin="2024-03-01")
    assert list(trace.features) == ["volatility_96"]
    assert [(one.file, one.last_row - one.first_row + 1) for one in trace.sources] == [("data/SIM1.parquet", 97)]
    assert not workspace.verify().faults


def test_a_newer_lock_is_refused(tmp_path):
    (tmp_path / "purgeline.lock").write_text("format: 99\nnew: thing\n")
    with pytest.raises(DataError, match="Upgrade Purgeline"):
        read_lock(tmp_path)
