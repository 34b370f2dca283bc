"""The splits step: each origin's role, from the boundaries that the lock file pins."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import (
    AssetCheck,
    BuildResult,
    Context,
    Step,
    StepSummary,
    UnpublishedVersion,
    make_contract_check,
)
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.dataset.price_jumps import require_explained_jumps
from purgeline.assets.steps.inputs.labels import LabelsStep
from purgeline.assets.steps.inputs.prior_reads import pin_symbol_aliases, record_issued_forecasts
from purgeline.assets.steps.inputs.step_records import LabelsNotes
from purgeline.assets.steps.inputs.unused_data import describe_unused_data
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.contracts.study import SPLITS_CONTRACT
from purgeline.warehouse.errors import DataError, InsufficientHistoryError
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.ledger.holdout_access import read_sealed_scopes
from purgeline.warehouse.ledger.symbol_aliases import compute_daily_closes, get_sample_path, save_sample
from purgeline.warehouse.lock import LOCK_FILE_NAME, are_pins_in_memory, edit_study_pins
from purgeline.warehouse.report.figures.timeline import build_timeline_figure
from purgeline.warehouse.report.leaderboard import LEAKY_CAVEAT
from purgeline.warehouse.role import Role
from purgeline.warehouse.settings import look_up_name
from purgeline.warehouse.splits.checks import compute_overlap_fraction, find_first_boundary_crossing
from purgeline.warehouse.splits.manifest import build_periods_table, count_roles, find_row_shortage
from purgeline.warehouse.splits.roles import build_split_table, compute_purge_ends
from purgeline.warehouse.splits.schemes import FoldBuilder, FoldLayout
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES, Fold, SplitPlan, get_roles_span
from purgeline.warehouse.splits.step_records import SplitsArguments, SplitsManifestNotes
from purgeline.warehouse.splits.universe import compute_symbol_extents, compute_training_coverage
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult, Manifest
from purgeline.warehouse.threads import map_in_threads
from purgeline.warehouse.timestamps import format_timestamp, to_datetime, to_microseconds

_logger = logging.getLogger("purgeline")


def read_split_plan(manifest: Manifest) -> SplitPlan:
    """Return the split plan stored in the notes of `manifest`, the manifest of a splits asset."""
    return SplitsManifestNotes.from_manifest(manifest).split_plan


class SplitsStep(Step):
    table = "splits"

    def __init__(self, study: Study, bars: BarsStep, labels: LabelsStep) -> None:
        self.study = study
        self.bars = bars
        self.labels = labels
        self.split = study.settings.split
        description = f"Each origin's role in the {self.split.scheme} split, and the rows purged at each boundary."
        settings = {"split": self.split, "target": study.settings.target, "min_coverage": study.min_coverage}
        # A study without a holdout is pinned after those that have one, so that their sealed spans are known.
        self.priority = 0 if self.split.holdout else -1
        super().__init__(f"{study.name}/splits", description, [bars, labels], settings)

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        split_plan = self._get_or_pin_split_plan(context)
        bars = context.get_current_manifest(self.bars)
        require_explained_jumps(bars, split_plan.universe, to_microseconds(split_plan.refit_anchor))
        labels = context.get_current_manifest(self.labels)
        for description in describe_unused_data(context, self.bars, self.study.calendar, split_plan):
            _logger.warning("%s leaves out %s. `purgeline repin %s` adds them.", self.key, description, self.study.name)
        arguments = SplitsArguments(folds=split_plan.folds, target=self.study.settings.target).to_dict()
        for block in labels.blocks:
            if symbols := [symbol for symbol in block.symbols if symbol in split_plan.universe]:
                yield self.make_plan(
                    block.name,
                    [block.content, arguments, self.labels.definition],
                    {self.labels: [block]},
                    symbols=symbols,
                    span=(block.start, block.end),
                    arguments=arguments,
                )

    def _get_or_pin_split_plan(self, context: Context) -> SplitPlan:
        """Return the pinned split plan, pinning one if needed. Raise `DataError` if the settings have changed."""
        with edit_study_pins(context.root, self.study.name) as pins:
            split_plan = pins.geometry
        if not split_plan:
            split_plan = self.pin_split_plan(context)
        if (split_plan.dataset, split_plan.split, split_plan.min_coverage) != (
            self.study.settings.dataset,
            self.split,
            self.study.min_coverage,
        ):
            raise DataError(
                f"The study's `dataset`, `split` or `min_coverage` differs from what {LOCK_FILE_NAME} "
                "pinned. Revert it, or "
                f"accept the change with `purgeline repin {self.study.name}`, which reports what that exposes."
            )
        if not are_pins_in_memory() and not get_sample_path(context.root, split_plan).exists():
            save_sample(context.root, split_plan, self._pin_aliases(context))
        return split_plan

    def pin_split_plan(self, context: Context, replace: bool = False) -> SplitPlan:
        """Pin the split plan for the current bars, unless one is pinned and `replace` is false, and return the pin.

        A new plan clears the study's `serve` pin.
        """
        daily_closes = self._pin_aliases(context)
        with edit_study_pins(context.root, self.study.name) as pins:
            if pins.geometry and not replace:
                return pins.geometry
            split_plan = self.propose_split_plan(context)
            if not are_pins_in_memory():
                record_issued_forecasts(context.root, split_plan)
                save_sample(context.root, split_plan, daily_closes)
            if split_plan != pins.geometry:
                pins.geometry = split_plan
                pins.serve = None
        return split_plan

    def _pin_aliases(self, context: Context) -> pl.DataFrame:
        """Pin the aliases of the dataset's symbols, and return the daily closes that they were found by."""
        bars = context.scan_table(context.get_current_manifest(self.bars).blocks, self.bars.table)
        daily_closes = compute_daily_closes(bars)
        pin_symbol_aliases(context.root, self.study.name, daily_closes)
        return daily_closes

    def propose_split_plan(self, context: Context) -> SplitPlan:
        """Return the split plan for the current bars, without pinning it.

        Raise `InsufficientHistoryError` if a role has too few rows, and `DataError` if no symbol meets `min_coverage`.
        """
        study = self.study
        bars = context.scan_table(context.get_current_manifest(self.bars).blocks, self.bars.table)
        bar_extents = compute_symbol_extents(bars)
        for symbol in self.split.held_out:
            look_up_name(symbol, bar_extents, "split.held_out")
        layout = self._build_fold_layout(context, bar_extents)
        coverage_by_symbol = (
            compute_training_coverage(bars, study.calendar, layout.folds[0].get_span(*TRAINING_ROLES))
            if study.min_coverage
            else {}
        )
        excluded = {
            symbol: fraction
            for symbol in bar_extents
            if (fraction := coverage_by_symbol.get(symbol, 0.0)) < study.min_coverage
        }
        if len(excluded) == len(bar_extents):
            raise DataError(
                f"No symbol has bars in {study.min_coverage:.0%} of its training slots: the best has "
                f"{max(excluded.values()):.0%}. Lower the study's `min_coverage`, or use a coarser `interval`."
            )
        split_plan = SplitPlan(
            dataset=study.settings.dataset,
            split=self.split,
            min_coverage=study.min_coverage,
            universe=tuple(symbol for symbol in bar_extents if symbol not in excluded),
            excluded=excluded,
            refit_anchor=to_datetime(layout.forward_start),
            folds=layout.folds,
            refits=layout.refits,
        )
        labels = context.scan_table(context.get_current_manifest(self.labels).blocks, self.labels.table)
        if error := find_row_shortage(
            split_plan, count_roles(self.assign_roles(labels, split_plan.universe, split_plan.folds))
        ):
            first = min(first for first, _ in bar_extents.values())
            last = max(last for _, last in bar_extents.values())
            raise InsufficientHistoryError(
                f"Too little history: {error}. "
                f"The bars run from {format_timestamp(first)} to {format_timestamp(last)}. "
                "Add history, or lower the study's `stride` or `horizons`."
            )
        return split_plan

    def _build_fold_layout(self, context: Context, bar_extents: Mapping[str, tuple[int, int]]) -> FoldLayout:
        """Return the folds.

        A default holdout is extended if validation would overlap another study's sealed holdout.
        """
        layout = FoldBuilder(self.split, self.study.calendar, bar_extents).build_layout()
        start, end = get_roles_span(layout.folds, [Role.STOP, Role.VALIDATION]) or (0, 0)
        validation_scope = LedgerScope(symbols=tuple(bar_extents), start=to_datetime(start), end=to_datetime(end))
        overlapping_seals = {
            name: seal
            for name, seal in read_sealed_scopes(context.root).items()
            if name != self.study.name and seal.overlaps(validation_scope)
        }
        if not overlapping_seals or self.study.has_explicit_dates:
            return layout
        name = min(overlapping_seals, key=lambda name: overlapping_seals[name].start)
        _logger.warning(
            "%s starts its holdout at %s, to keep that of %s sealed.",
            self.key,
            format_timestamp(overlapping_seals[name].start),
            name,
        )
        return FoldBuilder(
            self.split.model_copy(update={"holdout": overlapping_seals[name].start}), self.study.calendar, bar_extents
        ).build_layout()

    def assign_roles(self, labels: pl.LazyFrame, symbols: Sequence[str], folds: Sequence[Fold]) -> pl.DataFrame:
        """Return the split rows of `symbols` in `folds`, with a boolean `known` column.

        `known` is true if the target in `labels` is not null at its required horizon.
        """
        study = self.study
        predicates = (
            pl.col("target") == study.settings.target,
            pl.col("horizon") == study.target.get_required_horizon(study.horizons),
            pl.col("symbol").is_in(symbols),
        )
        origins = labels.filter(predicates).select("symbol", "origin", known=pl.col("value").is_not_null()).collect()
        purge_ends = compute_purge_ends(
            to_epoch_microseconds(origins["origin"]), study.calendar, study.horizons[-1], study.embargo
        )
        return build_split_table(origins, folds, purge_ends, self.split.held_out, purge=self.split.scheme != "unpurged")

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows = self.assign_roles(
            context.scan_input(plan, self.labels), plan.symbols, SplitsArguments.from_plan(plan).folds
        )
        return BuildResult({self.table: rows.drop("known")}, counts=count_roles(rows))

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        split_plan = self._get_or_pin_split_plan(context)
        caveat = None
        if self.split.scheme == "unpurged":
            caveat = LEAKY_CAVEAT
        elif self.split.scheme == "per-symbol":
            fraction = compute_overlap_fraction(context.scan_table(blocks, self.table), split_plan)
            caveat = f"{fraction:.0%} of validation overlaps other symbols' training"
        return SplitsManifestNotes(split_plan=split_plan, caveat=caveat).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        is_unpurged = self.split.scheme == "unpurged"
        return [
            make_contract_check(self.table, lambda rows: SPLITS_CONTRACT),
            AssetCheck(
                "enough_rows", "Every fold has enough labelled rows to fit, stop and validate.", self._check_row_counts
            ),
            AssetCheck(
                "no_crossing",
                "No label ends in the role after its own.",
                self._check_boundary_crossings,
                blocking=not is_unpurged,
            ),
        ]

    def _check_row_counts(self, version: UnpublishedVersion) -> CheckResult:
        if error := find_row_shortage(read_split_plan(version.manifest), version.manifest.counts):
            remedy = (
                f"Restore the history that {LOCK_FILE_NAME} was pinned on, or run `purgeline repin {self.study.name}`."
            )
            return CheckResult(passed=False, message=f"Too little history: {error}. {remedy}")
        return CheckResult(passed=True, message="Every fold has enough labelled rows.")

    def _check_boundary_crossings(self, version: UnpublishedVersion) -> CheckResult:
        context = version.context
        split_plan = read_split_plan(version.manifest)
        period_ends = {period.span[1] for fold in split_plan.folds for period in fold.periods}

        def find_block_crossing(block: Block) -> str | None:
            labels = context.get_input_blocks(block, self.labels)
            # Only a block whose labels extend to a role boundary can cross it.
            last_end = LabelsNotes.from_block(labels[0]).last_end
            if not (block.rows and any(block.start <= end <= last_end for end in period_ends)):
                return None
            rows = context.scan_table([block], self.table).collect()
            return find_first_boundary_crossing(rows, context.scan_table(labels, self.labels.table), split_plan)

        for error in filter(
            None, map_in_threads(find_block_crossing, version.manifest.blocks if version.unchecked_blocks else ())
        ):
            suffix = " This split is a leaky control." if self.split.scheme == "unpurged" else ""
            return CheckResult(passed=False, message=error + suffix)
        return CheckResult(passed=True, message="Every label ends before the next role begins.")

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        periods = build_periods_table(read_split_plan(manifest), manifest.counts)
        return StepSummary(tables={"periods": periods}, figures=[lambda: build_timeline_figure(periods)])
