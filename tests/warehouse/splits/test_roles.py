from datetime import timedelta

import numpy as np
import polars as pl
import purgedcv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from purgeline.warehouse.arrays import to_epoch_microseconds, to_time_column
from purgeline.warehouse.calendars.calendar import ContinuousCalendar
from purgeline.warehouse.splits.roles import build_split_table, compute_purge_ends
from purgeline.warehouse.splits.schemes import FoldBuilder
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.splits.split_plan import Fold, RolePeriod
from purgeline.warehouse.timestamps import MINUTE, to_datetime

MINUTE_CALENDAR = ContinuousCalendar(MINUTE)
FOLD_WITH_BOUNDARY_AT_MINUTE_60 = Fold(
    number=0,
    periods=(
        RolePeriod(role="fit", start=to_datetime(0), end=to_datetime(60 * MINUTE)),
        RolePeriod(role="stop", start=to_datetime(60 * MINUTE), end=to_datetime(600 * MINUTE)),
    ),
)


def make_origins(minutes):
    frames = (
        pl.DataFrame({"symbol": symbol, "origin": to_time_column(np.array(symbol_minutes) * MINUTE)})
        for symbol, symbol_minutes in minutes.items()
    )
    return pl.concat(frames)


def compute_roles(origins, folds, horizon, embargo=0, **options):
    return build_split_table(
        origins,
        folds,
        compute_purge_ends(to_epoch_microseconds(origins["origin"]), MINUTE_CALENDAR, horizon, embargo * MINUTE),
        **options,
    )


@pytest.mark.parametrize(
    ("horizon", "embargo", "expected"),
    [
        (30, 0, "fit fit purged purged"),
        (5, 0, "fit fit fit purged"),
        (4, 0, "fit fit fit fit"),
        (4, 55, "fit purged purged purged"),
    ],
)
def test_purge_is_based_on_time_not_row_count(horizon, embargo, expected):
    assert (
        " ".join(
            compute_roles(make_origins({"A": [0, 10, 50, 55]}), [FOLD_WITH_BOUNDARY_AT_MINUTE_60], horizon, embargo)[
                "role"
            ]
        )
        == expected
    )


def test_held_out_symbol_has_no_training_rows():
    assert compute_roles(
        make_origins({"A": [0, 70], "B": [0, 70]}), [FOLD_WITH_BOUNDARY_AT_MINUTE_60], 1, held_out=["B"]
    )["symbol"].to_list() == [
        "A",
        "A",
    ]


@st.composite
def draw_panel(draw):
    """Draw irregular origins with gaps and different listing dates, a split, its folds and a horizon."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    minutes = {
        symbol: rng.integers(1, 2000 * index + 2) + np.cumsum(rng.choice([1, 1, 7, 90], 400))
        for index, symbol in enumerate("ABC")
    }
    split = draw(
        st.sampled_from(
            [
                SplitSettings(),
                SplitSettings(scheme="per-symbol"),
                SplitSettings(scheme="walk-forward", folds=4),
                SplitSettings(scheme="walk-forward", folds=3, window=timedelta(days=2), holdout=0),
            ]
        )
    )
    bars = {
        symbol: ((symbol_minutes[0] - 1) * MINUTE, (symbol_minutes[-1] - 1) * MINUTE)
        for symbol, symbol_minutes in minutes.items()
    }
    layout = FoldBuilder(split, MINUTE_CALENDAR, bars).build_layout()
    return make_origins(minutes), split, [*layout.folds, *layout.refits], draw(st.integers(1, 120))


@given(draw_panel())
def test_no_label_overlaps_row_of_later_role(panel):
    origins, split, folds, horizon = panel
    rows = compute_roles(origins, folds, horizon).filter(pl.col("role") != "purged")
    group_columns = ["fold", "symbol"] if split.scheme == "per-symbol" else ["fold"]
    spans = rows.group_by(*group_columns, "role").agg(
        first=pl.col("origin").min(), ends=pl.col("origin").max() + timedelta(minutes=horizon)
    )
    order = pl.col("role").replace_strict({"fit": 0, "stop": 1, "validation": 2, "holdout": 3, "forward": 4})
    gaps = (
        spans.sort(order)
        .select((pl.col("first") - pl.col("ends").shift()).over(group_columns))
        .to_series()
        .drop_nulls()
    )
    assert len(gaps) >= 2
    assert gaps.min() > timedelta(0)


@given(draw_panel())
def test_purge_matches_purgedcv(panel):
    """Compare with purgedcv, adjusting for two differences.

    Its intervals are half-open and ours are closed. It purges against test rows, and we purge against the boundary.
    """
    origins, split, folds, horizon = panel
    origins = origins.filter(pl.col("symbol") == "A") if split.scheme == "per-symbol" else origins
    for fold in folds:
        rows = compute_roles(origins, [fold], horizon).filter(pl.col("period") == "fit").sort("origin")
        boundary = next(period.end for period in fold.periods if period.role == "fit")
        starts = pl.concat([rows["origin"], pl.Series([boundary])]).to_pandas()
        ends = starts + timedelta(minutes=horizon, microseconds=1)
        retained_indices = purgedcv.purge(np.arange(rows.height), np.array([rows.height]), starts, ends)
        assert retained_indices.tolist() == (rows["role"] == "fit").arg_true().to_list()
