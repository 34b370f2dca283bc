"""The boundaries at which the pipeline, the explorer and tracing hide forward rows. Times are hours from `START`."""

from datetime import timedelta

import polars as pl
import pytest

from helpers.builders import START
from purgeline.assets.tracing.study_reader import RunLinker, StudyReader
from purgeline.explorer.holdout_filter import HoldoutFilter
from purgeline.warehouse.ledger.entries import HoldoutAccess
from purgeline.warehouse.ledger.holdout_access import build_sealed_mask, read_sealed_scopes
from purgeline.warehouse.ledger.ledger import edit_ledger
from purgeline.warehouse.lineage.store_reader import StoreReader
from purgeline.warehouse.lock import edit_study_pins
from purgeline.warehouse.splits.settings import SplitSettings
from purgeline.warehouse.splits.split_plan import Fold, RolePeriod, SplitPlan
from purgeline.warehouse.store.store import BlockStore

ALL_READERS = {"pipeline", "explorer", "tracing"}


def to_timestamp(hour):
    return START + timedelta(hours=hour)


def pin_holdout(root, study, start_hour, end_hour):
    period = RolePeriod(role="holdout", start=to_timestamp(start_hour), end=to_timestamp(end_hour))
    with edit_study_pins(root, study) as pins:
        pins.geometry = SplitPlan(
            dataset="sim",
            split=SplitSettings(),
            universe=("Btc",),
            refit_anchor=period.end,
            folds=(Fold(number=0, periods=(period,)),),
        )


def find_hiding_readers(root, origin_hour, outcome_end_hour, symbol="Btc", role="forward"):
    """Return the readers that hide this row of the study `lab`. The pipeline is given every scope."""
    row = pl.DataFrame({"role": role, "symbol": symbol, "origin": [to_timestamp(origin_hour)]})
    outcome_ends = pl.Series([to_timestamp(outcome_end_hour)])
    study_reader = StudyReader(StoreReader(BlockStore(root)), "lab", RunLinker())
    masks = {
        "pipeline": build_sealed_mask(outcome_ends, read_sealed_scopes(root).values()),
        "explorer": HoldoutFilter(root, "lab").build_mask(outcome_ends),
        "tracing": study_reader.build_sealed_mask(outcome_ends),
    }
    return {reader for reader, mask in masks.items() if row.select(mask).item()}


@pytest.fixture
def root(tmp_path):
    pin_holdout(tmp_path, "lab", 10, 20)
    pin_holdout(tmp_path, "later", 30, 40)
    return tmp_path


@pytest.mark.parametrize(
    ("origin_hour", "outcome_end_hour", "expected"),
    [
        pytest.param(27, 29, set(), id="label ends before the holdout"),
        pytest.param(28, 30, ALL_READERS, id="label ends at the first sealed origin"),
        pytest.param(30, 32, ALL_READERS, id="first sealed origin"),
        pytest.param(39, 41, ALL_READERS, id="last sealed origin"),
        pytest.param(29, 41, ALL_READERS, id="label spans the holdout"),
        pytest.param(40, 42, set(), id="first origin after the holdout"),
    ],
)
def test_later_holdout_hides_rows_that_overlap_it(root, origin_hour, outcome_end_hour, expected):
    assert find_hiding_readers(root, origin_hour, outcome_end_hour) == expected


@pytest.mark.parametrize(
    ("origin_hour", "outcome_end_hour", "expected"),
    [
        (7, 9, set()),
        (8, 10, ALL_READERS),
        (17, 19, ALL_READERS),
        (18, 20, {"pipeline"}),
        (19, 21, {"pipeline"}),
        (20, 22, set()),
    ],
)
def test_own_holdout_shows_rows_whose_outcome_ends_after_it(root, origin_hour, outcome_end_hour, expected):
    assert find_hiding_readers(root, origin_hour, outcome_end_hour) == expected


def test_identical_holdout_of_another_study_hides_last_origin_from_tracing_but_not_from_explorer(root):
    pin_holdout(root, "twin", 10, 20)
    assert find_hiding_readers(root, 19, 21) == {"pipeline", "tracing"}


def test_study_without_pins_has_no_exemption(tmp_path):
    pin_holdout(tmp_path, "other", 10, 20)
    assert find_hiding_readers(tmp_path, 19, 21) == ALL_READERS


def test_nothing_is_hidden_without_a_holdout(tmp_path):
    assert find_hiding_readers(tmp_path, 19, 21) == set()


@pytest.mark.parametrize(("symbol", "expected"), [("BTC", ALL_READERS), ("btc", ALL_READERS), ("ETH", set())])
def test_symbols_match_case_insensitively(root, symbol, expected):
    assert find_hiding_readers(root, 30, 32, symbol) == expected


def test_only_forward_rows_are_hidden(root):
    assert find_hiding_readers(root, 30, 32, role="validation") == set()


def test_opened_holdout_still_hides_forward_rows(root):
    scope = read_sealed_scopes(root)["later"]
    access = HoldoutAccess(
        study="later", scope=scope, who="user", reason="final", bars="", model="m", models={"id": "m"}, configuration={}
    )
    with edit_ledger(root) as ledger:
        ledger.entries.append(access)
    assert find_hiding_readers(root, 30, 32) == ALL_READERS
