"""The embedding store: a frozen backbone's tokens for every origin."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.inputs.joins import ORIGIN_KEYS, align_to_origins
from purgeline.assets.steps.inputs.origins import OriginStep, select_sample_blocks
from purgeline.assets.steps.inputs.step_records import EmbeddingsManifestNotes, EmbeddingsNotes
from purgeline.assets.steps.inputs.window_encoder import WindowEncoder
from purgeline.assets.study.resolved_study import Study
from purgeline.ml.backbones.registry import BACKBONES, detect_backbone_class
from purgeline.ml.backbones.tokens import Tokens
from purgeline.ml.hardware import Precision, choose_device, get_fastest_precision
from purgeline.warehouse.arrays import Floats, Ints, make_text_column, to_time_column, to_value_column
from purgeline.warehouse.audit.causality import AuditedColumns
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.contracts.study import build_inputs_contract
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.features.windows import (
    WINDOW_POINTS,
    WINDOW_SCALES,
    build_scale_windows,
    compute_window_statistics,
    get_window_lookback,
)
from purgeline.warehouse.lineage.step_records import PinnedArguments
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.lock import are_pins_in_memory, edit_study_pins
from purgeline.warehouse.store.integrity import find_block_errors
from purgeline.warehouse.store.layout import format_block_name
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult
from purgeline.warehouse.timestamps import format_timestamp, get_month_start

WINDOW_COLUMNS = [f"window_{scale}x" for scale in WINDOW_SCALES]
DIGEST_COLUMNS = [f"digest_{scale}x" for scale in WINDOW_SCALES]
STATISTIC_COLUMNS = [f"{name}_{scale}x" for scale in WINDOW_SCALES for name in ("location", "scale")]
# Relative to a token's norm. It allows for rounding on another device, and is far below the error from a wrong window
# or position.
_TOLERANCE = 0.05


class EmbeddingsStep(OriginStep):
    """Embeds each origin's windows, in one block per month.

    A block stores each distinct window once, and its table holds the indices of the three windows of each origin.
    """

    table = "embeddings"
    kinds = ("pytorch", "huggingface")
    uses_all_cores = True
    pointer_columns = tuple(WINDOW_COLUMNS)

    def __init__(self, study: Study, bars: BarsStep) -> None:
        self.backbone = study.settings.backbone
        self.variates = tuple(dict.fromkeys(study.settings.backbone_variates))
        super().__init__(
            study,
            f"float16 tokens from frozen {self.backbone}: {WINDOW_POINTS} returns at 1, 4 and 16 bars each.",
            bars,
            {"backbone": self.backbone, "variates": self.variates},
            slots_before=get_window_lookback(max(WINDOW_SCALES)),
            code=BACKBONES.values(),
        )

    def get_block_spans(self, bars: Block) -> Iterator[tuple[str, tuple[int, int]]]:
        for month in map(int, bars.parts):
            yield (
                format_block_name(bars.name.rpartition("/")[0], get_month_start(month)),
                (get_month_start(month), get_month_start(month + 1)),
            )

    def describe_columns(self) -> Iterator[ColumnMetadata]:
        variates_suffix = "".join(f" and {name}" for name in self.variates)
        for scale in WINDOW_SCALES:
            definition = f"{WINDOW_POINTS} {scale}-bar returns{variates_suffix}, embedded by {self.backbone}"
            yield ColumnMetadata(
                name=f"{scale}x",
                definition=definition,
                bars=("close",),
                lookback=get_window_lookback(scale),
                bucket=scale,
                points=WINDOW_POINTS,
            )

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        pinned = self._pin_backbone(context)
        store = context.store
        plans = list(self.plan_with_arguments(context, pinned.to_dict()))
        if not are_pins_in_memory() and (
            missing := [plan for plan in plans if not store.has_block(store.resolve_fingerprint(plan.fingerprint))]
        ):
            blocks = (
                (*self._extract_windows(context, plan)[1:], self._find_previous_block(context, plan))
                for plan in missing
            )
            self.make_encoder(context, pinned).log_cost_estimate(self.key, blocks, store.root)
        return iter(plans)

    def _find_previous_block(self, context: Context, plan: BlockPlan) -> Path | None:
        """Return the directory of the published block for the month of `plan`.

        Returns None if there is none, or if it is corrupt or was invalidated by a forced rebuild.
        """
        store = context.store
        previous = context.store.read_manifest(self.key)
        fingerprint = (
            next((block.fingerprint for block in previous.blocks if block.name == plan.name), "") if previous else ""
        )
        if (
            fingerprint
            and store.resolve_fingerprint(fingerprint) == fingerprint
            and not find_block_errors(store.get_block_directory(fingerprint))
        ):
            return store.get_block_directory(fingerprint)
        return None

    def _pin_backbone(self, context: Context) -> PinnedArguments:
        """Return the backbone's revision and precision, and pin them in the lock file."""
        with edit_study_pins(context.root, self.study.name) as pins:
            if are_pins_in_memory() and self.backbone not in pins.revisions:
                # A dry run downloads nothing.
                return PinnedArguments(revision=None, precision=pins.precision)
            revision = context.hub.resolve_revision(self.backbone, pins.revisions.get(self.backbone))
            if (self.variates and not are_pins_in_memory()) or pins.revisions.get(self.backbone) != revision:
                backbone_type = detect_backbone_class(context.hub.folder(self.backbone, revision))
                if self.variates and not backbone_type.is_multivariate:
                    raise DataError(
                        f"backbone_variates: {self.backbone} reads one series at a time. "
                        "Set `backbone:` to amazon/chronos-2 or a Moirai-MoE, or leave the variates out."
                    )
            pins.revisions[self.backbone] = revision
            pins.precision = pins.precision or get_fastest_precision(choose_device(context.device))
        return PinnedArguments(revision=revision, precision=pins.precision)

    def make_encoder(self, context: Context, pinned: PinnedArguments) -> WindowEncoder:
        """Return the encoder for the revision and precision in `pinned`."""
        revision = str(pinned.revision)
        precision = cast(Precision, pinned.precision)
        return WindowEncoder(context.hub, self.backbone, revision, precision, choose_device(context.device))

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows, windows, digests = self._extract_windows(context, plan)
        encoder = self.make_encoder(context, PinnedArguments.from_plan(plan))
        checkpoint_directory = context.store.get_checkpoint_directory(plan.fingerprint)
        backbone = encoder.backbone
        encoded_count = encoder.write_block(
            block_directory, windows, digests, self._find_previous_block(context, plan), checkpoint_directory
        )
        byte_count = sum(path.stat().st_size for path in block_directory.iterdir())
        notes = EmbeddingsNotes(
            tokens_per_origin=len(WINDOW_SCALES) * WINDOW_POINTS // backbone.patch_size,
            width=backbone.width,
            precision=backbone.precision,
            pretrained_until=backbone.pretrained_until,
        )
        counts = {"windows": len(windows), "windows encoded": encoded_count, "bytes": byte_count}
        return BuildResult({self.table: rows}, counts, notes.to_dict())

    def _extract_windows(self, context: Context, plan: BlockPlan) -> tuple[pl.DataFrame, Floats, Ints]:
        """Return the table of the block for `plan`, its distinct windows, and their digests."""
        encoder = self.make_encoder(context, PinnedArguments.from_plan(plan))
        window_count = 0
        frames = []
        batches = []
        digests = []
        for series in self.load_bar_series(context, plan):
            origin_indices = series.get_origin_indices(self.study.stride)
            columns = {
                "symbol": make_text_column(series.symbol, len(origin_indices)),
                "origin": to_time_column(series.get_close_times(origin_indices)),
            }
            for scale in WINDOW_SCALES:
                windows, window_indices = build_scale_windows(series, origin_indices, scale, self.variates)
                batches.append(windows)
                digests.append(encoder.compute_digests(windows))
                columns[f"window_{scale}x"] = pl.Series(window_count + window_indices, dtype=pl.Int32)
                columns[f"digest_{scale}x"] = pl.Series(digests[-1][window_indices])
                columns |= {
                    name: to_value_column(values[window_indices])
                    for name, values in self._describe_windows(windows, scale).items()
                }
                window_count += len(windows)
            frames.append(pl.DataFrame(columns))
        return pl.concat(frames), np.concatenate(batches), np.concatenate(digests)

    def _get_statistic_names(self, scale: int) -> list[str]:
        prefixes = ["", *(f"{variate}_" for variate in self.variates)]
        return [f"{prefix}{name}_{scale}x" for prefix in prefixes for name in ("location", "scale")]

    def _describe_windows(self, windows: Floats, scale: int) -> dict[str, Floats]:
        statistics = (values for variate in windows.transpose(1, 0, 2) for values in compute_window_statistics(variate))
        return dict(zip(self._get_statistic_names(scale), statistics, strict=True))

    def load_tokens(self, context: Context, blocks: Sequence[Block], origins: pl.DataFrame) -> Tokens:
        """Return the tokens of `origins` from `blocks`, in the form that models read."""
        scans = [
            context.scan_table([block], self.table).with_columns(folder=index) for index, block in enumerate(blocks)
        ]
        rows = align_to_origins(origins, pl.concat(scans))
        return Tokens(
            tuple(context.store.get_block_directory(block.fingerprint) for block in blocks),
            rows["folder"].to_numpy(),
            rows.select(WINDOW_COLUMNS).to_numpy(),
            rows.select(DIGEST_COLUMNS).to_numpy(),
            rows.select(STATISTIC_COLUMNS).to_numpy().reshape(rows.height, len(WINDOW_COLUMNS), 2),
            WINDOW_SCALES,
        )

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        revision = PinnedArguments.from_plan(blocks[0]).revision
        return EmbeddingsManifestNotes(revision=revision, **dict(EmbeddingsNotes.from_block(blocks[0]))).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        lookbacks = {
            name: get_window_lookback(scale) for scale in WINDOW_SCALES for name in self._get_statistic_names(scale)
        }
        description = (
            "A seeded origin's windows are embedded again, each alone, and must be its tokens, finest scale first."
        )
        return [
            make_contract_check(self.table, lambda rows: build_inputs_contract(list(lookbacks))),
            self.make_causality_check(AuditedColumns(self._compute_statistics, lookbacks)),
            AssetCheck("token_layout", description, self._check_layout),
        ]

    def _compute_statistics(self, series: BarSeries, origin_indices: Ints, names: Sequence[str]) -> dict[str, Floats]:
        """Return the statistics of the windows at `origin_indices`, for the causality audit.

        They depend on every point of a window, so auditing them audits the backbone's entire input.
        """
        statistics: dict[str, Floats] = {}
        for scale in WINDOW_SCALES:
            windows, window_indices = build_scale_windows(series, origin_indices, scale, self.variates)
            statistics |= self._describe_windows(windows[window_indices], scale)
        return statistics

    def _check_layout(self, version: UnpublishedVersion) -> CheckResult:
        context = version.context
        for block in select_sample_blocks(version.unchecked_blocks)[:1]:
            origin = (
                context.scan_table([block], self.table)
                .select(ORIGIN_KEYS)
                .collect()
                .sample(1, seed=self.study.settings.seed)
            )
            symbol = origin[0, "symbol"]
            close = origin["origin"].to_physical()[0]
            series = next(series for series in self.load_bar_series(context, block) if series.symbol == symbol)
            origin_indices = self.study.calendar.get_slots(np.array([close - 1])) - series.slots.start
            backbone = self.make_encoder(context, PinnedArguments.from_plan(block)).backbone
            stored_tokens = np.split(
                self.load_tokens(context, [block], origin).load_tokens()[0].astype(np.float32), len(WINDOW_SCALES)
            )
            for scale, actual in zip(WINDOW_SCALES, stored_tokens, strict=True):
                expected = backbone.embed(build_scale_windows(series, origin_indices, scale, self.variates)[0])[0][
                    0
                ].astype(np.float32)
                if (np.linalg.norm(actual - expected, axis=1) > _TOLERANCE * np.linalg.norm(expected, axis=1)).any():
                    location = f"{symbol} at origin {format_timestamp(close)}"
                    return CheckResult(
                        passed=False, message=f"The {scale}x tokens of {location} are not those of its window alone."
                    )
            return CheckResult(
                passed=True, message=f"Each scale's {len(stored_tokens[0])} tokens are those of its window alone."
            )
        return CheckResult(passed=True, message="No row changed.")
