"""Hides forward forecasts that fall inside a holdout pinned after they were issued."""

from pathlib import Path

import polars as pl

from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, read_forward_seals, read_sealed_scopes
from purgeline.warehouse.lock import read_lock


class HoldoutFilter:
    """The holdouts that apply to `study`. Those that end before its forward period count as elapsed."""

    def __init__(self, root: Path, study: str) -> None:
        pins = read_lock(root).studies.get(study)
        scopes = list(read_sealed_scopes(root).values())
        self._sealed = read_forward_seals(root, pins.geometry.refit_anchor) if pins and pins.geometry else scopes
        self._elapsed = [scope for scope in scopes if scope not in self._sealed]

    def build_mask(self, outcome_ends: pl.Series) -> pl.Expr:
        """Return a mask of the hidden rows of `role, symbol, origin`, whose outcomes end at `outcome_ends`."""
        return build_sealed_mask(outcome_ends, self._sealed, self._elapsed)
