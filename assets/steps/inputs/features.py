"""The features step: one column for each feature that the study's models read."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import polars as pl
from pydantic import JsonValue

from purgeline.assets.engine.step import AssetCheck, BuildResult, Context, make_contract_check
from purgeline.assets.steps.dataset.as_of_tables import AsOfTableStep
from purgeline.assets.steps.dataset.bars import BarsStep
from purgeline.assets.steps.inputs.market import MarketStep
from purgeline.assets.steps.inputs.origins import OriginStep
from purgeline.assets.steps.inputs.step_records import ColumnsManifestNotes
from purgeline.assets.study.resolved_study import Study
from purgeline.warehouse.arrays import Floats, Ints
from purgeline.warehouse.audit.causality import AuditedColumns
from purgeline.warehouse.bar_series import BarSeries
from purgeline.warehouse.contracts.study import build_inputs_contract
from purgeline.warehouse.features.feature import build_feature_table, compute_feature_values
from purgeline.warehouse.features.frames import evaluate_frame_feature
from purgeline.warehouse.features.rolling_windows import RollingWindows
from purgeline.warehouse.lineage.column_usage import detect_used_columns
from purgeline.warehouse.lineage.table_metadata import TABLE_METADATA_FILE, ColumnMetadata
from purgeline.warehouse.store.code_version import is_built_in
from purgeline.warehouse.store.records import Block, BlockPlan


class FeaturesStep(OriginStep):
    table = "features"
    writes_table_metadata = True

    def __init__(self, study: Study, bars: BarsStep, as_of_tables: Mapping[str, AsOfTableStep]) -> None:
        self.features = {feature.name: feature for feature in study.features}
        self.plugin_feature_names = [feature.name for feature in study.features if not is_built_in(feature.compute)]
        reads = {name for feature in study.features for name in feature.reads}
        self.reads_levels = bool((self.plugin_feature_names or "levels" in reads) and bars.actions)
        super().__init__(
            study,
            f"{len(self.features)} causal features, each a function of what was known at its origin.",
            bars,
            {"features": [[feature.name, feature.lookback] for feature in study.features]},
            slots_before=max((feature.lookback for feature in study.features), default=0),
            as_of_tables=[step for name, step in as_of_tables.items() if name in reads],
            market=MarketStep(study, bars) if "market" in reads else None,
            code=[evaluate_frame_feature, *(feature.compute for feature in study.features)],
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        rows = pl.concat(
            build_feature_table(bar_series, self.study.features, self.study.stride)
            for bar_series in self.load_bar_series(context, plan)
        )
        null_counts = {f"null {column.name}": column.null_count() for column in rows if column.null_count()}
        (block_directory / TABLE_METADATA_FILE).write_text(
            self.table_metadata.model_dump_json(exclude_defaults=True), encoding="utf-8"
        )
        return BuildResult({self.table: rows}, counts=null_counts)

    def describe_columns(self) -> Iterator[ColumnMetadata]:
        """Yield each feature's definition.

        A plugin receives whole bars, so it may read any column, and price levels.
        """
        for feature in self.study.features:
            column = ColumnMetadata(
                name=feature.name, definition=feature.definition, unit=feature.unit, lookback=feature.lookback
            )
            if feature.name in self.plugin_feature_names:
                yield column.model_copy(update={"reads": (*feature.reads, "levels", "kept")})
            else:
                used_columns = detect_used_columns(
                    partial(self._compute_values, names=[feature.name]), self.study.calendar, feature.lookback
                )
                yield column.model_copy(update={"reads": feature.reads, "bars": used_columns})

    def get_notes(self, context: Context, blocks: Sequence[Block]) -> dict[str, JsonValue]:
        columns = {
            feature.name: f"{feature.definition} ({feature.unit}; lookback {feature.lookback})"
            for feature in self.study.features
        }
        return ColumnsManifestNotes(columns=columns).to_dict()

    def get_checks(self) -> list[AssetCheck]:
        lookbacks = {name: feature.lookback for name, feature in self.features.items()}
        return [
            make_contract_check(self.table, lambda rows: build_inputs_contract(list(self.features))),
            self.make_causality_check(AuditedColumns(self._compute_values, lookbacks, self.plugin_feature_names)),
        ]

    def _compute_values(self, bar_series: BarSeries, indices: Ints, names: Sequence[str]) -> dict[str, Floats]:
        return compute_feature_values(RollingWindows(bar_series, indices), [self.features[name] for name in names])
