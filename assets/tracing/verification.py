"""Recomputation of a row from the source rows in its trace, using the stored fit and the current code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import polars as pl

from purgeline.assets.engine.lifecycle import sort_topologically
from purgeline.assets.engine.preview_context import PreviewContext
from purgeline.assets.engine.step import Context
from purgeline.assets.model_io.replay import (
    PinnedDataLoader,
    ReplayInputs,
    build_blocks_at_slot,
    build_narrow_block,
    open_replay_context,
)
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.predictions import PredictionsStep, predict_tables
from purgeline.assets.tracing.source_reload import ExtractReloader, SourceFileCache
from purgeline.assets.tracing.study_reader import build_origin_predicate
from purgeline.assets.tracing.trace_builder import build_input_extract, build_outcome_extract
from purgeline.assets.tracing.trace_results import TraceVerification, ValueComparison
from purgeline.assets.tracing.traced_row import TracedRow
from purgeline.assets.tracing.value_comparison import compare_float_columns
from purgeline.ml.models.contract import Model
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lineage.fit_metadata import StoredFit
from purgeline.warehouse.timestamps import NEVER


class TraceVerifier:
    """Verifies the rows of one study, caching parsed files and loaded fits. It writes nothing to the workspace."""

    def __init__(self, context: Context, predictions: PredictionsStep) -> None:
        self.context = context
        self.predictions = predictions
        self.tables = predictions.tables
        self._file_cache = SourceFileCache(context.root)
        self._models = dict[str, Model]()

    def verify_row(self, traced_row: TracedRow) -> TraceVerification:
        """Recompute `traced_row` and its labels, and compare them with the stored values."""
        reloaders = list[ExtractReloader]()
        checks = list[ValueComparison]()
        self._require_same_grid(traced_row)
        if traced_row.table not in ("labels", "splits"):
            reloaders.append(ExtractReloader(self._file_cache, build_input_extract(traced_row)))
            with self._open_scratch_context(reloaders[-1]) as preview:
                checks += self._verify_row_values(preview, traced_row)
        if outcome := build_outcome_extract(traced_row):
            reloaders.append(ExtractReloader(self._file_cache, outcome))
            with self._open_scratch_context(reloaders[-1]) as preview:
                checks += self._verify_outcome(preview, traced_row)
        agrees = all(check.agrees for check in checks)
        return TraceVerification(
            agrees=agrees,
            checks=tuple(checks),
            files=tuple(sorted({file for reloader in reloaders for file in reloader.parsed_files})),
            retained=tuple(sorted({file for reloader in reloaders for file in reloader.fallback_files})),
            notes=() if agrees else (self._explain_mismatch(traced_row),),
        )

    def _open_scratch_context(self, reloader: ExtractReloader) -> AbstractContextManager[PreviewContext]:
        bars = reloader.reload_bars()
        extract = reloader.extract
        factors = [(extract.symbol, -NEVER, *reloader.compute_cumulative_factors(bars))]
        as_of_tables = {
            step.table: reloader.reload_as_of_table(step.as_of_table) for step in self.tables.features.as_of_tables
        }
        replay_inputs = ReplayInputs(
            bars, as_of_tables, factors, extract.market_symbols if extract.lookback.market else ()
        )
        return open_replay_context(self.context, self.tables, replay_inputs)

    def _verify_row_values(self, preview: PreviewContext, traced_row: TracedRow) -> Iterator[ValueComparison]:
        step = self.tables.features
        symbols = [traced_row.symbol]
        predicate = build_origin_predicate(traced_row.symbol, traced_row.origin)
        if traced_row.stored_fit and traced_row.fold and traced_row.is_forecast:
            fit_step = self._get_compatible_fit_step(traced_row.stored_fit)
            blocks = build_blocks_at_slot(
                preview,
                self.tables,
                fit_step.model,
                symbols,
                traced_row.slot,
                traced_row.input_lineage.pinned_arguments,
            )
            loader = PinnedDataLoader(self.tables, preview, blocks, traced_row.stored_fit.metadata.universe)
            origins = traced_row.predictions.select("role", "symbol", "origin").head(1)
            recomputed = predict_tables(
                loader,
                fit_step.model,
                self._load_model(fit_step, traced_row.stored_fit),
                origins,
                traced_row.fold.number,
            )[0]
            yield from compare_float_columns(traced_row.predictions, recomputed["predictions"], "target", "horizon")
            yield from compare_float_columns(traced_row.steps, recomputed.get("steps", pl.DataFrame()), "step")
            features = blocks[step][-1]
        else:
            features = build_narrow_block(preview, step, symbols, range(traced_row.slot, traced_row.slot + 1), {})
        stored = pl.DataFrame([dict(traced_row.features)], dict.fromkeys(traced_row.features, pl.Float32))
        yield from compare_float_columns(stored, preview.scan_table([features], step.table).filter(predicate).collect())

    def _verify_outcome(self, preview: PreviewContext, traced_row: TracedRow) -> Iterator[ValueComparison]:
        assert traced_row.origin_labels
        step = self.tables.labels
        block = build_narrow_block(preview, step, [traced_row.symbol], range(traced_row.slot, traced_row.slot + 1), {})
        rows = preview.scan_table([block], step.table)
        yield from compare_float_columns(traced_row.origin_labels.rows, rows.collect(), "target", "horizon")
        if traced_row.table == "splits":
            recomputed = self.tables.splits.assign_roles(rows, [traced_row.symbol], traced_row.folds)
            roles = dict(recomputed.select("fold", "role").rows())
            for assignment in traced_row.roles:
                agrees = roles.get(assignment.fold, "none") == assignment.role
                yield ValueComparison(
                    name=f"fold {assignment.fold} is {assignment.role}", stored=1, recomputed=agrees, agrees=agrees
                )

    def _get_compatible_fit_step(self, stored_fit: StoredFit) -> FitStep:
        """Return the current step for `stored_fit`. Raise `DataError` if its settings cannot load that fit."""
        name = stored_fit.metadata.name
        if not (fit_step := self.predictions.fits.get(name)):
            raise DataError(f"{name} is no longer among the study's models, so it cannot be loaded. Restore it.")
        current_models = {model.name: model for model in fit_step.model.family}
        for model_name, stored in stored_fit.metadata.family.items():
            model = current_models.get(model_name)
            current = model and (
                model.type_name,
                model.feature_names,
                model.task.horizons,
                model.params.model_dump(mode="json"),
            )
            if current != (stored.type, stored.features, stored.task.horizons, stored.params):
                raise DataError(
                    f"The type, features, horizons or params of {model_name} have changed since this row was "
                    "computed, so its fit cannot be loaded. Restore them in purgeline.yaml to verify the row."
                )
        return fit_step

    def _load_model(self, fit_step: FitStep, stored_fit: StoredFit) -> Model:
        if stored_fit.version not in self._models:
            self._models[stored_fit.version] = fit_step.load_model_from(self.context, stored_fit.directory)
        return self._models[stored_fit.version]

    def _require_same_grid(self, traced_row: TracedRow) -> None:
        stored = traced_row.input_lineage.snapshot.dataset
        current = self.tables.study.dataset
        if (stored.interval, stored.calendar) != (current.interval, current.calendar):
            raise DataError(
                "The dataset's `interval` or `calendar` has changed since this row was computed, from "
                f"({stored.interval}, {stored.calendar}) to ({current.interval}, {current.calendar}). "
                "Restore the earlier values."
            )

    def _explain_mismatch(self, traced_row: TracedRow) -> str:
        """Return the likely cause of a mismatch in `traced_row`."""
        store = self.context.store
        traced_assets = {run.asset for run in traced_row.runs}
        row_manifest = store.read_manifest(traced_row.runs[0].asset)
        changed = [
            step.key
            for step in sort_topologically([self.predictions])
            if step.key in traced_assets and (manifest := store.read_manifest(step.key))
            if manifest.definition != step.definition
            or (row_manifest and row_manifest.upstream.get(step.key, manifest.version) != manifest.version)
        ]
        if changed:
            return f"Changed since this row was computed: {', '.join(changed)}. `purgeline run` rebuilds it."
        if traced_row.issued_at:
            return "The settings or code may have changed since it was issued."
        return "No setting or code has changed. `purgeline verify` checks the stored files for corruption."
