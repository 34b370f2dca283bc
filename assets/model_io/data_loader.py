"""Loads a study's tables into the arrays that models receive. All model input passes through this module."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import polars as pl

from purgeline.assets.engine.step import Context, Step
from purgeline.assets.steps.inputs.embeddings import EmbeddingsStep
from purgeline.assets.steps.inputs.features import FeaturesStep
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, fill_aligned, get_symbol_runs
from purgeline.assets.steps.inputs.labels import LabelsStep
from purgeline.assets.steps.inputs.sequences import SequencesStep, get_branch_lookback
from purgeline.assets.steps.inputs.splits import SplitsStep, read_split_plan
from purgeline.assets.study.resolved_study import Study, StudyModel
from purgeline.ml.models.contract import Examples, History, Inputs
from purgeline.warehouse.arrays import Floats, is_in_time_range, to_epoch_microseconds
from purgeline.warehouse.errors import InsufficientHistoryError
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.split_plan import TRAINING_ROLES
from purgeline.warehouse.store.records import Block, Manifest

BlocksByStep = Mapping[Step, Sequence[Block]]
_BATCH_ROWS = 100_000


@dataclass(frozen=True)
class ModelInputSteps:
    """The steps of a study whose tables models read."""

    study: Study
    features: FeaturesStep
    labels: LabelsStep
    splits: SplitsStep
    embeddings: EmbeddingsStep | None
    instruments: Step | None = None
    sequences: SequencesStep | None = None

    def get_input_steps(self, model: StudyModel) -> list[Step]:
        """Return the steps that supply inputs to `model` or its ancestors."""
        needs_tokens = any(member.needs.tokens for member in model.family)
        needs_sequences = any(member.needs.sequences for member in model.family)
        return [
            step
            for step in (self.features, needs_tokens and self.embeddings, needs_sequences and self.sequences)
            if step
        ]

    def get_lookbacks(self, model: StudyModel) -> dict[Step, int]:
        """Return each step that a forecast of `model` reads, with its lookback before the origin, in slots."""
        history = max(member.needs.history for member in model.family)
        window = max(
            (get_branch_lookback(name) for member in model.family for name in member.needs.sequences), default=0
        )
        steps = self.get_input_steps(model)
        if history:
            steps.append(self.labels)
        return {step: history + window if step is self.sequences else history for step in steps}

    def select_prediction_blocks(
        self, manifests: Mapping[Step, Manifest], model: StudyModel, symbols: Sequence[str], start: int, end: int
    ) -> dict[Step, Sequence[Block]]:
        """Return the blocks that `model` reads to forecast `symbols` from the bars between `start` and `end`."""
        calendar = self.study.calendar
        blocks = dict[Step, Sequence[Block]]()
        for step, lookback in self.get_lookbacks(model).items():
            first_slot = calendar.get_slot_range(start, end).start - lookback
            lookback_start = calendar.get_time_span(range(first_slot, first_slot))[0] if lookback else start
            blocks[step] = manifests[step].find_overlapping_blocks(symbols, lookback_start, end)
        return blocks

    def select_training_blocks(
        self, manifests: Mapping[Step, Manifest], model: StudyModel, symbols: Sequence[str], start: int, end: int
    ) -> dict[Step, Sequence[Block]]:
        """Return the blocks of `select_prediction_blocks`, plus those of the labels and splits."""
        label_and_split_blocks: BlocksByStep = {
            step: manifests[step].find_overlapping_blocks(symbols, start, end) for step in (self.labels, self.splits)
        }
        return {**label_and_split_blocks, **self.select_prediction_blocks(manifests, model, symbols, start, end)}


@dataclass(frozen=True)
class ModelDataLoader:
    """Reads model inputs and targets from a fixed set of `blocks`.

    Each `origins` parameter is a frame with `symbol` and `origin` columns, sorted by them.
    """

    tables: ModelInputSteps
    context: Context
    blocks: BlocksByStep

    @cached_property
    def universe(self) -> tuple[str, ...]:
        """The study's symbols, in order. A symbol's index here is its code in every fit and forecast."""
        return read_split_plan(self.context.get_current_manifest(self.tables.splits)).universe

    def scan_step(self, step: Step) -> pl.LazyFrame:
        return self.context.scan_table(self.blocks[step], step.table)

    def load_origins(self, fold: int, roles: Iterable[Role]) -> pl.DataFrame:
        """Return the sorted `symbol`, `origin` and `role` of the rows of `fold` that have one of `roles`."""
        rows = self.scan_step(self.tables.splits).filter(pl.col("fold") == fold, pl.col("role").is_in(list(roles)))
        return _sort_by_keys(rows.select(*ORIGIN_KEYS, "role").collect())

    def load_outcomes(self, origins: pl.DataFrame, target: str) -> Floats:
        """Return the label `target` at `origins`, with shape (rows, horizons). Unknown or filtered values are NaN."""
        label = self.tables.study.labels[target]
        horizons = label.get_horizons(self.tables.study.horizons)
        values = np.empty((origins.height, len(horizons)))
        fill_aligned(
            values, origins, self._scan_in_batches(self.tables.labels, origins), partial(_pivot_horizons, target)
        )
        return np.where(values == 0, np.nan, values) if label.filter else values

    def load_training_examples(self, origins: pl.DataFrame, model: StudyModel) -> tuple[Examples, Examples]:
        """Return the `fit` and `stop` examples among `origins` whose target is known. No other label reaches a fit."""
        calendar = self.tables.study.calendar
        parts = []
        for role in TRAINING_ROLES:
            role_origins = origins.filter(pl.col("role") == role)
            if role == Role.FIT:
                role_origins = role_origins.filter(
                    calendar.is_on_stride(
                        calendar.get_slots(to_epoch_microseconds(role_origins["origin"]) - 1), model.fit_stride
                    )
                )
            target = self.load_outcomes(role_origins, model.task.target)
            if np.isnan(target).all(axis=0).any():
                raise InsufficientHistoryError(
                    f"Too little history: no `{role}` row has a known {model.task.target} at every horizon. "
                    "Add history, or lower `fit_stride` or `horizons`."
                )
            known_rows = np.flatnonzero(~np.isnan(target).all(axis=1))
            parts.append(self._build_examples(role_origins[known_rows], model, target[known_rows]))
        parent_examples = {parent.name: self.load_training_examples(origins, parent) for parent in model.parents}
        fit, stop = (
            replace(parts[index], parents={name: examples[index] for name, examples in parent_examples.items()})
            for index in (0, 1)
        )
        return fit, stop

    def load_examples(self, origins: pl.DataFrame, model: StudyModel) -> Examples:
        """Return the examples of `model` at `origins`. Each parent gets only the rows where its own target is known."""
        parent_examples = {parent.name: self.load_examples(origins, parent) for parent in model.parents}
        known_examples = {
            name: examples[np.flatnonzero(~np.isnan(examples.target).all(axis=1))]
            for name, examples in parent_examples.items()
        }
        return replace(
            self._build_examples(origins, model, self.load_outcomes(origins, model.task.target)), parents=known_examples
        )

    def _build_examples(self, origins: pl.DataFrame, model: StudyModel, target: Floats) -> Examples:
        labels = {name: self.load_outcomes(origins, name) for name in model.needs.labels}
        return Examples(self._build_inputs(origins, model), target, labels)

    def load_inputs(self, origins: pl.DataFrame, model: StudyModel) -> Inputs:
        """Return the inputs from which `model` forecasts `origins`, including its history if it needs one."""
        inputs = self._build_inputs(origins, model)
        return replace(inputs, history=self._load_history(inputs, model)) if model.needs.history else inputs

    def _build_inputs(self, origins: pl.DataFrame, model: StudyModel) -> Inputs:
        names = model.feature_names
        embeddings_step = self.tables.embeddings
        values = np.empty((origins.height, len(names)), np.float32)
        if names:
            parts = self._scan_in_batches(self.tables.features, origins)
            fill_aligned(values, origins, parts, lambda part: part.select(*ORIGIN_KEYS, *names).collect())
        symbol_runs = get_symbol_runs(origins)
        codes = np.repeat(np.searchsorted(self.universe, symbol_runs["value"].to_list()), symbol_runs["len"].to_numpy())
        tokens = (
            embeddings_step.load_tokens(self.context, self.blocks[embeddings_step], origins)
            if embeddings_step and model.needs.tokens
            else None
        )
        sequences_step = self.tables.sequences
        branches = model.needs.sequences
        sequences = {
            name: sequences_step.load_branch(self.context, self.blocks[sequences_step], origins, name)
            for name in branches
            if sequences_step
        }
        parent_inputs = {parent.name: self.load_inputs(origins, parent) for parent in model.parents}
        keys = self.universe, codes, to_epoch_microseconds(origins["origin"])
        return Inputs(*keys, names, values, tokens, sequences=sequences, for_parents=parent_inputs)

    def _scan_in_batches(self, step: Step, origins: pl.DataFrame) -> Iterator[pl.LazyFrame]:
        """Yield batched scans of the blocks of `step` that overlap the time range of `origins`."""
        if origins.is_empty():
            return
        start = to_epoch_microseconds(origins["origin"]).min()
        end = to_epoch_microseconds(origins["origin"]).max()
        blocks = [
            block
            for block in self.blocks[step]
            if block.first is not None and block.last is not None and block.first <= end and start <= block.last
        ]
        batches = np.cumsum([block.rows for block in blocks]) // _BATCH_ROWS
        for _, batch in groupby(zip(batches, blocks, strict=True), key=lambda pair: pair[0]):
            yield self.context.scan_table([block for _, block in batch], step.table)

    def _load_history(self, inputs: Inputs, model: StudyModel) -> History:
        """Return the past inputs and outcomes that are available at each row of `inputs`.

        An outcome matures at the scheduled end of its horizon. Outcomes that mature after the last row are NaN.
        """
        calendar = self.tables.study.calendar
        horizons = np.array(model.task.horizons)
        slots = calendar.get_slots(inputs.origin - 1)
        start = int(calendar.get_close_times(slots.min(keepdims=True) - model.needs.history)[0])
        predicates = (
            pl.col("symbol").is_in([inputs.symbols[code] for code in np.unique(inputs.symbol)]),
            is_in_time_range("origin", start, int(inputs.origin.max()) + 1),
        )
        past_origins = _sort_by_keys(
            self.scan_step(self.tables.features).filter(predicates).select(ORIGIN_KEYS).collect()
        )
        past_inputs = self._build_inputs(past_origins, replace(model, parents=()))
        past_slots = calendar.get_slots(past_inputs.origin - 1)
        target = np.where(
            past_slots[:, None] + horizons <= slots.max(), self.load_outcomes(past_origins, model.task.target), np.nan
        )
        # A composite key of symbol and slot lets one binary search cover all symbols.
        past_keys = (past_inputs.symbol << 40) + past_slots
        row_keys = (inputs.symbol << 40) + slots
        first = np.searchsorted(past_keys, row_keys - model.needs.history)
        stop = np.maximum(np.searchsorted(past_keys, row_keys[:, None] - horizons, side="right"), first[:, None])
        return History(past_inputs, target, first, stop)


def _pivot_horizons(target: str, labels: pl.LazyFrame) -> pl.DataFrame:
    """Return the `labels` of `target` with one column per horizon. All horizons share the same ordered origins."""
    partitions = labels.filter(target=target).select(*ORIGIN_KEYS, "horizon", "value").collect().partition_by("horizon")
    return partitions[0].select(
        *ORIGIN_KEYS, *(partition["value"].alias(str(index)) for index, partition in enumerate(partitions))
    )


def _sort_by_keys(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` sorted by symbol and origin.

    Single-symbol blocks are already sorted, and checking that is much cheaper than sorting.
    """
    symbol = pl.col("symbol")
    origin = pl.col("origin")
    is_ascending = (symbol > symbol.shift()) | ((symbol == symbol.shift()) & (origin > origin.shift()))
    return rows if rows.select(is_ascending.all()).item() else rows.sort(ORIGIN_KEYS)
