"""Collects the report's data from upstream steps: check results, forecasts with outcomes, and the run record."""

from collections.abc import Sequence
from datetime import UTC, datetime

import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.step import Context, Step
from purgeline.assets.model_io.kinds.kind_registry import get_forecast_kind
from purgeline.assets.steps.evaluation.metrics import MetricsStep
from purgeline.assets.steps.reporting.step_records import ReportArguments
from purgeline.assets.steps.training.predictions import PredictionsStep, filter_blocks_by_model
from purgeline.warehouse.ingest.step_records import BarsManifestNotes
from purgeline.warehouse.report.html_report import read_outline
from purgeline.warehouse.report.report_inputs import DataQualitySummary
from purgeline.warehouse.report.run_history import AssetVersion, ReportRun, flatten_settings
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.records import Block, BlockPlan, Manifest

_KEYS = ("symbol", "origin", "horizon")


def _read_manifests(context: Context, steps: Sequence[Step]) -> dict[Step, Manifest]:
    """Return the manifests of `steps` and their ancestors. A model that failed may have none."""
    return {step: manifest for step in sort_topologically(steps) if (manifest := context.store.read_manifest(step.key))}


def collect_check_results(context: Context, bars: Step, steps: Sequence[Step]) -> DataQualitySummary:
    """Return the row counts of `bars`, and the check results of `steps` and their ancestors."""
    bars_manifest = context.get_current_manifest(bars)
    results = [
        (manifest.key, *result)
        for manifest in _read_manifests(context, steps).values()
        for result in manifest.verdicts.items()
    ]
    warnings = [(key, name, result.message) for key, name, result in results if not result.passed]
    notes = BarsManifestNotes.from_manifest(bars_manifest)
    return DataQualitySummary(
        rows_read=notes.rows_read,
        bars=bars_manifest.rows,
        left_out=notes.reject_counts,
        passed=len(results) - len(warnings),
        warnings=warnings,
    )


def load_validation_forecasts(
    context: Context, plan: BlockPlan, predictions: PredictionsStep, model: str, one_symbol: bool
) -> pl.DataFrame:
    """Return the validation forecasts of `model`, sorted by symbol and time, with the outcome as `value`.

    With `one_symbol`, the rows are those of the first symbol and the outcome is the model's target. Otherwise they
    cover all symbols and the outcome is the study's target.
    """
    study = predictions.study
    labels = predictions.tables.labels
    span = ReportArguments.from_plan(plan).split_plan.get_span(Role.VALIDATION)
    assert span

    def filter_validation_blocks(blocks: Sequence[Block]) -> list[Block]:
        return [
            block for block in blocks if block.first and block.last and block.first < span[1] and span[0] <= block.last
        ]

    prediction_blocks = filter_validation_blocks(
        filter_blocks_by_model(context.get_input_blocks(plan, predictions), model)
    )
    label_blocks = filter_validation_blocks(context.get_input_blocks(plan, labels))
    symbol_filter = pl.lit(True)
    task = study.models[model].task
    forecast_target = get_forecast_kind(task.kind).get_horizon_target(task.target)
    target = forecast_target if one_symbol else study.target.name
    if one_symbol:
        first_symbol = (
            context.scan_table(prediction_blocks, predictions.table)
            .filter(role=Role.VALIDATION)
            .select("symbol")
            .head(1)
            .collect()
            .item()
        )
        prediction_blocks, label_blocks = (
            [block for block in blocks if first_symbol in block.symbols] for blocks in (prediction_blocks, label_blocks)
        )
        symbol_filter = pl.col("symbol") == first_symbol
    rows = context.scan_table(prediction_blocks, predictions.table).filter(
        symbol_filter, role=Role.VALIDATION, target=forecast_target
    )
    truth = context.scan_table(label_blocks, labels.table).filter(symbol_filter, target=target).select(*_KEYS, "value")
    return rows.join(truth, _KEYS, "left").sort(_KEYS).collect()


def build_run_record(context: Context, report: Step, metrics: MetricsStep) -> ReportRun:
    """Return the run record of `report`, which must already be published."""
    study = metrics.study
    upstream = _read_manifests(context, report.parents)
    manifest = context.get_current_manifest(report)
    (block,) = manifest.blocks
    settings = study.settings.model_dump(mode="json")
    settings["models"] = {
        entry.name: entry.model_dump(mode="json", exclude={"name", "description"}, exclude_defaults=True)
        for entry in study.settings.models
    }
    settings["data"] = study.dataset.model_dump(mode="json")
    return ReportRun(
        study=study.name,
        at=datetime.now(UTC),
        report=block.fingerprint,
        dagster_run_id=manifest.dagster_run_id,
        mlflow_run_id=manifest.mlflow_run_id,
        simulated=study.dataset.simulated,
        contest=metrics.compute_comparison_key(context),
        ranked_by=study.settings.ranking.by,
        board=context.scan_table([block], report.table).collect().to_dicts(),
        verdict=read_outline(context.store.get_block_directory(block.fingerprint)).verdict,
        settings=dict(flatten_settings(settings)),
        assets={
            step.key: AssetVersion(
                data=step_manifest.version,
                code=step.code_version,
                rows=step_manifest.rows,
                last=step_manifest.span and step_manifest.span[1],
            )
            for step, step_manifest in upstream.items()
        },
        sources={
            source.file: source.sha256
            for step_manifest in upstream.values()
            for source_block in step_manifest.blocks
            for source in source_block.sources
        },
    )
