"""The sequences step: one row per bar and per completed bucket, from which model input windows are indexed."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.inputs.origins import OriginStep, select_sample_blocks
from purgeline.assets.steps.inputs.step_records import ColumnsManifestNotes
from purgeline.assets.study.resolved_study import Study
from purgeline.ml.models.sequences import BRANCHES, Branch
from purgeline.warehouse.arrays import (
    Floats,
    Ints,
    is_in_time_range,
    make_text_column,
    to_epoch_microseconds,
    to_time_column,
)
from purgeline.warehouse.audit.causality import AuditedColumns, CausalityAudit
from purgeline.warehouse.audit.perturbations import InputPerturbations
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.contracts.paths import build_sequences_contract
from purgeline.warehouse.features.sequences import (
    SEQUENCE_COLUMNS,
    compute_bucket_features,
    find_bucket_ends,
    get_bucket_lookback,
)
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.store.layout import get_symbol_row_ranges
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult


def get_branch_lookback(branch: str) -> int:
    """Return the number of slots up to an origin that contain the window of `branch`, at any bucket phase."""
    bucket, length = BRANCHES[branch]
    return (length + 1) * bucket - 1


class SequencesStep(OriginStep):
    """A step with one row per non-empty bucket, whose `origin` is the close time of that bucket."""

    table = "sequences"

    def __init__(self, study: Study, bars: BarsStep) -> None:
        self.buckets = {
            name: bucket for name, (bucket, _) in BRANCHES.items() if bucket <= study.calendar.slots_per_day
        }
        super().__init__(
            study,
            f"{len(SEQUENCE_COLUMNS)} causal features of each bar, and of each completed bucket of bars.",
            bars,
            {"buckets": self.buckets},
            slots_before=get_bucket_lookback(study.calendar, max(self.buckets.values())),
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        chunks = []
        for bar_series in self.load_bar_series(context, plan):
            for name, bucket_size in self.buckets.items():
                indices = (
                    find_bucket_ends(bar_series.calendar, bar_series.block_slots, bucket_size) - bar_series.slots.start
                )
                keys = {
                    "symbol": make_text_column(bar_series.symbol, len(indices)),
                    "branch": make_text_column(name, len(indices)),
                }
                rows = pl.DataFrame(
                    keys
                    | {"origin": to_time_column(bar_series.get_close_times(indices))}
                    | compute_bucket_features(bar_series, indices, bucket_size)
                )
                chunks.append(rows.filter(pl.col("return").is_not_nan()))
        return BuildResult({self.table: pl.concat(chunks)})

    def load_branch(self, context: Context, blocks: Sequence[Block], origins: pl.DataFrame, name: str) -> Branch:
        """Return the branch `name` for `origins`, containing only the positions that those origins may read."""
        calendar = self.study.calendar
        (bucket, length) = BRANCHES[name]
        slots = calendar.get_slots(to_epoch_microseconds(origins["origin"]) - 1)
        end = np.empty(origins.height, np.int64)
        chunks = [np.empty((0, len(SEQUENCE_COLUMNS)), np.float32)]
        row_offset = 0
        for symbol, row_range in get_symbol_row_ranges(origins).items():
            symbol_slots = slots[row_range.start : row_range.stop]
            end_slots = find_bucket_ends(
                calendar, range(symbol_slots[0] + 1 - get_branch_lookback(name), symbol_slots[-1] + 1), bucket
            )
            window_stops = np.searchsorted(end_slots, symbol_slots, side="right")
            window_count_changes = np.bincount(window_stops - length, minlength=len(end_slots) + 1) - np.bincount(
                window_stops, minlength=len(end_slots) + 1
            )
            is_readable = np.cumsum(window_count_changes)[:-1] > 0
            chunks.append(
                self._load_aligned_values(
                    context, blocks, symbol, name, calendar.get_close_times(end_slots[is_readable])
                )
            )
            end[row_range.start : row_range.stop] = row_offset + np.cumsum(is_readable)[window_stops - 1]
            row_offset += len(chunks[-1])
        return Branch(tuple(SEQUENCE_COLUMNS), np.concatenate(chunks), end, length, bucket)

    def _load_aligned_values(
        self, context: Context, blocks: Sequence[Block], symbol: str, name: str, close_times: Ints
    ) -> Floats:
        """Return an array of shape (len(`close_times`), columns), with NaN where a bucket has no row."""
        values = np.full((len(close_times), len(SEQUENCE_COLUMNS)), np.nan, np.float32)
        overlapping_blocks = [
            block
            for block in blocks
            if symbol in block.symbols and block.start < close_times[-1] and close_times[0] <= block.end
        ]
        if overlapping_blocks:
            predicates = (
                pl.col("symbol") == symbol,
                pl.col("branch") == name,
                is_in_time_range("origin", close_times[0], close_times[-1] + 1),
            )
            rows = (
                context.scan_table(overlapping_blocks, self.table)
                .filter(predicates)
                .select("origin", *SEQUENCE_COLUMNS)
                .collect()
            )
            indices = np.searchsorted(close_times, to_epoch_microseconds(rows["origin"]))
            is_match = close_times[indices] == to_epoch_microseconds(rows["origin"])
            values[indices[is_match]] = rows.drop("origin").to_numpy()[is_match]
        return values

    def describe_columns(self) -> Iterator[ColumnMetadata]:
        for name, bucket in self.buckets.items():
            length = BRANCHES[name][1]
            lookback_bars = get_branch_lookback(name) + get_bucket_lookback(self.study.calendar, bucket)
            definition = f"The last {length} completed {bucket}-bar buckets, each with {', '.join(SEQUENCE_COLUMNS)}"
            yield ColumnMetadata(name=name, definition=definition, lookback=lookback_bars, bucket=bucket, points=length)

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        return ColumnsManifestNotes(columns=dict(SEQUENCE_COLUMNS)).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        description = (
            "At sampled buckets, later bars are removed or randomised, and history is truncated to the lookback."
        )
        return [
            make_contract_check(self.table, lambda rows: build_sequences_contract(list(SEQUENCE_COLUMNS))),
            AssetCheck("causality", description, self._check_causality),
        ]

    def _check_causality(self, version: UnpublishedVersion) -> CheckResult:
        context = version.context
        calendar = self.study.calendar
        probe_count = 0
        for block in select_sample_blocks(version.unchecked_blocks)[:1]:
            stored = context.scan_table([block], self.table).collect()
            block_inputs = self.read_inputs(context, block)
            is_sampled_symbol = pl.col("symbol") == stored[0, "symbol"]
            perturbations = InputPerturbations(
                block_inputs.bars.filter(is_sampled_symbol), {}, calendar, self.slots_before, block_inputs.slots.start
            )
            for seed, ((name,), rows) in enumerate(
                stored.filter(is_sampled_symbol).group_by("branch", maintain_order=True)
            ):
                bucket_size = self.buckets[name]
                columns = AuditedColumns(
                    partial(_compute_bucket_values, bucket_size),
                    dict.fromkeys(SEQUENCE_COLUMNS, get_bucket_lookback(calendar, bucket_size)),
                )
                audit = CausalityAudit(columns, rows, perturbations)
                audit.run(bucket_size, seed, probe_time_of_day=True)
                if audit.leaks:
                    return CheckResult(passed=False, message=f"In the {name} branch, {' '.join(audit.leaks.values())}")
                probe_count += audit.probe_count
        return CheckResult(
            passed=True,
            message=f"Each branch's {len(SEQUENCE_COLUMNS)} columns were unchanged at {probe_count} probes.",
        )


def _compute_bucket_values(
    bucket_size: int, bar_series: BarSeries, indices: Ints, names: Sequence[str]
) -> dict[str, Floats]:
    return compute_bucket_features(bar_series, indices, bucket_size)
