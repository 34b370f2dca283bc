import pytest

from helpers.builders import CALENDAR_15M, parse_utc
from purgeline.warehouse.errors import DataError, InsufficientHistoryError
from purgeline.warehouse.settings import validate_settings
from purgeline.warehouse.splits.schemes import FoldBuilder
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.timestamps import to_microseconds

# Origins from 2024-01-01 00:00 for 100 days.
BAR_EXTENT = to_microseconds(parse_utc("2023-12-31 23:45")), to_microseconds(parse_utc("2024-04-09 23:30"))


def build_fold_layout(bars=None, **split):
    return FoldBuilder(SplitSettings(**split), CALENDAR_15M, bars or {"A": BAR_EXTENT}).build_layout()


def format_period_starts(fold):
    return " ".join(f"{period.role} {period.start:%m-%d}" for period in fold.periods)


def test_fractions_resolve_to_dates():
    (fold,) = build_fold_layout().folds
    assert format_period_starts(fold) == "fit 01-01 stop 03-13 validation 03-21 holdout 03-31 forward 04-10"
    assert {period.start.hour + period.start.minute for period in fold.periods} == {0}


def test_explicit_dates_are_retained_and_combine_with_fractions():
    (fold,) = build_fold_layout(validation="2024-03-01", holdout=0.2, stop="2024-02-20").folds
    assert format_period_starts(fold) == "fit 01-01 stop 02-20 validation 03-01 holdout 03-21 forward 04-10"


def test_walk_forward_expands_window_and_refits_holdout_at_same_frequency():
    layout = build_fold_layout(scheme="walk-forward", folds=3, validation=0.3, holdout=0.2)
    assert [format_period_starts(fold) for fold in layout.folds] == [
        "fit 01-01 stop 02-15 validation 02-20",
        "fit 01-01 stop 02-24 validation 03-01",
        "fit 01-01 stop 03-04 validation 03-11 holdout 03-21 forward 04-10",
    ]
    assert [(fold.number, format_period_starts(fold)) for fold in layout.refits] == [
        (3, "fit 01-01 stop 03-13 holdout 03-21"),
        (4, "fit 01-01 stop 03-22 holdout 03-31"),
    ]


def test_monthly_folds_train_on_rolling_window():
    layout = build_fold_layout(scheme="walk-forward", period="month", window="20d", validation="2024-01-31", holdout=0)
    assert [format_period_starts(fold) for fold in layout.folds] == [
        "fit 01-11 stop 01-29 validation 01-31",
        "fit 02-10 stop 02-28 validation 03-01 forward 04-10",
    ]


def test_weekly_folds_start_on_mondays():
    layout = build_fold_layout(scheme="walk-forward", period="week", validation="2024-03-14", holdout=0)
    assert [fold.periods[2].start.strftime("%a %d") for fold in layout.folds] == [
        "Thu 14",
        "Mon 18",
        "Mon 25",
        "Mon 01",
    ]


def test_per_symbol_boundaries_follow_listing_dates_and_omit_forward_period():
    late_listing_extent = to_microseconds(parse_utc("2024-02-19 23:45")), BAR_EXTENT[1]
    (fold,) = build_fold_layout(
        {"A": BAR_EXTENT, "B": late_listing_extent}, scheme="per-symbol", validation=0.2, holdout=0
    ).folds
    assert format_period_starts(fold) == "fit 01-01 stop 03-13 validation 03-21 fit 02-20 stop 03-27 validation 03-31"


@pytest.mark.parametrize(
    "split", [{"validation": "2023-01-01"}, {"holdout": "2025-01-01"}, {"validation": "2024-04-05"}]
)
def test_dates_that_leave_role_empty_raise_error(split):
    with pytest.raises(InsufficientHistoryError, match="leaves no time for"):
        build_fold_layout(**split)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"validation": 0.6, "holdout": 0.4}, "nothing to train on"),
        ({"validation": 10}, "must be a fraction"),
        ({"folds": 5}, "requires `scheme: walk-forward`"),
        ({"scheme": "walk-forward", "folds": 5, "period": "month"}, "not both"),
        ({"embargo": 16}, "Write it like 15m"),
        ({"embargoe": "4h"}, "Did you mean 'embargo'"),
    ],
)
def test_invalid_split_settings_raise_data_error(split, message):
    with pytest.raises(DataError, match=message):
        validate_settings(SplitSettings, split)
