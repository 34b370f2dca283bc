"""Recomputes one origin's rows from a few bars, using the steps that built the full tables."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.preview_context import PreviewContext
from purgeline.assets.engine.step import Context, Step
from purgeline.assets.model_io.data_loader import ModelDataLoader, ModelInputSteps
from purgeline.assets.steps.inputs.origins import OriginStep
from purgeline.assets.study.resolved_study import StudyModel
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.ingest.step_records import AdjustmentFactor, BarsNotes
from purgeline.warehouse.lineage.step_records import MarketArguments
from purgeline.warehouse.store.integrity import BLOCK_RECORD_FILENAME
from purgeline.warehouse.store.records import Block, Manifest
from purgeline.warehouse.timestamps import NEVER


@dataclass(frozen=True)
class ReplayInputs:
    """The data that a replay reads. `factors` comes from a bar block's notes, and `market` lists the leader first."""

    bars: pl.DataFrame
    as_of_tables: Mapping[str, pl.DataFrame]
    factors: Sequence[AdjustmentFactor]
    market: Sequence[str]


@dataclass(frozen=True)
class PinnedDataLoader(ModelDataLoader):
    """A loader that codes symbols by `symbols`, as a stored fit did, regardless of the current split."""

    symbols: tuple[str, ...] = ()

    @property
    def universe(self) -> tuple[str, ...]:
        return self.symbols


def build_narrow_block(
    context: PreviewContext, step: OriginStep, symbols: Sequence[str], slots: range, pinned: Mapping[str, JsonValue]
) -> Block:
    """Build the rows of `step` for `symbols` at the origins that close `slots`.

    A single slot is treated as an origin even if it is off the stride.
    """
    calendar = step.study.calendar
    if len(slots) == 1 and not len(calendar.select_stride_slots(slots, step.study.stride)):
        step = copy(step)
        step.study = copy(step.study)
        step.study.stride = 1
    name = f"narrow/{slots.start}/{slots.stop}/{step.study.stride}"
    plan = step.plan_span(context, name, symbols, calendar.get_time_span(slots), {**pinned, "replaces": None})
    return context.build_blocks(step, [plan])[0]


def build_blocks_at_slot(
    context: PreviewContext,
    tables: ModelInputSteps,
    model: StudyModel,
    symbols: Sequence[str],
    slot: int,
    pinned: Mapping[str, Mapping[str, JsonValue]],
) -> dict[Step, list[Block]]:
    """Build every block that `model` reads to forecast `symbols` from the close of `slot`.

    `pinned` holds the lock file's values for each table.
    """
    blocks: dict[Step, list[Block]] = {}
    for step, lookback in tables.get_lookbacks(model).items():
        assert isinstance(step, OriginStep)
        # With one extra slot, the lookback is never a single slot, so its origins stay on the stride.
        spans = [range(slot - lookback - 1, slot)] if lookback else []
        spans.append(range(slot, slot + 1))
        blocks[step] = [
            build_narrow_block(context, step, symbols, slots, pinned.get(step.table, {})) for slots in spans
        ]
    return blocks


@contextmanager
def open_replay_context(
    context: Context, tables: ModelInputSteps, replay_inputs: ReplayInputs
) -> Iterator[PreviewContext]:
    """Yield a context on a temporary store outside the workspace, whose entire dataset is `replay_inputs`."""
    with TemporaryDirectory(prefix="purgeline-") as root:
        preview = PreviewContext(Path(root), "", context.hub, context.device)
        features = tables.features
        symbols = sorted({*replay_inputs.bars["symbol"].unique(), *replay_inputs.market})
        bar_notes = BarsNotes(factors=tuple(replay_inputs.factors))
        bars = _write_single_block(preview, features.bars, replay_inputs.bars, symbols, bar_notes.to_dict())
        for step in features.as_of_tables:
            _write_single_block(preview, step, replay_inputs.as_of_tables[step.table], symbols, {})
        if market := features.market:
            span = (
                int(to_epoch_microseconds(replay_inputs.bars["ts"]).min()),
                int(to_epoch_microseconds(replay_inputs.bars["ts"]).max()) + 1,
            )
            arguments = MarketArguments(leader=next(iter(replay_inputs.market), "")).to_dict()
            plan = market.make_plan("all", [], {features.bars: bars}, symbols=symbols, span=span, arguments=arguments)
            market_blocks = preview.build_blocks(
                market,
                [plan.model_copy(update={"symbols": tuple(replay_inputs.market)})] if replay_inputs.market else [],
            )
            _set_manifest(
                preview, market, [block.model_copy(update={"symbols": tuple(symbols)}) for block in market_blocks]
            )
        yield preview


def _write_single_block(
    preview: PreviewContext, step: Step, rows: pl.DataFrame, symbols: list[str], notes: dict[str, JsonValue]
) -> list[Block]:
    """Store `rows` as the only block of `step` in `preview`."""
    plan = step.make_plan("all", [], {}, symbols=symbols, span=(-NEVER, NEVER))
    file_name = f"{step.table}.parquet"
    block = Block(**dict(plan), content=plan.fingerprint, files={file_name: ""}, notes=notes, dagster_run_id="")
    (block_directory := preview.store.get_block_directory(plan.fingerprint)).mkdir(parents=True)
    rows.write_parquet(block_directory / file_name, compression="uncompressed")
    (block_directory / BLOCK_RECORD_FILENAME).write_text(block.model_dump_json(), encoding="utf-8")
    return _set_manifest(preview, step, [block] if rows.height else [])


def _set_manifest(preview: PreviewContext, step: Step, blocks: list[Block]) -> list[Block]:
    preview.unpublished[step.key] = Manifest(
        key=step.key, definition="", upstream={}, blocks=tuple(blocks), dagster_run_id=""
    )
    return blocks
