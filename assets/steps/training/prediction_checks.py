"""The asset checks of predictions: the causality audit, and the overlap with other studies' holdouts."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from purgeline.assets.engine.step import (
    AssetCheck,
    Context,
    UnpublishedVersion,
)
from purgeline.assets.model_io.kinds.forecast_kind import (
    ForecastKind,
)
from purgeline.assets.steps.inputs.origins import select_sample_blocks
from purgeline.assets.steps.training.fits import FitStep
from purgeline.assets.steps.training.step_records import (
    ModelArguments,
    PredictionsManifestNotes,
)
from purgeline.warehouse.store.records import Block, CheckResult
from purgeline.warehouse.timestamps import format_timestamp

_CUTOFF_COUNT = 2
_ROWS_BEFORE_CUTOFF = 8
_TOLERANCE = 1e-4


def make_seal_check() -> AssetCheck:
    """Return a non-blocking check that fails if the validation rows overlap another study's holdout."""

    def check(version: UnpublishedVersion) -> CheckResult:
        if overlapping_studies := PredictionsManifestNotes.from_manifest(version.manifest).overlapping_studies:
            return CheckResult(
                passed=False,
                message=f"It validates on the holdout of {overlapping_studies}. The ledger counts that as a read.",
            )
        return CheckResult(passed=True, message="Its validation rows lie in no holdout.")

    return AssetCheck("seal", "The study's validation rows overlap no other study's holdout.", check, blocking=False)


def make_causality_check(
    fits: Mapping[str, FitStep], recompute_table: Callable[[Context, Block, str, pl.DataFrame], pl.DataFrame]
) -> AssetCheck:
    """Return a check that no forecast of `fits` changes when all later rows are removed.

    `recompute_table(context, block, table, origins)` forecasts only `origins`, from the inputs of `block`.
    """

    def check(version: UnpublishedVersion) -> CheckResult:
        context = version.context
        rng = np.random.default_rng(0)
        for name, fit in fits.items():
            kind = fit.forecast_kind
            blocks = [block for block in version.unchecked_blocks if ModelArguments.from_plan(block).model == name]
            for block in select_sample_blocks(blocks)[:1]:
                recompute = partial(recompute_table, context, block, kind.table)
                stored = context.scan_table([block], kind.table).collect()
                if location := _find_changed_forecast(stored, kind, recompute, rng):
                    return CheckResult(
                        passed=False,
                        message=f"{name} reads other rows: its forecasts for {location} change when they are removed. "
                        "Fit any scaler in `fit`, read no branch past its `end`, and ask for past outcomes with "
                        "`Needs.history`.",
                    )
        return CheckResult(passed=True, message="No forecast changed when the later rows were removed.")

    description = "Each model forecasts seeded origins again, without the later rows and outcomes, and must agree."
    return AssetCheck("causality", description, check)


def _find_changed_forecast(
    stored: pl.DataFrame,
    kind: ForecastKind,
    recompute: Callable[[pl.DataFrame], pl.DataFrame],
    rng: np.random.Generator,
) -> str | None:
    """Return the symbol and origin at which `recompute` disagrees with `stored`, or None if it never does.

    `stored` holds one model's rows of `kind.table`, and `rng` draws the cutoffs. The audit detects a scaler fitted on
    the rows being forecast, and any read of the next row, of an unmatured outcome, or past the end of a branch, since a
    branch holds nothing after the window of its last row.
    """
    index_column = kind.index_column
    keys = ["symbol", "origin", index_column]
    origins = stored.filter(pl.col(index_column) == stored[0, index_column])
    columns = stored.select(pl.col(pl.Float64)).columns
    magnitudes = np.nan_to_num(stored.select(pl.col(columns).abs().mean()).to_numpy()[0], posinf=0)
    tolerance_scale = kind.compute_tolerance_scale(magnitudes, columns)
    for cutoff in rng.integers(origins.height, size=_CUTOFF_COUNT):
        last_row = origins[int(cutoff)]
        earlier_origins = origins.filter(pl.col("symbol") == last_row["symbol"], pl.col("origin") <= last_row["origin"])
        recomputed = recompute(earlier_origins.tail(_ROWS_BEFORE_CUTOFF))
        original = recomputed.select(keys).join(stored, on=keys, maintain_order="left")
        pair = recomputed.select(columns).to_numpy(), original.select(columns).to_numpy()
        if not np.isclose(*pair, _TOLERANCE, _TOLERANCE * tolerance_scale).all():
            return f"{last_row[0, 'symbol']} up to origin {format_timestamp(last_row[0, 'origin'])}"
    return None
