from concurrent.futures import Future
from itertools import count
from threading import Event

import pytest

from purgeline.warehouse import threads
from purgeline.warehouse.lock import edit_study_pins, keep_pins_in_memory, read_lock
from purgeline.warehouse.threads import map_in_threads


@pytest.mark.parametrize("item_count", [0, 1, 2, 50])
def test_results_preserve_input_order(item_count):
    assert list(map_in_threads(lambda item: -item, range(item_count))) == [-item for item in range(item_count)]


def test_exception_cancels_pending_items(monkeypatch):
    results = []
    cancelled = Event()
    original_cancel = Future.cancel
    monkeypatch.setattr(Future, "cancel", lambda future: (original_cancel(future), cancelled.set()))
    monkeypatch.setattr(threads, "_THREAD_COUNT", 2)

    def process_item(item):
        results.append(1 / item)
        cancelled.wait(10)

    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(process_item, count()))
    assert len(results) <= 2


def test_pins_stay_in_memory_in_worker_threads(tmp_path):
    def pin_model(workspace):
        with edit_study_pins(workspace, "lab") as pins:
            pins.serve = workspace.name

    workspaces = [tmp_path / name for name in "abc"]
    with keep_pins_in_memory():
        list(map_in_threads(pin_model, workspaces))
        assert [read_lock(workspace).studies["lab"].serve for workspace in workspaces] == ["a", "b", "c"]
    assert (read_lock(workspaces[0]).studies, list(tmp_path.iterdir())) == ({}, [])
