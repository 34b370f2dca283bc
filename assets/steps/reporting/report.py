"""The report asset: one self-contained HTML file per study, and its results as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    StepSummary,
    UnpublishedVersion,
    get_content_digests,
)
from purgeline.assets.steps.evaluation.backtests import BacktestsStep
from purgeline.assets.steps.evaluation.controls import ControlsStep
from purgeline.assets.steps.evaluation.holdout import HoldoutStep
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.evaluation.significance import SignificanceStep
from purgeline.assets.steps.inputs.splits import read_split_plan
from purgeline.assets.steps.inputs.step_records import EmbeddingsManifestNotes
from purgeline.assets.steps.reporting.fit_directories import write_fit_directories
from purgeline.assets.steps.reporting.report_data import (
    build_run_record,
    collect_check_results,
    load_validation_forecasts,
)
from purgeline.assets.steps.reporting.step_records import ReportArguments
from purgeline.assets.steps.reporting.study_protocol import describe_protocol
from purgeline.assets.study.settings import PLACEBO_CONTROLS
from purgeline.ml.scores.registry import find_metric, get_metric
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.ledger.entries import get_role_scope
from purgeline.warehouse.ledger.ledger import read_ledger
from purgeline.warehouse.report.bundle import write_bundle
from purgeline.warehouse.report.html_report import (
    REPORT_PAGE_FILE,
    RESULTS_FILE,
    compute_template_version,
    read_outline,
    write_report,
)
from purgeline.warehouse.report.leaderboard import (
    build_leaderboard,
    demote_probable_leaks,
    is_leaky,
    list_eligible_models,
)
from purgeline.warehouse.report.report_inputs import LedgerSummary, ReportData
from purgeline.warehouse.report.run_history import read_last_report_run, record_report_run
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.manifest import build_periods_table
from purgeline.warehouse.store.atomic import write_file
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest

# Dagster shows only the first images among a summary's artifacts, so these are sorted first.
_KEY_FIGURES = ("by_horizon.png", "calibration.png", "reliability.png")


@dataclass(frozen=True)
class EvaluationSteps:
    """The steps that evaluate a study's predictions."""

    metrics: MetricsStep
    significance: SignificanceStep
    backtests: BacktestsStep | None
    controls: ControlsStep | None
    holdout: HoldoutStep


