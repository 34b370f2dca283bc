"""The market step: the cross-symbol columns that cross-asset features read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, Step, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.arrays import is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.bar_series import iter_bar_series
from purgeline.warehouse.contracts.study import MARKET_CONTRACT
from purgeline.warehouse.features.market import MARKET_COLUMNS, build_market_table, select_default_leader
from purgeline.warehouse.lineage.step_records import MarketArguments
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.store.layout import compute_month_digests, format_block_name
from purgeline.warehouse.store.records import BlockPlan, CheckResult
from purgeline.warehouse.timestamps import format_timestamp

_PROBE_COUNT = 8


class MarketStep(Step):
    """The market table of the study's pinned symbols, so that a new symbol does not change existing features."""

    table = "market"
    time_column_name = "ts"

    def __init__(self, study: Study, bars: BarsStep) -> None:
        self.study = study
        self.bars = bars
        description = "For each slot, the leader's return and the mean return and breadth of all symbols."
        super().__init__(f"{study.name}/market", description, [bars], {"leader": study.settings.leader})

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        bars = context.get_current_manifest(self.bars)
        calendar = self.study.calendar
        pins = read_lock(context.root).studies.get(self.study.name)
        pinned_symbols = pins and pins.geometry and {*pins.geometry.universe, *pins.geometry.excluded}
        symbols = [symbol for symbol in bars.symbols if not pinned_symbols or symbol in pinned_symbols] or bars.symbols
        leader = self.study.settings.leader or select_default_leader(symbols)
        look_up_name(leader, dict.fromkeys(symbols), "leader")
        for span in sorted({(block.start, block.end) for block in bars.blocks if block.rows}):
            block_slots = calendar.get_slot_range(*span)
            input_span = calendar.get_time_span(range(block_slots.start - 1, block_slots.stop))
            blocks = bars.find_overlapping_blocks(symbols, *input_span)
            if not blocks:
                continue
            yield self.make_plan(
                format_block_name("market", span[0]),
                [
                    leader,
                    calendar.interval,
                    self.study.dataset.calendar_name,
                    [block.get_month_digests(*input_span) for block in blocks],
                ],
                {self.bars: blocks},
                symbols=sorted({symbol for block in blocks for symbol in block.symbols}.intersection(symbols)),
                span=span,
                arguments=MarketArguments(leader=leader).to_dict(),
            )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows = self._compute_rows(context, plan, self.study.calendar.get_slot_range(plan.start, plan.end))
        return BuildResult({self.table: rows}, parts=compute_month_digests(rows))

    def _compute_rows(self, context: Context, plan: BlockPlan, block_slots: range) -> pl.DataFrame:
        calendar = self.study.calendar
        slots = range(block_slots.start - 1, block_slots.stop)
        bars = (
            context.scan_input(plan, self.bars)
            .filter(pl.col("symbol").is_in(plan.symbols), is_in_time_range("ts", *calendar.get_time_span(slots)))
            .collect()
        )
        leader = MarketArguments.from_plan(plan).leader
        return build_market_table(iter_bar_series(bars, calendar, slots, block_slots), calendar, block_slots, leader)

    def get_checks(self) -> list[AssetCheck]:
        causality = AssetCheck(
            "causality", "Sampled slots are recomputed with every later bar removed.", self._check_causality
        )
        return [make_contract_check(self.table, lambda rows: MARKET_CONTRACT), causality]

    def _check_causality(self, version: UnpublishedVersion) -> CheckResult:
        for block in [block for block in version.unchecked_blocks if block.rows][-1:]:
            stored = (
                version.context.scan_table([block], self.table).collect().sample(min(_PROBE_COUNT, block.rows), seed=0)
            )
            for index, slot in enumerate(self.study.calendar.get_slots(to_epoch_microseconds(stored["ts"]))):
                recomputed = self._compute_rows(version.context, block, range(slot, slot + 1)).select(MARKET_COLUMNS)
                if not np.allclose(
                    recomputed.to_numpy(), stored[index].select(MARKET_COLUMNS).to_numpy(), equal_nan=True
                ):
                    return CheckResult(
                        passed=False, message=f"The slot at {format_timestamp(stored[index, 'ts'])} reads later bars."
                    )
        return CheckResult(passed=True, message="No probe changed when the later bars were removed.")
