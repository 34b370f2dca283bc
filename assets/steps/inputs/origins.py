"""The base step of features, labels and embeddings: one row per origin, computed from a bounded range of bars."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, Context, Step, UnpublishedVersion
from purgeline.assets.steps.dataset.as_of_tables import AsOfTableStep
from purgeline.assets.steps.dataset.bars import BarsStep, get_prior_adjustment_factors
from purgeline.assets.steps.inputs.market import MarketStep
from purgeline.assets.steps.inputs.step_records import OriginArguments
from purgeline.assets.study.resolved_study import Study
from purgeline.assets.study.session_lengths import require_constant_session_length
from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.audit.causality import AuditedColumns, CausalityAudit
from purgeline.warehouse.audit.perturbations import InputPerturbations
from purgeline.warehouse.bar_series import BarSeries, apply_adjustment_factors, iter_bar_series
from purgeline.warehouse.features.market import MARKET_COLUMNS
from purgeline.warehouse.lineage.step_records import TableMetadataArguments
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata, TableMetadata
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest


@dataclass(frozen=True)
class OriginBlockInputs:
    """The bars and as-of tables that one block reads, the slots of its bar series, and the block's own slots."""

    bars: pl.DataFrame
    as_of_tables: Mapping[str, pl.DataFrame]
    slots: range
    block_slots: range


