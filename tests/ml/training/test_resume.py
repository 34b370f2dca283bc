import json
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from purgeline.ml.models.quantile.adaptive import AdaptiveHead, AdaptiveParams
from purgeline.ml.training import checkpoints
from purgeline.ml.training.epoch_log import PERFORMANCE_METRICS, read_training_metrics
from purgeline.ml.training.learner import Learner
from references.examples import TASK, make_heteroskedastic_examples, move_signal_to_tokens

STEPS_PER_EPOCH = 10
EPOCHS = 3
KILLED_FIT_SCRIPT = """
import os, runpy, signal, sys
from pathlib import Path

namespace = runpy.run_path(sys.argv[1])
namespace["checkpoints"].CheckpointStore.is_due = lambda self, name: True
original_update = namespace["Learner"].update_weights

def update_or_kill(self, step, *args):
    if step == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    original_update(self, step, *args)

namespace["Learner"].update_weights = update_or_kill
namespace["fit_adaptive_head"](Path(sys.argv[2]))
"""


def fit_adaptive_head(directory, **params):
    """Fit a two-stage ensemble with dropout and weight averaging, which exercises every kind of training state."""
    fit, stop = (
        move_signal_to_tokens(make_heteroskedastic_examples(32 * STEPS_PER_EPOCH, seed), directory / str(seed))
        for seed in (0, 1)
    )
    params = {"tokens": True, "features": False, "members": 2, "epochs": EPOCHS, "averaging": 0.2} | params
    model = AdaptiveHead(AdaptiveParams(**params), TASK)
    model.checkpoint_directory = directory / "bench"
    model.fit(fit, stop)
    return model


@pytest.fixture(scope="module")
def uninterrupted_model(tmp_path_factory):
    return fit_adaptive_head(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def recorded_steps(monkeypatch):
    """Record each training step. Every step is checkpointed, and call number `crash_call` raises `MemoryError`."""

    class StepRecorder(list):
        crash_call = None

    recorder = StepRecorder()
    original_update = Learner.update_weights
    call_counter = count()

    def record_update(self, step, *args):
        if next(call_counter) == recorder.crash_call:
            raise MemoryError
        recorder.append(step)
        original_update(self, step, *args)

    monkeypatch.setattr(Learner, "update_weights", record_update)
    monkeypatch.setattr(checkpoints.CheckpointStore, "is_due", lambda self, name: True)
    monkeypatch.setattr(checkpoints.os, "fsync", lambda file: None)
    return recorder


def fit_until_crash(directory, recorded_steps, crash_step):
    recorded_steps.crash_call = crash_step
    with pytest.raises(MemoryError):
        fit_adaptive_head(directory)
    recorded_steps.clear()


def assert_same_fit(actual, expected):
    np.testing.assert_equal(actual.state, expected.state)
    assert actual.training_log == expected.training_log


@pytest.mark.slow
def test_process_killed_mid_epoch_resumes_at_same_step_with_identical_weights(
    uninterrupted_model, recorded_steps, tmp_path
):
    tests_directory = Path(__file__).parents[2]
    process = subprocess.run(
        [sys.executable, "-c", KILLED_FIT_SCRIPT, __file__, tmp_path], cwd=tests_directory, check=False
    )
    assert process.returncode == -signal.SIGKILL
    assert_same_fit(fit_adaptive_head(tmp_path), uninterrupted_model)
    assert recorded_steps[0] == 14


@pytest.mark.parametrize(
    ("crash_step", "resume_step"), [(0, 0), (STEPS_PER_EPOCH, STEPS_PER_EPOCH), (EPOCHS * STEPS_PER_EPOCH + 7, 7)]
)
def test_no_step_is_repeated_after_crash_in_any_stage(
    crash_step, resume_step, uninterrupted_model, recorded_steps, tmp_path
):
    fit_until_crash(tmp_path, recorded_steps, crash_step)
    assert_same_fit(fit_adaptive_head(tmp_path), uninterrupted_model)
    assert (recorded_steps[0], len(recorded_steps)) == (
        resume_step,
        EPOCHS * STEPS_PER_EPOCH + 2 * 2 * STEPS_PER_EPOCH - crash_step,
    )


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]],
)
def test_corrupt_last_checkpoint_falls_back_to_best(corrupt_bytes, uninterrupted_model, recorded_steps, tmp_path):
    fit_until_crash(tmp_path, recorded_steps, STEPS_PER_EPOCH + 4)
    (last,) = tmp_path.glob("bench/stage-0-*/last.safetensors")
    last.write_bytes(corrupt_bytes(last.read_bytes()))
    assert_same_fit(fit_adaptive_head(tmp_path), uninterrupted_model)
    assert recorded_steps[0] == STEPS_PER_EPOCH


def test_checkpoint_of_different_fit_is_ignored(recorded_steps, tmp_path):
    fit_until_crash(tmp_path, recorded_steps, 5)
    fit_adaptive_head(tmp_path, learning_rate=0.001, epochs=1, final_epochs=0)
    assert recorded_steps[0] == 0


def test_performance_metrics_are_in_epoch_log_but_not_training_log(uninterrupted_model, tmp_path):
    uninterrupted_model.save(tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "log/training.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(EPOCHS + 3))
    assert set(uninterrupted_model.training_log[1]) == {"step", "fit_loss", "stop_loss", "gradient_norm"}
    assert set(lines[1]) == {*uninterrupted_model.training_log[1], *PERFORMANCE_METRICS}
    assert all(0 < share < 1 for _, share in read_training_metrics(tmp_path)["loader_share"])
    assert read_training_metrics(tmp_path / "elsewhere") == {}
