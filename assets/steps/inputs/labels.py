"""The labels step: the outcomes after each origin."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, UnpublishedVersion, make_contract_check
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.inputs.origins import OriginStep, select_sample_blocks
from purgeline.assets.steps.inputs.step_records import LabelsManifestNotes, LabelsNotes
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.audit.label_look_ahead import find_label_look_ahead
from purgeline.warehouse.contracts.labels import (
    LABEL_TOTALS_CONTRACT,
    build_label_totals_table,
    build_labels_contract,
    count_label_values,
)
from purgeline.warehouse.labels.checks import find_first_label_mismatch
from purgeline.warehouse.labels.label import build_label_table, compute_label_values
from purgeline.warehouse.labels.reference_implementation import has_reference_implementation
from purgeline.warehouse.lineage.column_usage import detect_used_columns
from purgeline.warehouse.lineage.table_metadata import ColumnMetadata
from purgeline.warehouse.store.records import Block, BlockPlan, CheckResult


class LabelsStep(OriginStep):
    table = "labels"

    def __init__(self, study: Study, bars: BarsStep) -> None:
        self.labels = labels = list(study.labels.values())
        super().__init__(
            study,
            f"{', '.join(study.labels)} at {', '.join(map(str, study.horizons))} bars. An unknown outcome is null.",
            bars,
            {"labels": [[label.kind, label] for label in labels], "horizons": study.horizons},
            slots_before=max(label.lookback for label in labels),
            slots_after=max(max(label.get_horizons(study.horizons)) for label in labels),
            code=map(type, labels),
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        study = self.study
        rows = pl.concat(
            build_label_table(bar_series, self.labels, study.horizons, study.stride)
            for bar_series in self.load_bar_series(context, plan)
        )
        notes = LabelsNotes(last_end=int(to_epoch_microseconds(rows["ends_at"]).max(initial=0)))
        return BuildResult({self.table: rows}, counts=count_label_values(rows, self.labels), notes=notes.to_dict())

    def describe_columns(self) -> Iterator[ColumnMetadata]:
        for label in self.labels:
            active_settings = {
                name: value for name, value in label if name != "name" and value is not None and value is not False
            }
            settings = ", ".join(_format_setting(name, value) for name, value in active_settings.items())
            summary = (type(label).__doc__ or label.kind).splitlines()[0].removesuffix(".")
            yield ColumnMetadata(
                name=label.name,
                definition=f"{summary} ({settings})" if settings else summary,
                unit=label.unit,
                lookback=label.lookback,
                horizons=label.get_horizons(self.study.horizons),
                filter=label.filter,
                bars=detect_used_columns(
                    partial(compute_label_values, label, horizon=1), self.study.calendar, label.lookback, 1
                ),
            )

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        metadata: dict[str, JsonValue] = {label.name: label.get_metadata(self.study.horizons) for label in self.labels}
        return LabelsManifestNotes(label_metadata=metadata).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        return [
            make_contract_check(self.table, lambda rows: build_labels_contract(self.labels, self.study.horizons)),
            AssetCheck(
                "meaning",
                "Each target's values are consistent with its kind, unit and classes.",
                self._check_label_semantics,
            ),
            AssetCheck(
                "recount",
                "Sampled labels that have an independent implementation are recomputed from the bars by it.",
                self._check_recomputed_labels,
            ),
            AssetCheck(
                "look_ahead",
                "Sampled labels are unchanged when the bars after their `ends_at` are removed or randomised.",
                self._check_look_ahead,
            ),
        ]

    def _check_label_semantics(self, version: UnpublishedVersion) -> CheckResult:
        return LABEL_TOTALS_CONTRACT.check_rows(build_label_totals_table(self.labels, version.manifest.counts))

    def _check_recomputed_labels(self, version: UnpublishedVersion) -> CheckResult:
        for seed, block in enumerate(select_sample_blocks(version.unchecked_blocks)):
            rows = version.context.scan_table([block], self.table).collect()
            bars = self.read_inputs(version.context, block).bars
            for label in filter(has_reference_implementation, self.labels):
                label_rows = rows.filter(pl.col("target") == label.name)
                if error := find_first_label_mismatch(label, label_rows, bars, self.study.calendar, seed):
                    return CheckResult(passed=False, message=error)
        return CheckResult(passed=True, message="Every sampled label, null or not, matches its recomputed value.")

    def _check_look_ahead(self, version: UnpublishedVersion) -> CheckResult:
        for seed, block in enumerate(select_sample_blocks(version.unchecked_blocks)):
            rows = version.context.scan_table([block], self.table).collect()
            symbol = rows[int(np.random.default_rng(seed).integers(rows.height)), "symbol"]
            bar_series = next(
                series for series in self.load_bar_series(version.context, block) if series.symbol == symbol
            )
            for label in self.labels:
                label_rows = rows.filter(symbol=symbol, target=label.name)
                if error := find_label_look_ahead(label, label_rows, bar_series, seed):
                    return CheckResult(passed=False, message=error)
        return CheckResult(passed=True, message="No sampled label depends on a bar after its `ends_at`.")


def _format_setting(name: str, value: object) -> str:
    if value is True:
        return name
    return f"{name} {value:g}" if isinstance(value, int | float) else f"{name} {value}"
