"""The rule that hides forward rows inside a study's holdout, shared by the pipeline, the explorer and tracing.

Opening a holdout does not lift the rule: an opened holdout is scored only under the role `holdout`.
"""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import polars as pl

from purgeline.warehouse.arrays import to_epoch_microseconds, to_time_column
from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.ledger.entries import LedgerScope, get_role_scope
from purgeline.warehouse.lock import read_lock
from purgeline.warehouse.role import Role
from purgeline.warehouse.splits.roles import compute_purge_ends


def build_sealed_mask(
    outcome_ends: pl.Series, sealed: Iterable[LedgerScope], elapsed: Iterable[LedgerScope] = ()
) -> pl.Expr:
    """Return a mask of the rows of `role, symbol, origin` to hide, given when each row's outcome ends.

    A forward row is hidden if [origin, outcome end] intersects a scope in `sealed` that has its symbol, in any case.
    A scope in `elapsed` hides the same rows, except those whose outcome ends at or after the scope's end: a study's
    first forecasts have their origins in its holdout, but are scored on later bars.
    """

    def match_from_start(scope: LedgerScope) -> pl.Expr:
        symbols = [symbol.upper() for symbol in scope.symbols]
        return pl.col("symbol").str.to_uppercase().is_in(symbols) & (outcome_ends >= scope.start)

    return (pl.col("role") == Role.FORWARD) & pl.any_horizontal(
        False,
        *(match_from_start(scope) & (pl.col("origin") < scope.end) for scope in sealed),
        *(match_from_start(scope) & (outcome_ends < scope.end) for scope in elapsed),
    )


def compute_outcome_ends(origins: pl.Series, calendar: Calendar, horizon: int) -> pl.Series:
    """Return for each of `origins` the scheduled end of a label of `horizon` bars."""
    return to_time_column(compute_purge_ends(to_epoch_microseconds(origins), calendar, horizon, 0))


def read_sealed_scopes(workspace_root: Path) -> dict[str, LedgerScope]:
    """Return the holdout scope of every study in the lock file, so a renamed or removed study stays sealed.

    Each scope includes the aliases of its symbols.
    """
    lock = read_lock(workspace_root)
    return {
        name: scope.model_copy(update={"symbols": lock.add_aliases(scope.symbols)})
        for name, pins in lock.studies.items()
        if pins.geometry and (scope := get_role_scope(pins.geometry, Role.HOLDOUT))
    }


def read_forward_seals(workspace_root: Path, refit_anchor: datetime) -> list[LedgerScope]:
    """Return the holdout scopes that extend into a forward period that starts at `refit_anchor`."""
    return [scope for scope in read_sealed_scopes(workspace_root).values() if scope.end > refit_anchor]
