"""Selects the forward rows that may be forecast."""

import polars as pl

from purgeline.assets.engine.step import Context
from purgeline.assets.steps.serving.serving_model import ServingModel
from purgeline.warehouse.arrays import is_in_time_range
from purgeline.warehouse.ledger.entries import LedgerScope
from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, compute_outcome_ends, read_forward_seals
from purgeline.warehouse.role import Role
from purgeline.warehouse.store.hashing import compute_digest
from purgeline.warehouse.store.records import Block


def get_forward_seals(context: Context, served: ServingModel) -> list[LedgerScope]:
    """Return the holdouts of other studies that extend into the forward period of `served`."""
    return read_forward_seals(context.root, served.get_split_plan(context).refit_anchor)


def compute_seal_digest(context: Context, served: ServingModel) -> str:
    """Return a digest of the split plan and seals, which determine the forward rows that may be shown."""
    return compute_digest(served.get_split_plan(context), get_forward_seals(context, served))


def exclude_sealed_origins(served: ServingModel, origins: pl.DataFrame, sealed: list[LedgerScope]) -> pl.DataFrame:
    """Return `origins` as sorted forward rows of `symbol`, `origin` and `role`, except those in `sealed`."""
    rows = origins.select("symbol", "origin", role=pl.lit(Role.FORWARD)).sort("symbol", "origin")
    outcome_ends = compute_outcome_ends(rows["origin"], served.study.calendar, served.study.horizons[-1])
    return rows.filter(~build_sealed_mask(outcome_ends, sealed))


def load_origins_between(
    context: Context, served: ServingModel, features: list[Block], span: tuple[int, int]
) -> pl.DataFrame:
    """Return `symbol` and `origin` of the rows of the blocks `features` that are in the universe and within `span`."""
    rows = context.scan_table(features, served.tables.features.table)
    predicates = pl.col("symbol").is_in(served.get_split_plan(context).universe), is_in_time_range("origin", *span)
    return rows.filter(predicates).select("symbol", "origin").collect()
