"""When the lifecycle calls the hooks that write permanent records."""

from datetime import timedelta

import pytest

from helpers.builders import START, build_assets, create_simulated_workspace
from purgeline.assets.engine import lifecycle
from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step
from purgeline.orchestration.runner import are_steps_current
from purgeline.planning.dry_run import plan_dry_run
from purgeline.warehouse.ledger.entries import LedgerScope, TrialEntry
from purgeline.warehouse.ledger.ledger import LEDGER_PATH, read_ledger
from purgeline.warehouse.store.records import CheckResult
from purgeline.workspace.graph import WorkspaceGraph

SCOPE = LedgerScope(symbols=("A",), start=START, end=START + timedelta(days=1))
TRIAL = TrialEntry(study="lab", scope=SCOPE, role="validation", models={"id": "model"})


class RecordingStep(Step):
    """A step without blocks, which lists in `calls` the checks and hooks that have run."""

    table = "rows"

    def __init__(self, is_valid=True):
        super().__init__("lab/rows", "", [], {})
        self.is_valid = is_valid
        self.calls = []

    def list_trials(self, context):
        return [TRIAL]

    def plan(self, context):
        return []

    def build(self, context, plan, block_directory):
        return BuildResult()

    def record_decisions(self, context):
        self.calls.append("record_decisions")

    def get_checks(self):
        return [self._make_check("warning", blocking=False), self._make_check("contract", blocking=True)]

    def _make_check(self, name, blocking):
        def check(version):
            self.calls.append(name)
            return CheckResult(passed=self.is_valid, message="")

        return AssetCheck(name, "", check, blocking)


@pytest.fixture
def context(tmp_path):
    return Context(tmp_path, "run", hub=None)


def test_trial_is_recorded_once_and_before_any_block_is_built(context):
    step = RecordingStep()
    assert not lifecycle.are_trials_recorded(context, step)
    for _ in range(2):
        lifecycle.plan_step(context, step)
        assert read_ledger(context.root).entries == [TRIAL]
    assert lifecycle.are_trials_recorded(context, step)


def test_decisions_are_recorded_after_blocking_checks_and_once_per_version(context):
    step = RecordingStep()
    for _ in range(2):
        outcome = lifecycle.run_asset_checks(context, step, lifecycle.plan_step(context, step))
        lifecycle.publish_manifest(context, step, outcome.manifest, None)
        assert step.calls == ["contract", "record_decisions", "warning"]


def test_failed_blocking_check_prevents_decisions_but_not_the_trial(context):
    step = RecordingStep(is_valid=False)
    assert lifecycle.run_asset_checks(context, step, lifecycle.plan_step(context, step)).errors
    assert step.calls == ["contract"]
    assert read_ledger(context.root).entries == [TRIAL]


def test_run_that_reuses_every_block_records_missing_trial_but_planning_does_not(tmp_path):
    workspace = create_simulated_workspace(tmp_path)
    build_assets(workspace, "lab/predictions")
    (expected,) = read_ledger(tmp_path).entries
    graph = WorkspaceGraph(workspace.root)
    steps = graph.select_steps(["lab/predictions"])
    assert are_steps_current(graph, steps)

    for path in tmp_path.rglob("ledger.jsonl"):
        path.write_text("")
    assert not are_steps_current(graph, steps)
    plan_dry_run(graph, steps)
    lifecycle.plan_blocks(graph.context, steps[-1])
    assert not (tmp_path / LEDGER_PATH).read_text()

    assert build_assets(workspace, "lab/predictions") == {}
    (trial,) = read_ledger(tmp_path).entries
    assert (trial.scope, trial.models) == (expected.scope, expected.models)
