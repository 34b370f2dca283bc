"""Records, when a split is pinned, what the ledger needs to count the earlier reads of its rows."""

import logging
from pathlib import Path

import polars as pl

from purgeline.warehouse.ledger.entries import LedgerScope, TrialEntry, get_role_scope
from purgeline.warehouse.ledger.ledger import edit_ledger
from purgeline.warehouse.ledger.symbol_aliases import find_aliases
from purgeline.warehouse.lock import edit_study_pins, read_lock
from purgeline.warehouse.role import Role
from purgeline.warehouse.serving_records.archive import ServingArchive
from purgeline.warehouse.splits.split_plan import SplitPlan
from purgeline.warehouse.store.replicas import list_served_studies

_logger = logging.getLogger("purgeline")


def pin_symbol_aliases(root: Path, study_name: str, daily_closes: pl.DataFrame) -> None:
    """Pin the other names under which any study has used the bars that have these `daily_closes`."""
    if not (aliases := find_aliases(root, daily_closes)):
        return
    with edit_study_pins(root, study_name) as pins:
        for symbol, alias in sorted(aliases - set(pins.aliases or ())):
            pins.aliases = [*(pins.aliases or ()), (symbol, alias)]
            _logger.warning(
                "%s: %s has the same bars as %s, so they share their holdouts and their ledger entries.",
                study_name,
                symbol,
                alias,
            )


def record_issued_forecasts(root: Path, split_plan: SplitPlan) -> None:
    """Record as a read the forecasts that any study has issued for the holdout of `split_plan`.

    A forecast whose longest horizon ends after the holdout does not count, since it is scored on later bars.
    """
    if not (holdout := get_role_scope(split_plan, Role.HOLDOUT)):
        return
    symbols = [symbol.upper() for symbol in read_lock(root).add_aliases(holdout.symbols)]
    for study in list_served_studies(root):
        if (forecasts := ServingArchive(root, study).scan_forecasts()) is None:
            continue
        rows = (
            forecasts.filter(pl.col("symbol").str.to_uppercase().is_in(symbols), pl.col("ends_at") >= holdout.start)
            .group_by("symbol", "origin")
            .agg(pl.max("ends_at"))
            .filter(pl.col("ends_at") < holdout.end)
            .collect()
        )
        if rows.height:
            start, end = rows.select(pl.min("origin"), pl.max("ends_at") + pl.duration(microseconds=1)).row(0)
            scope = LedgerScope(symbols=tuple(rows["symbol"].unique().sort()), start=start, end=end)
            with edit_ledger(root) as ledger:
                ledger.record_trial(TrialEntry(study=study, scope=scope, role=Role.FORWARD, models={}))
