"""The forecasts asset, which issues a forecast for every forward origin that has none."""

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
)
from purgeline.assets.model_io.data_loader import ModelDataLoader
from purgeline.assets.steps.dataset.price_jumps import (
    describe_withheld_forecasts,
    exclude_origins_after_jumps,
    list_unexplained_jumps,
)
from purgeline.assets.steps.serving.forecast_issuance import group_origins_by_version, issue_forecasts
from purgeline.assets.steps.serving.forward_origins import (
    compute_seal_digest,
    exclude_sealed_origins,
    get_forward_seals,
    load_origins_between,
)
from purgeline.assets.steps.serving.serving_model import ServingModel
from purgeline.assets.steps.serving.step_records import ForecastsNotes, PromotionsManifestNotes
from purgeline.warehouse.arrays import to_epoch_microseconds
from purgeline.warehouse.prices.jumps import UnexplainedJump
from purgeline.warehouse.store.file_names import FORECASTS_TABLE
from purgeline.warehouse.store.records import BlockPlan, CheckResult, Manifest
from purgeline.warehouse.timestamps import NEVER, to_microseconds


class ForecastsStep(Step):
    """Appends forecasts to `records/`. Its single block only records which inputs have been processed."""

    table = FORECASTS_TABLE
    time_column_name = None
    kinds = ("python",)
    uses_all_cores = True
    # In a run that also refits, the champion must be chosen before forecasts are issued.
    priority = -4

    def __init__(self, served: ServingModel) -> None:
        self.served = served
        self.tables = served.tables
        super().__init__(
            f"{served.study.name}/forecasts",
            "Issues a forecast for each new origin, from the fit that serves. No rebuild rewrites one.",
            served.parents,
            {"serve": served.study.settings.serve},
        )

    @property
    def uses_device(self) -> bool:
        return self.served.uses_device

    def plan(self, context: Context) -> Iterator[BlockPlan]:
        served = self.served
        fit = self.served.get_fit_step(context)
        span = served.study.calendar.get_origin_bar_span(
            to_microseconds(served.get_split_plan(context).refit_anchor), NEVER
        )
        blocks = context.get_current_manifest(self.tables.features).find_overlapping_blocks(
            served.get_split_plan(context).universe, *span
        )
        input_digests = [
            get_content_digests(blocks, context.get_current_manifest(fit).blocks),
            served.compute_signature(context, fit),
            *self._list_jumps(context),
        ]
        yield self.make_plan(
            FORECASTS_TABLE, [input_digests, get_forward_seals(context, served)], {self.tables.features: blocks}
        )

    def build(self, context: Context, plan: BlockPlan, block_directory: Path) -> BuildResult:
        served = self.served
        archive = self.served.get_archive(context.root)
        calendar = self.served.study.calendar
        split_plan = served.get_split_plan(context)
        features = context.get_input_blocks(plan, self.tables.features)
        with archive.open_for_writing() as promotions:
            model = served.study.models[served.resolve_champion(context, promotions).model]
        if not features:
            return BuildResult()
        origins = load_origins_between(context, served, features, (to_microseconds(split_plan.refit_anchor), NEVER))
        origins = exclude_sealed_origins(served, origins, get_forward_seals(context, served))
        origins = exclude_origins_after_jumps(origins, self._list_jumps(context))
        manifests = {parent: context.get_current_manifest(parent) for parent in self.parents if parent.time_column_name}
        with archive.open_for_writing():
            if (issued := archive.scan_forecasts()) is not None:
                keys = issued.select("symbol", "origin").unique().collect()
                origins = origins.join(keys, on=["symbol", "origin"], how="anti", maintain_order="left")
            for version, version_origins in group_origins_by_version(served, promotions, origins):
                origin_times = to_epoch_microseconds(version_origins["origin"])
                span = calendar.get_origin_bar_span(int(origin_times.min()), int(origin_times.max()) + 1)
                blocks = self.tables.select_prediction_blocks(manifests, model, split_plan.universe, *span)
                issue_forecasts(served, version, ModelDataLoader(self.tables, context, blocks), version_origins)
        notes = ForecastsNotes(fingerprint=plan.fingerprint)
        return BuildResult(counts={"origins issued": origins.height}, notes=notes.to_dict())

    def get_checks(self) -> list[AssetCheck]:
        description = "No symbol's forecasts are withheld because of an unexplained jump."
        return [AssetCheck("withheld", description, self._check_withheld_symbols, blocking=False)]

    def _check_withheld_symbols(self, version: UnpublishedVersion) -> CheckResult:
        if jumps := self._list_jumps(version.context):
            bars = version.context.get_current_manifest(self.tables.labels.bars)
            return CheckResult(passed=False, message=describe_withheld_forecasts(bars, jumps))
        return CheckResult(passed=True, message="No forecast is withheld.")

    def _list_jumps(self, context: Context) -> list[UnexplainedJump]:
        bars = context.get_current_manifest(self.tables.labels.bars)
        return list_unexplained_jumps(bars, self.served.get_split_plan(context).universe)

    def on_published(self, context: Context, manifest: Manifest) -> None:
        """Retire the refits' predictions if the seals have changed, since a nightly run does not rebuild them."""
        store = context.store
        name = self.served.study.name
        promotions_manifest = store.read_manifest(f"{name}/promotions")
        if not promotions_manifest:
            return
        notes = PromotionsManifestNotes.from_manifest(promotions_manifest)
        if notes.seal_digest != compute_seal_digest(context, self.served):
            store.retire_assets(name, [key for key in store.list_published_keys() if key != promotions_manifest.key])

    def build_summary(self, context: Context, manifest: Manifest) -> StepSummary:
        archive = self.served.get_archive(context.root)
        tables = {"folds": archive.read_promotions().to_table().tail(20)}
        if directories := archive.list_batch_directories():
            rows = pl.read_parquet(archive.get_forecasts_path(directories[-1]), glob=False)
            newest = rows.filter(pl.col("origin") == pl.col("origin").max())
            tables["latest"] = newest.drop("model", "fold", "role", "issued_at", "outcome_known").head(20)
        return StepSummary(tables=tables)
