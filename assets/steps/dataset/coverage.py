"""The `coverage` step, which counts the expected and actual bars of each symbol on each day."""

from collections.abc import Iterator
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
    make_contract_check,
)
from purgeline.assets.steps.dataset.bars import DAILY_COUNTS_FILE, BarsStep
from purgeline.warehouse.contracts.market import COVERAGE_CONTRACT
from purgeline.warehouse.quality.coverage import build_coverage_table, summarize_coverage_by_symbol
from purgeline.warehouse.quality.coverage_figure import build_coverage_figure
from purgeline.warehouse.store.records import BlockPlan, CheckResult, Manifest

_MIN_COVERAGE = 0.95


class CoverageStep(Step):
    table = "coverage"
    time_column_name = None

    def __init__(self, name: str, bars: BarsStep) -> None:
        self.name = name
        self.bars = bars
        description = "For each symbol and day: the bars expected and found, gaps, halts and rejected rows."
        settings = bars.dataset.model_dump(mode="json", include={"interval", "calendar", "grid"})
        super().__init__(f"{name}/coverage", description, [bars.files, bars], settings)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        inputs = {parent: context.get_current_manifest(parent).blocks for parent in self.parents}
        yield self.make_plan("all", get_content_digests(*inputs.values()), inputs)

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        files, bars = (context.get_input_blocks(plan, parent) for parent in self.parents)
        daily_counts = [
            (context.store.get_block_directory(block.fingerprint) / DAILY_COUNTS_FILE).read_bytes()
            for block in bars
            if block.rows
        ]
        rejects = context.scan_table([*files, *bars], "rejects").select("symbol", "ts", "reason").collect()
        return BuildResult(
            {
                self.table: build_coverage_table(
                    pl.concat(map(pl.read_ipc, daily_counts)), rejects, self.bars.dataset.trading_calendar
                )
            }
        )

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        rows = context.scan_table(manifest.blocks, self.table).collect()
        totals = summarize_coverage_by_symbol(rows)
        name = f"{self.name} (simulated)" if self.bars.dataset.simulated else self.name
        return StepSummary(
            metrics={"lowest_coverage": totals[0, "coverage"]},
            figures=[lambda: build_coverage_figure(rows, name)],
            tables={"least_covered": totals.head(20)},
        )

    def get_checks(self) -> list[AssetCheck]:
        description = f"Every symbol has {_MIN_COVERAGE:.0%} of its bars, and lacks no whole day."
        return [
            make_contract_check(self.table, lambda rows: COVERAGE_CONTRACT),
            AssetCheck("complete", description, self._check_completeness, blocking=False),
        ]

    def _check_completeness(self, candidate: UnpublishedVersion) -> CheckResult:
        rows = candidate.context.scan_table(candidate.manifest.blocks, self.table).collect()
        totals = summarize_coverage_by_symbol(rows)
        if (
            incomplete := totals.filter((pl.col("coverage") < _MIN_COVERAGE) | (pl.col("missing_days") > 0))
        ).is_empty():
            missing = totals["missing_bars"].sum()
            halted = totals["halted"].sum()
            return CheckResult(
                passed=True, message=f"{missing:,} bars are missing, and {halted:,} are flat with no volume."
            )
        findings = []
        for symbol, share, day_count in incomplete.head(3)["symbol", "coverage", "missing_days"].rows():
            finding = f"{symbol} has {share:.1%} of its bars"
            if day_count > 0:
                finding += f" and none on {day_count:,} {'days' if day_count > 1 else 'day'}"
            findings.append(finding)
        if incomplete.height > 3:
            findings.append(f"{incomplete.height - 3:,} more symbols have gaps")
        saturday_bar_counts = rows.filter(pl.col("day").dt.weekday() == 6)["bars"]
        has_weekend_closure = (
            len(saturday_bar_counts) and not saturday_bar_counts.sum() and not self.bars.dataset.has_exchange_calendar
        )
        hint = " No Saturday has a bar: set `calendar:` if this market closes." if has_weekend_closure else ""
        return CheckResult(passed=False, message=f"{'; '.join(findings)}.{hint} See {self.name}.coverage.")