class OriginStep(Step):
    """A step whose blocks read `slots_before` slots before their span and `slots_after` after it, and nothing else.

    If `reads_levels` is true, prices are also adjusted for earlier corporate actions, so that price levels are
    continuous across blocks.
    """

    reads_levels = False
    # If false, `table_metadata` is stored in each plan's arguments. If true, `build` writes it into the block.
    writes_table_metadata = False

    def __init__(
        self,
        study: Study,
        description: str,
        bars: BarsStep,
        settings: Mapping[str, object],
        *,
        slots_before: int,
        slots_after: int = 0,
        as_of_tables: Sequence[AsOfTableStep] = (),
        market: MarketStep | None = None,
        code: Iterable[Callable[..., object]] = (),
    ) -> None:
        self.study = study
        self.bars = bars
        self.as_of_tables = as_of_tables
        self.market = market
        self.slots_before = slots_before
        self.slots_after = slots_after
        grid = {"stride": study.stride, "interval": study.calendar.interval, "calendar": study.dataset.calendar_name}
        super().__init__(
            f"{study.name}/{self.table}", description, [bars, *as_of_tables, market], {**settings, **grid}, code
        )

    def get_block_spans(self, bars: Block) -> Iterable[tuple[str, tuple[int, int]]]:
        """Return the name and span of each output block for the block `bars`."""
        return [(bars.name, (bars.start, bars.end))]

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        return self.plan_with_arguments(context, {})

    def plan_with_arguments(self, context: Context, arguments: Mapping[str, JsonValue]) -> Iterator[BlockPlan]:
        """Yield a plan with `arguments` for each output block of every non-empty block of bars."""
        parents = {parent: context.get_current_manifest(parent) for parent in self.parents}
        for bar_block in parents[self.bars].blocks:
            if not bar_block.rows:
                continue
            if bar_block.first is not None and bar_block.last is not None:
                require_constant_session_length(
                    self.study.settings.horizons, self.study.calendar, bar_block.first, bar_block.last
                )
            for name, span in self.get_block_spans(bar_block):
                yield self._plan_block(parents, name, bar_block.symbols, span, arguments)

    def plan_span(
        self,
        context: Context,
        name: str,
        symbols: Sequence[str],
        span: tuple[int, int],
        arguments: Mapping[str, JsonValue],
    ) -> BlockPlan:
        """Return the plan of a block with an arbitrary `span`, such as that of a single origin."""
        return self._plan_block(
            {parent: context.get_current_manifest(parent) for parent in self.parents}, name, symbols, span, arguments
        )

    def _plan_block(
        self,
        parents: Mapping[Step, Manifest],
        name: str,
        symbols: Sequence[str],
        span: tuple[int, int],
        arguments: Mapping[str, JsonValue],
    ) -> BlockPlan:
        start, end = self.study.calendar.get_time_span(self._get_slot_ranges(span)[0])
        # An as-of row that becomes available at the last close is known at that time, but a bar that opens then is not.
        ends = {parent: end + 1 if parent in self.as_of_tables else end for parent in parents}
        inputs = {
            parent: manifest.find_overlapping_blocks(symbols, start, ends[parent])
            for parent, manifest in parents.items()
        }
        month_digests = [
            [part for block in blocks for part in block.get_month_digests(start, ends[parent])]
            for parent, blocks in inputs.items()
        ]
        prior_factors = get_prior_adjustment_factors(parents[self.bars], symbols, start) if self.reads_levels else {}
        all_arguments = {**arguments, **OriginArguments(prior_factors=prior_factors).to_dict()}
        return self.make_plan(
            name,
            [month_digests, all_arguments],
            inputs,
            symbols=symbols,
            span=span,
            arguments=all_arguments | self._metadata_arguments,
        )

    @cached_property
    def table_metadata(self) -> TableMetadata:
        study = self.study
        return TableMetadata(
            bars=self.bars.key,
            calendar=study.dataset.calendar_name,
            interval=study.calendar.interval,
            stride=study.stride,
            columns=tuple(self.describe_columns()),
        )

    def describe_columns(self) -> Iterable[ColumnMetadata]:
        """Return the column definitions that a trace shows. By default, the table depends on the whole warm-up."""
        return [ColumnMetadata(name=self.table, definition=self.description, lookback=self.slots_before + 1)]

    @cached_property
    def _metadata_arguments(self) -> dict[str, JsonValue]:
        if self.writes_table_metadata:
            return {}
        return TableMetadataArguments(table_metadata=self.table_metadata).to_dict()

    def read_inputs(self, context: Context, plan: BlockPlan) -> OriginBlockInputs:
        """Load the bars that `plan` reads, joined with the market columns if needed, and its as-of tables."""
        slots, block_slots = self._get_slot_ranges((plan.start, plan.end))
        in_span = is_in_time_range("ts", *self.study.calendar.get_time_span(slots))
        blocks = context.get_input_blocks(plan, self.bars)
        bars = context.scan_table(blocks, self.bars.table).filter(in_span)
        if any(set(block.symbols) - set(plan.symbols) for block in blocks):
            bars = bars.filter(pl.col("symbol").is_in(plan.symbols))
        if self.market and context.get_input_blocks(plan, self.market):
            bars = bars.join(
                context.scan_input(plan, self.market).filter(in_span), on="ts", how="left", maintain_order="left"
            )
        elif self.market:
            bars = bars.with_columns(pl.lit(None, pl.Float64).alias(name) for name in MARKET_COLUMNS)
        rows = bars.collect()
        if self.reads_levels:
            rows = apply_adjustment_factors(rows, OriginArguments.from_plan(plan).prior_factors)
        as_of_tables = {
            step.table: context.scan_input(plan, step).collect()
            for step in self.as_of_tables
            if context.get_input_blocks(plan, step)
        }
        return OriginBlockInputs(rows, as_of_tables, slots, block_slots)

    def load_bar_series(self, context: Context, plan: BlockPlan) -> Iterator[BarSeries]:
        """Return the bar series of each symbol in `plan`."""
        block_inputs = self.read_inputs(context, plan)
        return iter_bar_series(
            block_inputs.bars,
            self.study.calendar,
            block_inputs.slots,
            block_inputs.block_slots,
            block_inputs.as_of_tables,
        )

    def make_causality_check(self, columns: AuditedColumns) -> AssetCheck:
        """Return a check that audits `columns` for look-ahead on a sample of the unchecked blocks."""

        def check_causality(version: UnpublishedVersion) -> CheckResult:
            leaks: dict[str, str] = {}
            probe_count = 0
            for seed, block in enumerate(select_sample_blocks(version.unchecked_blocks) if columns.lookbacks else ()):
                audit = self._audit_block(version.context, block, columns, seed)
                leaks = audit.leaks | leaks
                probe_count = probe_count + audit.probe_count
            success_message = f"{len(columns.lookbacks)} columns were unchanged at {probe_count} probes."
            return CheckResult(passed=not leaks, message=" ".join(leaks.values()) or success_message)

        description = (
            "At sampled origins, later bars are removed or randomised, and history is truncated to the lookback."
        )
        return AssetCheck("causality", description, check_causality)

    def _audit_block(self, context: Context, block: Block, columns: AuditedColumns, seed: int) -> CausalityAudit:
        stored = context.scan_table([block], self.table).collect()
        block_inputs = self.read_inputs(context, block)
        is_sampled_symbol = (
            pl.col("symbol") == stored[int(np.random.default_rng(seed).integers(stored.height)), "symbol"]
        )
        perturbations = InputPerturbations(
            block_inputs.bars.filter(is_sampled_symbol),
            {name: rows.filter(is_sampled_symbol) for name, rows in block_inputs.as_of_tables.items()},
            self.study.calendar,
            self.slots_before,
            block_inputs.slots.start,
        )
        audit = CausalityAudit(columns, stored.filter(is_sampled_symbol), perturbations)
        audit.run(self.study.stride, seed, probe_time_of_day=seed == 0)
        return audit

    def _get_slot_ranges(self, span: tuple[int, int]) -> tuple[range, range]:
        """Return the slots that are read for `span`, and the slots within `span`."""
        block_slots = self.study.calendar.get_slot_range(*span)
        return range(block_slots.start - self.slots_before, block_slots.stop + self.slots_after), block_slots


def select_sample_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Return the non-empty `blocks` that a sampling check reads: the largest, the first and the last."""
    non_empty = [block for block in blocks if block.rows]
    selected = [max(non_empty, key=lambda block: block.rows), non_empty[0], non_empty[-1]] if non_empty else []
    return list({block.name: block for block in selected}.values())