class ReportStep(Step):
    table = "leaderboard"
    time_column_name = None
    kinds = ("matplotlib",)
    uses_all_cores = True
    priority = -3

    def __init__(self, evaluation: EvaluationSteps, coverage: Step) -> None:
        self.evaluation = evaluation
        self.study = evaluation.metrics.study
        self.tables = evaluation.metrics.tables
        self.predictions = evaluation.metrics.predictions
        self.coverage = coverage
        super().__init__(
            f"{self.study.name}/report",
            "The verdict, leaderboard, figures and protocol, as one HTML file.",
            [*vars(evaluation).values(), coverage],
            {"study": self.study.settings, "dataset": self.study.dataset, "template": compute_template_version()},
            [write_report, build_leaderboard],
        )

    def get_report_path(self, context: Context) -> Path:
        return context.store.root / "reports" / f"{self.study.name}.html"

    def read_ledger_status(self, context: Context) -> LedgerSummary:
        """Return the ledger's current holdout reads, trial count and comparable results for the study."""
        ledger = read_ledger(context.root)
        split_plan = read_split_plan(context.get_current_manifest(self.tables.splits))
        holdout = get_role_scope(split_plan, Role.HOLDOUT)
        validation = get_role_scope(split_plan, Role.VALIDATION)
        results = ledger.get_ranked_results(
            self.evaluation.metrics.compute_comparison_key(context),
            bool(get_metric(self.study.settings.ranking.by).higher_is_better),
        )
        # A result may have been recorded before its score was known to be implausible.
        if leaks := self._find_probable_leaks(context):
            identities = self.predictions.compute_trial_ids(context)
            results = [result for result in results if result.identity not in map(identities.get, leaks)]
        return LedgerSummary(
            reads=ledger.describe_holdout_reads(holdout) if holdout else None,
            tried=ledger.count_tried_configurations(validation) if validation else 0,
            is_incomplete=bool(validation and ledger.find_ledger_losses(validation)),
            results=[
                (result.model, result.study, result.at, result.value, result.low, result.high) for result in results
            ],
        )

    def _find_probable_leaks(self, context: Context) -> dict[str, str]:
        metrics = self.evaluation.metrics
        return metrics.find_probable_leaks(context, context.get_current_manifest(metrics))

    def _describe_skipped_controls(self, context: Context) -> tuple[str, ...]:
        controls = self.evaluation.controls
        sentences = controls.describe_skipped_controls(context) if controls else []
        if omitted := sorted(PLACEBO_CONTROLS.difference(self.study.settings.controls)):
            sentences.append(f"Skipped because `controls:` omits them: {', '.join(omitted)}.")
        return tuple(sentences)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        input_steps = [*self.parents, self.predictions, self.tables.labels, *self.predictions.fits.values()]
        inputs = {step: context.get_current_manifest(step).blocks for step in input_steps}
        splits = context.get_current_manifest(self.tables.splits)
        embeddings = self.tables.embeddings and context.get_current_manifest(self.tables.embeddings)
        arguments = ReportArguments(
            split_plan=read_split_plan(splits),
            split_counts=splits.counts,
            embedding_notes=EmbeddingsManifestNotes.from_manifest(embeddings) if embeddings else None,
            ledger_summary=self.read_ledger_status(context),
            checks=collect_check_results(context, self.tables.labels.bars, self.parents),
            fit_failures=self.predictions.get_fit_failures(context),
            probable_leaks=self._find_probable_leaks(context),
            skipped_controls=self._describe_skipped_controls(context),
        ).to_dict()
        yield self.make_plan(
            self.study.name, [get_content_digests(*inputs.values()), arguments], inputs, arguments=arguments
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        findings = self.load_report_data(context, plan)
        write_report(findings, block_directory, context.store.root)
        return BuildResult({self.table: findings.validation_board})

    def load_report_data(self, context: Context, plan: BlockPlan) -> ReportData:
        """Return everything that the report of `plan` shows."""
        study = self.study
        evaluation = self.evaluation
        ranking = self.study.settings.ranking

        def read_table(name: str, *steps: Step | None) -> pl.DataFrame:
            paths = [
                path
                for step in steps
                if step
                for path in context.store.get_table_paths(context.get_input_blocks(plan, step), name)
            ]
            return pl.concat([pl.read_parquet(path, glob=False) for path in paths] or [pl.DataFrame()], how="diagonal")

        metrics = read_table("metrics", evaluation.metrics, evaluation.holdout)
        arguments = ReportArguments.from_plan(plan)
        split_plan = arguments.split_plan
        boards = {
            role: build_leaderboard(metrics, get_metric(ranking.by), ranking.beside, study.baselines, role)
            for role in metrics["role"].unique(maintain_order=True)
        }
        failed = arguments.fit_failures
        return ReportData(
            study=study.name,
            simulated=study.dataset.simulated,
            interval=study.calendar.interval,
            baselines=study.baselines,
            ranking_metric=get_metric(ranking.by),
            find_metric=find_metric,
            boards={role: demote_probable_leaks(board, arguments.probable_leaks) for role, board in boards.items()},
            metrics=metrics,
            split_plan=split_plan,
            periods=build_periods_table(split_plan, arguments.split_counts),
            ledger_summary=arguments.ledger_summary,
            failed=failed,
            probable_leaks=arguments.probable_leaks,
            skipped_controls=arguments.skipped_controls,
            checks=arguments.checks,
            coverage=read_table("coverage", self.coverage),
            scored=partial(load_validation_forecasts, context, plan, self.predictions),
            significance=read_table("significance", evaluation.significance),
            backtests=read_table("backtests", evaluation.backtests),
            controls=read_table("controls", evaluation.controls),
            training=read_table("training", *self.predictions.fits.values()),
            importances=read_table("importances", *self.predictions.fits.values()),
            protocol=describe_protocol(study, split_plan, arguments.embedding_notes),
            models={
                name: (model.description, len(model.features))
                for name, model in study.models.items()
                if name not in failed
            },
            features=study.features,
        )

    def get_checks(self) -> list[AssetCheck]:
        return [AssetCheck("self_contained", "The page loads nothing from elsewhere.", self._check_self_contained)]

    def _check_self_contained(self, version: UnpublishedVersion) -> CheckResult:
        page = _read_block_file(version.context, version.manifest.blocks[0], REPORT_PAGE_FILE).decode()
        external_count = page.count(' src="') - page.count(' src="data:') + page.count("<link ")
        return CheckResult(
            passed=not external_count, message=f"{len(page) / 1e6:.2f} MB, with {external_count} outside resources."
        )

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        (block,) = manifest.blocks
        metric = self.study.settings.ranking.by
        ranking_table = context.scan_table([block], self.table).collect()
        outline = read_outline(context.store.get_block_directory(block.fingerprint))
        answers = [(question, " ".join(answer)) for question, answer in outline.verdict.items()]
        has_leader = not is_leaky(ranking_table) and list_eligible_models(ranking_table)
        leader_scores = ranking_table.select(metric, "low", "high").row(0, named=True) if has_leader else {}
        artifacts = [
            path
            for path in context.store.get_block_paths(block)
            if path.suffix == ".png" or path.name in (REPORT_PAGE_FILE, RESULTS_FILE)
        ]
        return StepSummary(
            metrics={f"leader/{name}": value for name, value in leader_scores.items() if value is not None},
            artifacts=sorted(artifacts, key=lambda path: path.name not in _KEY_FIGURES),
            paths={"report": self.get_report_path(context)},
            tables={
                "verdict": pl.DataFrame(answers, ["question", "answer"], orient="row"),
                "leaderboard": ranking_table,
            },
        )

    def on_published(self, context: Context, manifest: Manifest) -> None:
        (block,) = manifest.blocks
        write_file(self.get_report_path(context), _read_block_file(context, block, REPORT_PAGE_FILE))
        write_file(self.get_report_path(context).with_suffix(".json"), _read_block_file(context, block, RESULTS_FILE))
        record_report_run(context.store.root, build_run_record(context, self, self.evaluation.metrics))
        write_fit_directories(context, self.evaluation.metrics, self.evaluation.controls, block.fingerprint)

    def export_bundle(self, context: Context, outdated: str | None, destination: Path) -> None:
        """Write the published report to `destination`, with the settings and data that produced it."""
        (block,) = context.get_current_manifest(self).blocks
        run = read_last_report_run(context.store.root, self.study.name)
        if not run or run.report != block.fingerprint:
            raise DataError(f"This report has no run record. Rebuild it with `purgeline run {self.study.name}`.")
        write_bundle(context.store.get_block_directory(block.fingerprint), run, outdated, destination, find_metric)


def _read_block_file(context: Context, block: Block, name: str) -> bytes:
    return (context.store.get_block_directory(block.fingerprint) / name).read_bytes()
