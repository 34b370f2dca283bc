import numpy as np
import pytest

from helpers.builders import make_bar_series
from purgeline.warehouse.audit.label_look_ahead import find_label_look_ahead
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.labels.extremes import HighExcursion
from purgeline.warehouse.labels.label import build_label_table
from purgeline.warehouse.labels.registry import LABEL_TYPES
from purgeline.warehouse.labels.returns import ReturnLabel
from purgeline.warehouse.simulation.market import Market, simulate

HORIZON = 8


class DemeanedReturn(ReturnLabel):
    def compute_outcomes(self, bar_series, indices, horizon):
        values, end_indices = super().compute_outcomes(bar_series, indices, horizon)
        return values - horizon * np.nanmean(bar_series.returns), end_indices


class EarlyExcursion(HighExcursion):
    def compute_outcomes(self, bar_series, indices, horizon):
        return super().compute_outcomes(bar_series, indices, horizon)[0], indices + 1


class SurvivorReturn(ReturnLabel):
    def compute_outcomes(self, bar_series, indices, horizon):
        values, end_indices = super().compute_outcomes(bar_series, indices, horizon)
        last_bar_index = np.flatnonzero(~np.isnan(bar_series["close"]))[-1]
        return np.where(end_indices < last_bar_index, values, np.nan), end_indices


class LateReturn(ReturnLabel):
    def compute_outcomes(self, bar_series, indices, horizon):
        return super().compute_outcomes(bar_series, indices, horizon)[0], indices + horizon + 1


def audit_label(label_type, seed):
    label = label_type(name="audited")
    bars = next(simulate(Market(symbols=1, days=4, outages=300, seed=seed)))
    bar_series = make_bar_series(bars, before=label.lookback, after=HORIZON)
    return find_label_look_ahead(label, build_label_table(bar_series, [label], [HORIZON], 1), bar_series, seed)


@pytest.mark.parametrize("kind", LABEL_TYPES)
def test_registered_label_passes_the_audit(kind):
    assert [audit_label(LABEL_TYPES[kind], seed) for seed in range(3)] == [None] * 3


@pytest.mark.parametrize("label_type", [DemeanedReturn, EarlyExcursion, SurvivorReturn])
def test_label_that_depends_on_bars_after_its_end_fails_the_audit(label_type):
    for seed in range(3):
        assert "label audited reads past its `ends_at`" in audit_label(label_type, seed)


def test_label_that_ends_after_its_horizon_is_refused():
    with pytest.raises(DataError, match="label audited ends after its horizon of 8 bars"):
        audit_label(LateReturn, 0)
