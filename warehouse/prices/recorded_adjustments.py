"""Adjusting a window of reloaded bars with the decisions that the stored bars record."""

from collections.abc import Sequence

import polars as pl

from purgeline.warehouse.calendars.calendar import Calendar
from purgeline.warehouse.prices.actions import BarAdjuster, CorporateAction
from purgeline.warehouse.prices.row_factors import ROW_FACTOR_COLUMNS


def replay_adjustments(
    bars: pl.DataFrame,
    stored_bars: pl.DataFrame,
    calendar: Calendar,
    actions: Sequence[CorporateAction],
    *,
    has_row_factors: bool,
) -> pl.DataFrame:
    """Return `bars` with the adjustment columns, if `stored_bars` has them.

    Which jumps are suspect and which of `actions` apply depends on rows outside the window, so `stored_bars` decides
    both. The factors are recomputed, unless `has_row_factors`: then other files' rows took part, and they are copied.
    """
    if "suspect" not in stored_bars.columns:
        return bars
    keys = ["symbol", "ts"]
    recorded = bars.select(keys).join(stored_bars, keys, "left", maintain_order="left")
    # The caller folds the factors of a symbol's first bar into those before the window.
    factors = recorded.select(
        pl.when(~pl.col("symbol").is_first_distinct()).then(name).fill_null(1.0) for name in ROW_FACTOR_COLUMNS
    )
    if not has_row_factors:
        adjuster = BarAdjuster(bars, calendar, {})
        applied_actions = []
        for action in actions:
            if (index := adjuster.find_first_affected_index(action)) is not None:
                price_factor, volume_factor = factors.row(index)
                split = action.split if volume_factor != 1 else None
                dividend = action.dividend if abs(price_factor * volume_factor - 1) > 1e-12 else None
                applied_actions.append(action.model_copy(update={"split": split, "dividend": dividend}))
        factors = adjuster.apply_actions(applied_actions)[0].select(ROW_FACTOR_COLUMNS)
    return bars.with_columns(*factors, suspect=recorded["suspect"].fill_null(0.0))
